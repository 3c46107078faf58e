package nfs4

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	// putAttempts is how many restarts of the server one Put survives, plus one.
	putAttempts = 4
	// oneCallOps is the number of operations in the Put of a small file.
	oneCallOps = 10
)

// Put stores all of r as a file with the permissions perm. The file appears under
// its name whole and committed, or not at all: it is written under a temporary
// name in the same directory, which then replaces any file or symbolic link.
//
// If the server restarts meanwhile and loses data, Put starts again, provided that
// r is an [io.Seeker]; otherwise it fails with [ErrWriteLost]. A file below 64 KiB
// takes one round trip.
func (f *FS) Put(name string, r io.Reader, perm fs.FileMode) error {
	p := put{fs: f, name: name, perm: perm, rest: r}
	buffer := f.client.buffers.take(min(smallFile, f.client.writeSize), false)
	defer f.client.buffers.give(buffer, false)
	n, err := fill(r, buffer)
	if err != nil {
		return err
	}
	if p.head = buffer[:n]; n < len(buffer) {
		p.rest = nil
	}
	err = f.at(name, noFollow, p.into)
	if p.streamErr != nil {
		return p.streamErr
	}
	return pathError("write", name, err)
}

// WriteFile is [FS.Put] for data in memory.
func (f *FS) WriteFile(name string, data []byte, perm fs.FileMode) error {
	return f.Put(name, bytes.NewReader(data), perm)
}

type put struct {
	fs   *FS
	name string
	perm fs.FileMode
	head []byte
	rest io.Reader // nil if head is all
	// streamErr is a failure after rest was touched, which must not be mistaken for
	// a reason to try another path.
	streamErr error
}

func (p *put) into(dir place, base string) error {
	if base == "" {
		return statusIsDir
	}
	if p.rest == nil && int(p.fs.client.session.Load().fore.maxOps) >= oneCallOps+len(dir.via) {
		err := p.inOneCall(dir, base)
		if !restarted(err) && !refused(err, statusDelay, statusGrace, statusNotSame, statusRequestTooBig) && !stateLost(err) {
			return err
		}
	}
	dir, err := p.fs.pin(dir)
	if err != nil {
		return err
	}
	rewind := p.rewinder()
	for attempt := 1; ; attempt++ {
		touched, err := p.stepByStep(dir, base)
		if !restarted(err) || attempt == putAttempts || touched && !rewind() {
			if touched {
				p.streamErr = err
				return nil
			}
			return err
		}
	}
}

// restarted tells whether a server that is up again has lost data or a reply.
func restarted(err error) bool {
	return errors.Is(err, ErrWriteLost) || errors.Is(err, errSessionLost)
}

// rewinder returns a function that brings rest back to where it is now, if it can.
func (p *put) rewinder() func() bool {
	seeker, ok := p.rest.(io.Seeker)
	if !ok {
		return func() bool { return p.rest == nil }
	}
	start, err := seeker.Seek(0, io.SeekCurrent)
	return func() bool {
		if err == nil {
			_, err = seeker.Seek(start, io.SeekStart)
		}
		return err == nil
	}
}

func (p *put) temporary() (*File, string) {
	file, _ := p.fs.newFile(p.name, os.O_WRONLY|os.O_CREATE|os.O_EXCL) // the flags are valid
	return file, ".verbena-" + rand.Text()
}

// inOneCall creates, writes, closes and renames in one COMPOUND. That stops at its
// first failure, and VERIFY makes a short write one.
func (p *put) inOneCall(dir place, base string) error {
	file, temporary := p.temporary()
	err := p.fs.client.do(p.fs.ctx, lingering, func(q *compound) {
		q.walk(dir)
		q.op(opSaveFH)
		q.open(file, temporary, p.perm)
		if len(p.head) > 0 {
			q.write(currentState, 0, fileSync, p.head)
			change{mask: attrSize, size: int64(len(p.head))}.encode(q.op(opVerify))
		}
		q.close(currentState)
		q.op(opRestoreFH)
		q.rename(temporary, base)
	}, func(q *compound) {
		q.walkResult(dir)
		q.result(opSaveFH)
		if q.openResult(file); len(p.head) > 0 {
			if w := q.writeResult(len(p.head)); !w.stable {
				q.reject("WRITE did not commit the data as asked")
			}
			q.result(opVerify)
		}
		if q.result(opClose) {
			q.Results.FixedOpaque(stateIDLen)
			file.closed.Store(true)
		}
		q.result(opRestoreFH)
		q.result(opRename)
	})
	file.returnDelegation()
	return p.discard(file, dir, temporary, err)
}

// stepByStep tells whether it has touched the source, in which case its error
// names the file already or is the source's own.
func (p *put) stepByStep(dir place, base string) (touched bool, err error) {
	file, temporary := p.temporary()
	if err := file.open(lingering, dir, temporary, p.perm); err != nil {
		return false, p.discard(file, dir, temporary, err)
	}
	var source io.Reader = bytes.NewReader(p.head)
	if p.rest != nil {
		source = io.MultiReader(source, p.rest)
	}
	if _, err = file.ReadFrom(source); err == nil {
		err = file.Close()
	}
	if err == nil {
		err = file.fail("write", p.publish(file, dir, temporary, base))
	}
	return true, p.discard(file, dir, temporary, err)
}

// publish gives the committed file its name. If a restart swallows the reply, the
// file that has the name tells whether it worked.
func (p *put) publish(file *File, dir place, temporary, base string) error {
	err := p.fs.rename(lingering, dir, temporary, dir, base)
	if errors.Is(err, errSessionLost) {
		if h, _, failure := p.fs.lookup(dir.child(base)); failure == nil && h == file.handle {
			return nil
		}
		return p.fs.rename(lingering, dir, temporary, dir, base)
	}
	return err
}

// discard returns cause, after removing the temporary file if that is an error.
func (p *put) discard(file *File, dir place, temporary string, cause error) error {
	if cause == nil || file.handle == "" && !errors.Is(cause, oncrpc.ErrOutcomeUnknown) && !errors.Is(cause, ErrBadReply) {
		return cause
	}
	ctx, stop := linger(p.fs.ctx)
	defer stop()
	if !restarted(cause) { // only a restart is worth waiting out
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 10*farewell)
		defer cancel()
	}
	if file.handle != "" && !file.closed.Swap(true) {
		file.pending.fail(cause) // nothing needs committing
		_ = file.flush(ctx, true)
	}
	err := p.fs.WithContext(ctx).remove(dir, temporary)
	if err != nil && !refused(err, statusNoEnt) {
		return &LeftoverError{Name: temporary, Err: cause}
	}
	return cause
}
