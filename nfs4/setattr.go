package nfs4

import (
	"io/fs"
	"strconv"
	"time"

	"github.com/verbena-rdma/verbena/internal/filemode"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// Chmod sets a file's permissions, and its setuid, setgid and sticky bits.
func (f *FS) Chmod(name string, mode fs.FileMode) error {
	return f.change("chmod", name, settable{mask: attrMode, mode: mode})
}

// Chtimes is like [os.Chtimes]: a zero time stays as it is.
func (f *FS) Chtimes(name string, accessed, modified time.Time) error {
	return f.change("chtimes", name, (&Attributes{Accessed: accessed, Modified: modified}).settable().only(timeMask))
}

// Chown is like [os.Chown]: -1 stays as it is. For a server that wants names, use
// [FS.CopyAttributes].
func (f *FS) Chown(name string, uid, gid int) error {
	var a Attributes
	if uid != -1 {
		a.Owner = strconv.FormatUint(uint64(uint32(uid)), 10)
	}
	if gid != -1 {
		a.Group = strconv.FormatUint(uint64(uint32(gid)), 10)
	}
	return f.change("chown", name, a.settable().only(ownerMask))
}

func (f *FS) change(op, name string, a settable) error {
	h, _, err := f.find(name, follow, lookupMask)
	if err == nil {
		err = f.setAttr(h, a)
	}
	return pathError(op, name, err)
}

func (f *FS) setAttr(h handle, a settable) error {
	if a.mask == 0 {
		return nil
	}
	return f.alter(repeatable, place{from: h}, opSetAttr, func(q *compound) { q.setAttr(stateID{}, a) })
}

// Attributes are what a copy keeps of its source. An empty name and a zero time are left out.
type Attributes struct {
	// Mode is the permissions, and the setuid, setgid and sticky bits.
	Mode fs.FileMode
	// Owner and Group are as in [Inode].
	Owner, Group       string
	Accessed, Modified time.Time
}

const (
	ownerMask = attrOwner | attrGroup
	timeMask  = attrSetAccessed | attrSetModified
)

func (a *Attributes) settable() settable {
	s := settable{mask: attrMode, mode: a.Mode, owner: a.Owner, group: a.Group, accessed: a.Accessed, modified: a.Modified}
	add := func(mask attrMask, given bool) {
		if given {
			s.mask |= mask
		}
	}
	add(attrOwner, a.Owner != "")
	add(attrGroup, a.Group != "")
	add(attrSetAccessed, !a.Accessed.IsZero())
	add(attrSetModified, !a.Modified.IsZero())
	return s
}

// CopyAttributes gives attributes to a file, a directory or a symbolic link itself, as cp -p
// does. An owner or a group that the server refuses is no error, but then the setuid and
// setgid bits are left out.
func (f *FS) CopyAttributes(name string, a Attributes) error {
	h, info, err := f.find(name, noFollow, lookupMask)
	if err == nil {
		wanted := a.settable()
		if info.Type() == fs.ModeSymlink {
			wanted = wanted.only(^attrMode)
		}
		err = f.copyAttributes(h, wanted)
	}
	return pathError("setattr", name, err)
}

// copyAttributes sets the mode last, since a change of owner clears some of its bits.
func (f *FS) copyAttributes(h handle, a settable) error {
	err := f.setAttr(h, a.only(ownerMask))
	if ownerRefused(err) {
		a.mode, err = a.mode&^(fs.ModeSetuid|fs.ModeSetgid), nil
		if a.mask&ownerMask == ownerMask {
			err = f.setAttr(h, a.only(attrGroup))
		}
	}
	if err != nil && !ownerRefused(err) {
		return err
	}
	return f.setAttr(h, a.only(^ownerMask))
}

func ownerRefused(err error) bool {
	return refused(err, StatusPerm, StatusAccess, StatusInval, StatusBadOwner, StatusAttrNotSupp)
}

// settable holds the attributes in mask, to set or to verify.
type settable struct {
	mask         attrMask
	size         int64
	acl          acl
	mode         fs.FileMode
	owner, group string
	// A zero time stands for the server's present one.
	accessed, modified time.Time
}

func (a settable) only(mask attrMask) settable {
	a.mask &= mask
	return a
}

func (a settable) encode(e *oncrpc.Encoder) {
	var values oncrpc.Encoder
	if a.mask&attrSize != 0 {
		values.Uint64(uint64(a.size))
	}
	if a.mask&attrACL != 0 {
		a.acl.encode(&values)
	}
	if a.mask&attrMode != 0 {
		values.Uint32(filemode.Bits(a.mode))
	}
	if a.mask&attrOwner != 0 {
		values.String(a.owner)
	}
	if a.mask&attrGroup != 0 {
		values.String(a.group)
	}
	if a.mask&attrSetAccessed != 0 {
		encodeSetTime(&values, a.accessed)
	}
	if a.mask&attrSetModified != 0 {
		encodeSetTime(&values, a.modified)
	}
	a.mask.encode(e)
	e.Opaque(values.Bytes())
}

// encodeSetTime writes a settime4.
func encodeSetTime(e *oncrpc.Encoder, t time.Time) {
	if e.Bool(!t.IsZero()); !t.IsZero() {
		e.Uint64(uint64(t.Unix()))
		e.Uint32(uint32(t.Nanosecond()))
	}
}
