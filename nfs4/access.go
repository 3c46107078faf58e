package nfs4

import (
	"fmt"
	"io/fs"
	"slices"

	"github.com/verbena-rdma/verbena/internal/filemode"
	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	accessMask = attrACL | attrMode | attrOwner | attrGroup
	// maxACLSize holds the 1,024 entries that Linux's server allows.
	maxACLSize = 64 << 10

	aceAllow     = 0
	aceInherited = 0x1 | 0x2 // by both files and directories
	aceRead      = 0x01
	aceWrite     = 0x02 | 0x04 // data, and at the end
	aceExecute   = 0x20

	whoOwner    = "OWNER@"
	whoGroup    = "GROUP@"
	whoEveryone = "EVERYONE@"
)

// ace is an entry of an access control list: nfsace4.
type ace struct {
	kind, flags, rights uint32
	who                 string
}

type acl []ace

func decodeACL(d *oncrpc.Decoder) (list acl) {
	for range d.Count(aceWordsLen + 4) {
		list = append(list, ace{d.Uint32(), d.Uint32(), d.Uint32(), d.Text()})
	}
	return list
}

func (list acl) encode(e *oncrpc.Encoder) {
	e.Uint32(uint32(len(list)))
	for _, entry := range list {
		e.Uint32(entry.kind)
		e.Uint32(entry.flags)
		e.Uint32(entry.rights)
		e.String(entry.who)
	}
}

// names returns the users and groups that the list names, in order.
func (list acl) names() (names []string) {
	for _, entry := range list {
		if entry.who != whoOwner && entry.who != whoGroup && entry.who != whoEveryone {
			names = append(names, entry.who)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// within returns the list with no right that mode denies (RFC 8881, section 6.4.1.1).
func (list acl) within(mode fs.FileMode) acl {
	list = slices.Clone(list)
	for i, entry := range list {
		bits := mode >> 3
		switch entry.who {
		case whoOwner:
			bits = mode >> 6
		case whoEveryone:
			bits = mode
		}
		for bit, rights := range [...]uint32{aceExecute, aceWrite, aceRead} {
			if entry.kind == aceAllow && bits>>bit&1 == 0 {
				list[i].rights &^= rights
			}
		}
	}
	return list
}

// access is who may use a file: those attributes of accessMask that its server has.
type access struct {
	settable
	// narrowed says that the mode was cut, so the server will rewrite the ACL.
	narrowed bool
}

func (a *access) equal(b *access) bool {
	return a.mode == b.mode && a.owner == b.owner && a.group == b.group && slices.Equal(a.acl, b.acl)
}

func (a *access) narrow(perm fs.FileMode) {
	a.narrowed = (a.mode &^ perm).Perm() != 0
	if a.mode &= perm; a.narrowed {
		a.acl = a.acl.within(a.mode)
	}
}

// groupMatters tells whether the file's group has other rights than everybody else.
func (a *access) groupMatters() bool {
	return a.mode>>3&7 != a.mode&7 || len(a.acl.names()) > 0
}

// isMetBy tells whether a server that was given a's ACL has taken it.
func (a *access) isMetBy(list acl) bool {
	if a.narrowed {
		return slices.Equal(list.names(), a.acl.names())
	}
	return slices.Equal(list, a.acl)
}

// HasDefaultACL tells whether new files in a directory inherit entries of its ACL.
// Those then take the place of the umask, which a caller should not apply.
func (f *FS) HasDefaultACL(name string) (bool, error) {
	var a *access
	err := f.at(name, follow, func(dir place, base string) (err error) {
		var kind fs.FileMode
		if a, kind, err = f.accessOf(dir.child(base)); err == nil && !kind.IsDir() {
			return StatusNotDir
		}
		return err
	})
	return err == nil && slices.ContainsFunc(a.acl, func(entry ace) bool { return entry.kind == aceAllow && entry.flags&aceInherited == aceInherited }), pathError("stat", name, err)
}

// accessOf returns a file's access, and its type.
func (f *FS) accessOf(p place) (a *access, kind fs.FileMode, err error) {
	err = f.client.do(f.ctx, repeatable, func(q *compound) {
		q.walk(p)
		q.getAttr(attrType | accessMask)
		q.MaxResults += maxACLSize
	}, func(q *compound) {
		if q.walkResult(p); q.result(opGetAttr) {
			a, kind = q.access()
		}
	})
	return a, kind, err
}

func (c *compound) access() (*access, fs.FileMode) {
	mask, d := c.values(attrType | accessMask)
	a, kind := &access{settable: settable{mask: mask & accessMask}}, fs.FileMode(0)
	if mask&attrType != 0 {
		kind = decodeType(d.Uint32())
	}
	if mask&attrACL != 0 {
		a.acl = decodeACL(&d)
	}
	if mask&attrMode != 0 {
		a.mode = filemode.FromBits(d.Uint32())
	}
	if mask&attrOwner != 0 {
		a.owner = d.Text()
	}
	if mask&attrGroup != 0 {
		a.group = d.Text()
	}
	c.endValues(&d)
	return a, kind
}

// grant gives a new file the access of the one that it will replace. The owner and
// the group come first, so that the rights never apply to others. Servers may ignore
// or round what they are told, so only what they then report counts.
func (f *FS) grant(file place, want *access) error {
	have, _, err := f.accessOf(file)
	set := func(differs bool, mask attrMask) {
		if err != nil || !differs || want.mask&mask == 0 {
			return
		}
		err = f.alter(repeatable, file, opSetAttr, func(q *compound) { q.setAttr(stateID{}, want.only(mask)) })
		if err == nil || finalRefusal(err) {
			have, _, err = f.accessOf(file)
		}
	}
	if err != nil {
		return err
	}
	set(have.owner != want.owner, attrOwner)
	if err == nil && have.owner != want.owner {
		return fmt.Errorf("%w: it belongs to %q", ErrAccessNotKept, want.owner)
	}
	set(err == nil && have.group != want.group, attrGroup)
	if err == nil && have.group != want.group && want.groupMatters() {
		return fmt.Errorf("%w: its group is %q", ErrAccessNotKept, want.group)
	}
	set(err == nil && !slices.Equal(have.acl, want.acl), attrMode|attrACL)
	set(err == nil && have.mode != want.mode, attrMode)
	if err == nil && (have.mode != want.mode || !want.isMetBy(have.acl)) {
		return fmt.Errorf("%w: the server does not take its mode and ACL", ErrAccessNotKept)
	}
	return err
}
