package nfs4

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"

	"github.com/verbena-rdma/verbena/internal/sparse"
	"github.com/verbena-rdma/verbena/internal/tempname"
)

const (
	// The operations in the Put of a small file, and those that set its access.
	oneCallOps, accessOps = 10, 2
	// privateMode is that of a temporary file until it has its final access.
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
	return f.PutWith(name, r, PutOptions{Perm: perm})
}

// PutNew is [FS.Put] with no regard for a file that has the name already. The result
// is always the caller's own, with the permissions perm. A file below 64 KiB takes
// one round trip.
func (f *FS) PutNew(name string, r io.Reader, perm fs.FileMode) error {
	return f.PutWith(name, r, PutOptions{Perm: perm, New: true})
}

// PutOptions are those of [FS.PutWith].
type PutOptions struct {
	Perm fs.FileMode
	// New makes it [FS.PutNew], and not [FS.Put].
	New bool
	// Attributes take the place of Perm and of an old file's access. The file has them,
	// as from [FS.CopyAttributes], before it has its name.
	Attributes *Attributes
	// SparseSize, if positive, is the expected size of a file whose pages of zeros are to be holes.
	SparseSize int64
}

// PutWith is [FS.Put] with options.
func (f *FS) PutWith(name string, r io.Reader, options PutOptions) error {
	return (&put{fs: f, name: name, PutOptions: options}).run(r)
}

// WriteFile is [FS.Put] for data in memory.
func (f *FS) WriteFile(name string, data []byte, perm fs.FileMode) error {
	return f.Put(name, bytes.NewReader(data), perm)
}

type put struct {
	fs   *FS
	name string
	PutOptions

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
		return StatusIsDir
	}
	if p.old, err = p.oldAccess(dir, base); err != nil {
		return err
	}
	if p.fitsOneCall(dir) {
		t := p.newTemporary(dir)
		err := p.inOneCall(t, base)
		p.mayBeThere = errors.Is(err, errSessionLost)
		if !p.mayBeThere && !stateLost(err) && !refused(err, StatusDelay, StatusGrace, StatusNotSame, StatusRequestTooBig) {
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
	if p.New || p.Attributes != nil {
		return nil, nil //nolint:nilnil // there is none to keep
	}
	old, kind, err := p.fs.accessOf(dir.child(base))
	switch {
	case err == nil && kind.IsDir():
		return nil, StatusIsDir
	case err == nil && kind.IsRegular():
		old.narrow(p.Perm)
		return old, nil
	case refused(err, StatusNoEnt):
		err = nil
	}
	return nil, err
}

func (p *put) fitsOneCall(dir place) bool {
	ops := oneCallOps + len(dir.via)
	if p.old != nil || p.Attributes != nil {
		ops += accessOps
	}
	return p.rest == nil && p.SparseSize <= 0 && (p.old == nil || !p.old.narrowed) && ops <= int(p.fs.client.session.Load().fore.maxOps)
}

func (p *put) firstMode() fs.FileMode {
	if p.old != nil || p.Attributes != nil {
		return privateMode
	}
	return p.Perm
}

// inOneCall creates, writes, closes and renames in one COMPOUND. That stops at its
// first failure, and VERIFY makes one of a short write or of the wrong access.
func (p *put) inOneCall(t *temporary, base string) error {
	defer t.file.returnDelegation()
	var finalAttributes []settable
	if p.Attributes != nil {
		a := p.Attributes.settable()
		finalAttributes = []settable{a.only(ownerMask), a.only(^ownerMask)}
	}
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
		for _, a := range finalAttributes {
			q.setAttr(stateID{}, a)
		}
		q.op(opRestoreFH)
		q.rename(t.name, base)
	}, func(q *compound) {
		q.walkResult(t.dir)
		q.result(opSaveFH)
		q.openResult(t.file)
		if p.old != nil && q.outcome() == nil {
			if q.setAttrResult(); !q.result(opVerify) && isRefusal(q.err) {
				q.err = StatusNotSame // the steps of grant may do better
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
		if p.Attributes != nil && q.outcome() == nil {
			if q.setAttrResult(); ownerRefused(q.err) {
				q.err = StatusNotSame // the steps of copyAttributes do what is allowed
			}
			q.setAttrResult()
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

func (p *put) fill(t *temporary) error {
	defer tempname.KeepFresh(t.touch)()
	sources := []io.Reader{bytes.NewReader(p.head)}
	if p.rest != nil {
		sources = append(sources, p.rest)
	}
	if p.SparseSize <= 0 {
		_, err := t.file.ReadFrom(io.MultiReader(sources...))
		return err
	}
	return sparse.Fill(t.file, p.SparseSize, func(w *sparse.Writer) (err error) {
		for i := 0; i < len(sources) && err == nil; i++ {
			_, err = w.ReadFrom(sources[i])
		}
		return err
	})
}

func (p *put) fillAndPublish(t *temporary, base string) error {
	if err := p.fill(t); err != nil {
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
	if err == nil && p.Attributes != nil {
		err = p.fs.copyAttributes(t.file.handle, p.Attributes.settable())
	}
	if err == nil {
		err = t.publish(base)
	}
	return t.file.fail("write", err)
}
