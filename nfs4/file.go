package nfs4

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path"
	"sync"
	"sync/atomic"
	"syscall"
)

// File is an open file or directory. It is safe for concurrent use; calls that
// use the file's position take turns.
//
// What is written is visible to other clients at once, and safe from a crash of
// the server only when [File.Sync] or [File.Close] has succeeded. Until then the
// client keeps a copy, and writes it again if the server loses it.
type File struct {
	fs     *FS
	name   string
	flag   int
	access uint32
	owner  uint64

	handle            handle
	clientID          uint64 // under which state is valid
	state, delegation stateID
	stateless         atomic.Bool // the server has forgotten state
	closed            atomic.Bool
	log               *writeLog // nil unless it is open for writing
	// writing is held for reading by each write, so that Close commits them all.
	writing sync.RWMutex
	losses  uint64 // of log, when it was opened

	position sync.Mutex
	offset   int64
	ahead    readAhead
	listing  *listing // nil unless it is a directory
}

var _ interface {
	fs.ReadDirFile
	io.ReadWriteSeeker
	io.ReaderAt
	io.WriterAt
	io.ReaderFrom
	io.WriterTo
} = (*File)(nil)

// Name returns the name that the file was opened with.
func (f *File) Name() string { return f.name }

func (f *File) fail(op string, err error) error {
	if err == io.EOF { // readers must return it bare
		return err
	}
	return pathError(op, f.name, err)
}

// allows reports why the file cannot be read or written at offset.
func (f *File) allows(access uint32, offset int64, size int) error {
	switch {
	case f.closed.Load():
		return fs.ErrClosed
	case f.listing != nil:
		return syscall.EISDIR
	case f.access&access == 0:
		return fmt.Errorf("the file was not opened for that: %w", syscall.EBADF)
	case offset < 0 || offset > math.MaxInt64-int64(size):
		return fmt.Errorf("%w: the offset %d is out of range", fs.ErrInvalid, offset)
	}
	return nil
}

// stateIn returns the state ID that stands for the file in a session.
func (f *File) stateIn(s *session) stateID {
	if s.clientID != f.clientID || f.stateless.Load() {
		return stateID{}
	}
	return f.state
}

// do makes a repeatable call on the file, and again without its state if that is lost.
func (f *File) do(ctx context.Context, encode, decode func(*compound)) error {
	try := func() error {
		return f.fs.client.do(ctx, repeatable, func(q *compound) {
			q.walk(place{from: f.handle})
			encode(q)
		}, func(q *compound) {
			q.result(opPutFH)
			decode(q)
		})
	}
	err := try()
	if stateLost(err) {
		f.stateless.Store(true)
		return try()
	}
	return err
}

// Stat describes the file as it is now.
func (f *File) Stat() (fs.FileInfo, error) {
	info, err := f.stat()
	if err != nil {
		return nil, f.fail("stat", err)
	}
	info.name = path.Base(f.name)
	return &info, nil
}

func (f *File) stat() (attributes, error) {
	if f.closed.Load() {
		return attributes{}, fs.ErrClosed
	}
	_, info, err := f.fs.describe(place{from: f.handle}, statMask)
	return info, err
}

// Seek sets the position for Read, Write, WriteTo and ReadFrom.
func (f *File) Seek(offset int64, whence int) (int64, error) {
	f.position.Lock()
	defer f.position.Unlock()
	switch whence {
	case io.SeekStart:
	case io.SeekCurrent:
		offset += f.offset
	case io.SeekEnd:
		info, err := f.stat()
		if err != nil {
			return 0, f.fail("seek", err)
		}
		offset += info.size
	default:
		return 0, f.fail("seek", fs.ErrInvalid)
	}
	if f.listing != nil && offset == 0 && whence == io.SeekStart && !f.closed.Load() {
		*f.listing = listing{}
	} else if err := f.allows(f.access, offset, 0); err != nil {
		return 0, f.fail("seek", err)
	}
	f.offset = offset
	return offset, nil
}

// Truncate sets the size of the file.
func (f *File) Truncate(size int64) error { return f.fail("truncate", f.truncate(size)) }

func (f *File) truncate(size int64) error {
	if err := f.allows(accessWrite, size, 0); err != nil {
		return err
	}
	return f.log.truncate(f.fs.ctx, f, size)
}

// Sync has the server commit what was written to its disk. It fails with
// [ErrWriteLost] if the server has refused any of it.
func (f *File) Sync() error {
	if f.closed.Load() {
		return f.fail("sync", fs.ErrClosed)
	}
	if f.log == nil {
		return nil
	}
	return f.fail("sync", f.log.sync(f.fs.ctx, f))
}

// Close is [File.Sync], and then frees the file on the server. If the context has
// ended, it still takes a moment to try.
func (f *File) Close() error {
	if f.closed.Swap(true) {
		return f.fail("close", fs.ErrClosed)
	}
	f.ahead.close()
	ctx, stop := linger(f.fs.ctx)
	defer stop()
	var err error
	if f.log != nil {
		f.writing.Lock()
		defer f.writing.Unlock()
		err = f.log.sync(ctx, f)
	}
	f.release(ctx)
	return f.fail("close", withDeadline(f.fs.ctx, err))
}

// release frees the file, with no commit. A server that misses it does so when the
// lease ends.
func (f *File) release(ctx context.Context) {
	if f.log != nil {
		f.log.leave(f)
	}
	if f.listing != nil {
		return
	}
	_ = f.do(ctx, func(q *compound) {
		q.footprint.endsFile = f.log != nil
		if state := f.stateIn(q.session); state != (stateID{}) {
			q.close(state)
		}
	}, func(*compound) {})
}
