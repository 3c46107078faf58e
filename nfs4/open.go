package nfs4

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
)

// The words of OPEN.
const (
	accessRead       = 0x1
	accessWrite      = 0x2
	wantNoDelegation = 0x400
	denyNone         = 0
	createUnchecked  = 0
	createGuarded    = 1
	claimByName      = 0

	delegationNone    = 0
	delegationRead    = 1
	delegationWrite   = 2
	delegationNoneWhy = 3
	whyContention     = 1
	whyResource       = 2
	spaceLimitLen     = 12
	aceWordsLen       = 12
)

// Open opens a file or directory for reading. The result is a [*File].
func (f *FS) Open(name string) (fs.File, error) {
	file, err := f.OpenFile(name, os.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	return file, nil
}

// Create makes or empties a file and opens it for reading and writing. A new file
// has mode 0644.
func (f *FS) Create(name string) (*File, error) {
	return f.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o644)
}

// OpenFile is like [os.OpenFile]. It refuses O_APPEND, since NFS cannot append
// safely; seek to the end instead.
func (f *FS) OpenFile(name string, flag int, perm fs.FileMode) (*File, error) {
	file, err := f.newFile(name, flag)
	if err != nil {
		return nil, pathError("open", name, err)
	}
	rule, k := follow, repeatable
	if flag&os.O_CREATE != 0 && flag&os.O_EXCL != 0 {
		rule, k = noFollow, once
	}
	err = f.at(name, rule, func(dir place, base string) (err error) {
		if err = statusIsDir; base != "" {
			err = file.open(k, dir, base, perm)
		}
		if refused(err, statusIsDir) && flag == os.O_RDONLY {
			file.listing = new(listing)
			file.handle, _, err = f.lookup(dir.child(base))
		}
		return err
	})
	if err == nil && flag&(os.O_TRUNC|os.O_CREATE) == os.O_TRUNC {
		if err = file.truncate(0); err != nil {
			_ = file.Close()
		}
	}
	if err != nil {
		return nil, pathError("open", name, err)
	}
	return file, nil
}

func (f *FS) newFile(name string, flag int) (*File, error) {
	file := &File{fs: f, name: name, flag: flag, owner: f.client.opens.Add(1)}
	switch flag &^ (os.O_CREATE | os.O_EXCL | os.O_TRUNC | os.O_SYNC) {
	case os.O_RDONLY:
		file.access = accessRead
	case os.O_WRONLY:
		file.access = accessWrite
	case os.O_RDWR:
		file.access = accessRead | accessWrite
	default:
		return nil, fmt.Errorf("%w: of the flags beside the access mode, NFS has only O_CREATE, O_EXCL, O_TRUNC and O_SYNC", errors.ErrUnsupported)
	}
	if flag&os.O_TRUNC != 0 && file.access == accessRead {
		return nil, fmt.Errorf("%w: O_TRUNC needs O_WRONLY or O_RDWR", fs.ErrInvalid)
	}
	return file, nil
}

func (f *File) open(k kind, dir place, base string, perm fs.FileMode) error {
	defer f.returnDelegation()
	return f.fs.client.do(f.fs.ctx, k, func(q *compound) {
		q.walk(dir)
		q.open(f, base, perm)
	}, func(q *compound) {
		q.walkResult(dir)
		q.openResult(f)
	})
}

// open appends OPEN and GETFH. Each File is its own owner, so that closing one
// leaves another on the same file open.
func (c *compound) open(f *File, name string, perm fs.FileMode) {
	e := c.op(opOpen)
	e.Uint32(0) // sessions have replaced the owner's sequence number
	e.Uint32(f.access | wantNoDelegation)
	e.Uint32(denyNone)
	e.Uint64(c.session.clientID)
	e.String(strconv.FormatUint(f.owner, 36))
	e.Bool(f.flag&os.O_CREATE != 0)
	if f.flag&os.O_CREATE != 0 {
		how, attributes := uint32(createUnchecked), change{mask: attrMode, mode: perm}
		if f.flag&os.O_EXCL != 0 {
			how = createGuarded
		} else if f.flag&os.O_TRUNC != 0 {
			attributes.mask |= attrSize
		}
		e.Uint32(how)
		attributes.encode(e)
	}
	e.Uint32(claimByName)
	e.String(name)
	c.op(opGetFH)
}

func (c *compound) openResult(f *File) {
	if !c.result(opOpen) {
		return
	}
	d := &c.Results
	c.changed, f.clientID = true, c.session.clientID
	copy(f.state[:], d.FixedOpaque(stateIDLen))
	d.FixedOpaque(changeInfoLen)
	d.Uint32()                    // flags
	d.FixedOpaque(4 * d.Count(4)) // the attributes that were set
	switch delegation := d.Uint32(); delegation {
	case delegationNone:
	case delegationNoneWhy:
		if why := d.Uint32(); why == whyContention || why == whyResource {
			d.Bool()
		}
	case delegationRead, delegationWrite:
		copy(f.delegation[:], d.FixedOpaque(stateIDLen))
		if d.Bool(); delegation == delegationWrite {
			d.FixedOpaque(spaceLimitLen)
		}
		d.FixedOpaque(aceWordsLen)
		d.Opaque()
	default:
		c.reject("OPEN has a delegation of type %d", delegation)
	}
	f.handle = c.getFHResult()
}

// returnDelegation hands back a delegation that the server gave unasked. If that
// fails, the server takes it back when another client needs the file.
func (f *File) returnDelegation() {
	if state := f.delegation; state != (stateID{}) && f.handle != "" {
		f.delegation = stateID{}
		_ = f.fs.alter(repeatable, place{from: f.handle}, opDelegReturn, func(q *compound) { q.op(opDelegReturn).FixedOpaque(state[:]) })
	}
}

func (c *compound) close(state stateID) {
	e := c.op(opClose)
	e.Uint32(0) // the owner's sequence number
	e.FixedOpaque(state[:])
}
