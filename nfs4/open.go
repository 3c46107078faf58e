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
	// A write in doubt could fill a file just after it was found empty.
	empty, inDoubt := false, f.client.session.Load().slots.findDoubt((*footprint).changesAnything) != nil
	err = f.at(name, rule, func(dir place, base string) (err error) {
		if err = StatusIsDir; base != "" {
			empty, err = file.open(k, dir, base, perm)
		}
		if refused(err, StatusIsDir) && flag == os.O_RDONLY {
			file.listing = new(listing)
			file.handle, _, err = f.lookup(dir.child(base))
		}
		return err
	})
	if err == nil && flag&os.O_TRUNC != 0 && (!empty || inDoubt) {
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

// open leaves O_TRUNC to its caller, and tells whether there is nothing to cut. OPEN
// could do that too, but not in order with the writes of other Files on the file.
func (f *File) open(k kind, dir place, base string, perm fs.FileMode) (empty bool, err error) {
	defer f.returnDelegation()
	truncates := f.flag&os.O_TRUNC != 0
	err = f.fs.client.do(f.fs.ctx, k, func(q *compound) {
		q.walk(dir)
		if q.open(f, base, perm); truncates {
			q.getAttr(attrSize)
		}
	}, func(q *compound) {
		q.walkResult(dir)
		if q.openResult(f); truncates && q.outcome() == nil {
			empty = q.result(opGetAttr) && q.attributes(attrSize).size == 0
			q.excuse()
		}
	})
	if err == nil && f.access&accessWrite != 0 {
		f.join()
	}
	return empty, err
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
		how := uint32(createUnchecked)
		if f.flag&os.O_EXCL != 0 {
			how = createGuarded
		}
		e.Uint32(how)
		settable{mask: attrMode, mode: perm}.encode(e)
		c.footprint.changes = append(c.footprint.changes, name)
	}
	c.footprint.start, c.footprint.passes = "", append(c.footprint.passes, name)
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
