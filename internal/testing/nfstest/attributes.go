package nfstest

import (
	"cmp"
	"hash/crc32"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// Attributes, as RFC 5662 numbers them.
const (
	attrType   = 1
	attrChange = 3
	attrSize   = 4
	attrLease  = 10
	attrError  = 11
	attrACL    = 12
	attrFileID = 20
	attrMode   = 33
	attrOwner  = 36
	attrGroup  = 37

	attrUsed        = 45
	attrAccessed    = 47
	attrSetAccessed = 48
	attrChanged     = 52
	attrModified    = 53
	attrSetModified = 54
)

// Caller is the owner and the group of a new file, and of a Node that names none.
const Caller = "caller"

// ACE is an entry of an access control list, which the server stores and ignores.
type ACE struct {
	Type, Flags, Rights uint32
	Who                 string
}

func readBitmap(d *oncrpc.Decoder) (bits uint64) {
	for i := range d.Count(4) {
		bits |= uint64(d.Uint32()) << (32 * i)
	}
	return bits
}

// writeAttributes writes those of the wanted attributes that the server has.
func (s *Server) writeAttributes(e *oncrpc.Encoder, n *Node, wanted uint64) {
	var (
		values oncrpc.Encoder
		given  uint64
	)
	if n.kind == typeReferral {
		wanted &= 1 << attrError
	}
	give := func(attribute int, words ...uint32) bool {
		if wanted&(1<<attribute) == 0 {
			return false
		}
		given |= 1 << attribute
		writeWords(&values, words...)
		return true
	}
	give(attrType, n.kind)
	if give(attrChange, 0) { // tests change Data directly
		values.Uint32(crc32.ChecksumIEEE(n.Data))
	}
	give(attrSize, 0, uint32(len(n.Data)))
	give(attrLease, s.Lease)
	if n.kind == typeReferral {
		give(attrError, Moved)
	}
	if give(attrACL, uint32(len(n.ACL))) {
		for _, ace := range n.ACL {
			writeWords(&values, ace.Type, ace.Flags, ace.Rights)
			values.String(ace.Who)
		}
	}
	give(attrFileID, 0, s.handleOf(n))
	give(attrMode, n.Mode)
	if give(attrOwner) {
		values.String(cmp.Or(n.Owner, Caller))
	}
	if give(attrGroup) {
		values.String(cmp.Or(n.Group, Caller))
	}
	giveTime := func(attribute int, t time.Time) {
		if !t.IsZero() {
			give(attribute, uint32(t.Unix()>>32), uint32(t.Unix()), uint32(t.Nanosecond()))
		}
	}
	give(attrUsed, 0, uint32(len(n.Data)-n.Holes))
	giveTime(attrAccessed, n.Accessed)
	giveTime(attrChanged, n.Changed)
	giveTime(attrModified, n.Modified)
	writeWords(e, 2, uint32(given), uint32(given>>32))
	e.Opaque(values.Bytes())
}

// attributes is a fattr4 from a client.
type attributes struct {
	bits               uint64
	size               int
	acl                []ACE
	mode               uint32
	owner, group       string
	accessed, modified time.Time
}

func (a *attributes) has(attribute int) bool { return a.bits&(1<<attribute) != 0 }

func readAttributes(args *oncrpc.Decoder) *attributes {
	a, d := &attributes{bits: readBitmap(args)}, new(oncrpc.Decoder)
	if d.Reset(args.Opaque()); a.has(attrSize) {
		a.size = int(d.Uint64())
	}
	if a.has(attrACL) {
		for range d.Count(16) {
			a.acl = append(a.acl, ACE{d.Uint32(), d.Uint32(), d.Uint32(), d.Text()})
		}
	}
	if a.has(attrMode) {
		a.mode = d.Uint32()
	}
	if a.has(attrOwner) {
		a.owner = d.Text()
	}
	if a.has(attrGroup) {
		a.group = d.Text()
	}
	setTime := func(attribute int, t *time.Time) {
		if !a.has(attribute) {
			return
		}
		if *t = time.Now(); d.Bool() {
			*t = time.Unix(int64(d.Uint64()), int64(d.Uint32()))
		}
	}
	setTime(attrSetAccessed, &a.accessed)
	setTime(attrSetModified, &a.modified)
	return a
}

func (a *attributes) match(n *Node) bool {
	return (!a.has(attrSize) || a.size == len(n.Data)) && (!a.has(attrMode) || a.mode == n.Mode) &&
		(!a.has(attrACL) || slices.Equal(a.acl, n.ACL)) &&
		(!a.has(attrOwner) || a.owner == cmp.Or(n.Owner, Caller)) && (!a.has(attrGroup) || a.group == cmp.Or(n.Group, Caller))
}

func (s *Server) setAttributes(n *Node, a *attributes) (status uint32) {
	for _, name := range []string{a.owner, a.group} {
		if name != "" && name != Caller && !slices.Contains(s.MayGiveTo, name) {
			return Perm
		}
	}
	n.Owner, n.Group = cmp.Or(a.owner, n.Owner), cmp.Or(a.group, n.Group)
	n.Accessed, n.Changed, n.Modified = cmp.Or(a.accessed, n.Accessed), time.Now(), cmp.Or(a.modified, n.Modified)
	if a.has(attrSize) {
		n.truncate(a.size)
	}
	if a.has(attrACL) {
		n.ACL = a.acl
	}
	if a.has(attrMode) {
		n.Mode = a.mode
	}
	return 0
}

func writeWords(e *oncrpc.Encoder, words ...uint32) {
	for _, word := range words {
		e.Uint32(word)
	}
}
