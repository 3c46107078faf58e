package nfs4

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
)

const (
	// The operations in the Put of a small file, and those that keep an old one's access.
	oneCallOps, accessOps = 10, 2
	// privateMode is that of a temporary file until it has an old one's access.
	privateMode = 0o600
)

// Put stores all of r as a file. The file appears under its name whole and
// committed, or not at all: it is written under a temporary name in the same
// directory, which then replaces any file or symbolic link.
//
// A new file gets the permissions perm. Nobody gains access to one that is replaced:
// it keeps its owner, its group, its ACL, and those of its permissions that are in
// perm. Where the server does not allow that, as for another user's file, Put fails
// with [ErrAccessNotKept]. A file below 64 KiB usually takes two round trips.
func (f *FS) Put(name string, r io.Reader, perm fs.FileMode) error {
	return (&put{fs: f, name: name, perm: perm, keepsAccess: true}).run(r)
}

// PutNew is [FS.Put] with no regard for a file that has the name already. The result
// is always the caller's own, with the permissions perm. A file below 64 KiB takes
// one round trip.
func (f *FS) PutNew(name string, r io.Reader, perm fs.FileMode) error {
	return (&put{fs: f, name: name, perm: perm}).run(r)
}

// WriteFile is [FS.Put] for data in memory.
func (f *FS) WriteFile(name string, data []byte, perm fs.FileMode) error {
	return f.Put(name, bytes.NewReader(data), perm)
}

type put struct {
	fs          *FS
	name        string
	perm        fs.FileMode
	keepsAccess bool

	head []byte
	rest io.Reader // nil if head is all
	old  *access   // what the file must get, if it replaces one
	// lateErr is a failure after rest was touched. It must not be mistaken for a reason
	// to try another path, and it names the file already or is the source's own.
	lateErr error
	// mayBeThere says that an earlier attempt lost its reply, and may have succeeded.
	mayBeThere bool
}

func (p *put) run(r io.Reader) error {
	head := p.fs.client.buffers.take(min(smallFile, p.fs.client.writeSize))
	defer head.release()
	n, err := fill(r, head.data)
	if err != nil {
		return err
	}
	if p.head = head.data[:n]; n == len(head.data) {
		p.rest = r
	}
	err = cmp.Or(pathError("write", p.name, p.fs.at(p.name, noFollow, p.into)), p.lateErr)
	if err != nil && p.mayBeThere {
		return withUnknownOutcome(err)
	}
	return err
}

func (p *put) into(dir place, base string) (err error) {
	if base == "" {
		return statusIsDir
	}
	if p.old, err = p.oldAccess(dir, base); err != nil {
		return err
	}
	if p.fitsOneCall(dir) {
		t := p.newTemporary(dir)
		err := p.inOneCall(t, base)
		p.mayBeThere = errors.Is(err, errSessionLost)
		if !p.mayBeThere && !stateLost(err) && !refused(err, statusDelay, statusGrace, statusNotSame, statusRequestTooBig) {
			return t.discard(err)
		}
		if err := t.remove(err, maxDelay); err != nil {
			return &LeftoverError{Name: t.name, Err: err}
		}
	}
	if dir, err = p.fs.pin(dir); err != nil {
		return err
	}
	t, err := p.create(dir)
	if err == nil {
		p.lateErr = t.discard(p.fillAndPublish(t, base))
	}
	return err
}

// oldAccess returns the access to keep, or nil.
func (p *put) oldAccess(dir place, base string) (*access, error) {
	if !p.keepsAccess {
		return nil, nil //nolint:nilnil // there is none to keep
	}
	old, kind, err := p.fs.accessOf(dir.child(base))
	switch {
	case err == nil && kind.IsDir():
		return nil, statusIsDir
	case err == nil && kind.IsRegular():
		old.narrow(p.perm)
		return old, nil
	case refused(err, statusNoEnt):
		err = nil
	}
	return nil, err
}

func (p *put) fitsOneCall(dir place) bool {
	ops := oneCallOps + len(dir.via)
	if p.old != nil {
		ops += accessOps
	}
	return p.rest == nil && (p.old == nil || !p.old.narrowed) && ops <= int(p.fs.client.session.Load().fore.maxOps)
}

func (p *put) firstMode() fs.FileMode {
	if p.old != nil {
		return privateMode
	}
	return p.perm
}

// inOneCall creates, writes, closes and renames in one COMPOUND. That stops at its
// first failure, and VERIFY makes one of a short write or of the wrong access.
func (p *put) inOneCall(t *temporary, base string) error {
	defer t.file.returnDelegation()
	return p.fs.client.do(p.fs.ctx, lingering, func(q *compound) {
		q.walk(t.dir)
		q.op(opSaveFH)
		q.open(t.file, t.name, p.firstMode())
		if p.old != nil {
			q.setAttr(currentState, p.old.only(attrMode|attrACL))
			p.old.encode(q.op(opVerify))
		}
		if len(p.head) > 0 {
			q.write(currentState, 0, fileSync, p.head)
			settable{mask: attrSize, size: int64(len(p.head))}.encode(q.op(opVerify))
		}
		q.close(currentState)
		q.op(opRestoreFH)
		q.rename(t.name, base)
	}, func(q *compound) {
		q.walkResult(t.dir)
		q.result(opSaveFH)
		q.openResult(t.file)
		if p.old != nil && q.outcome() == nil {
			if q.setAttrResult(); !q.result(opVerify) && isRefusal(q.err) {
				q.err = statusNotSame // the steps of grant may do better
			}
		}
		if len(p.head) > 0 {
			q.writeResult(len(p.head), fileSync)
			q.result(opVerify)
		}
		if q.result(opClose) {
			q.Results.FixedOpaque(stateIDLen)
			t.file.closed.Store(true)
		}
		q.result(opRestoreFH)
		q.result(opRename)
	})
}

// create returns an open temporary file with its final access.
func (p *put) create(dir place) (*temporary, error) {
	for attempt := 1; ; attempt++ {
		t := p.newTemporary(dir)
		_, err := t.file.open(lingering, dir, t.name, p.firstMode())
		if err == nil && p.old != nil {
			err = p.fs.grant(place{from: t.file.handle}, p.old)
		}
		err = t.discard(err)
		if !errors.Is(err, errSessionLost) || errors.As(err, new(*LeftoverError)) || attempt > maxLosses {
			return t, err
		}
	}
}

func (p *put) fillAndPublish(t *temporary, base string) error {
	var source io.Reader = bytes.NewReader(p.head)
	if p.rest != nil {
		source = io.MultiReader(source, p.rest)
	}
	if _, err := t.file.ReadFrom(source); err != nil {
		return err
	}
	if err := t.file.Close(); err != nil {
		return err
	}
	// The upload may have taken hours, and the old file's access may have changed.
	old, err := p.oldAccess(t.dir, base)
	if err == nil && old != nil && (p.old == nil || !old.equal(p.old)) {
		err = p.fs.grant(place{from: t.file.handle}, old)
	}
	if err == nil {
		err = t.publish(base)
	}
	return t.file.fail("write", err)
}
