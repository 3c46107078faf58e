package nfs4

import (
	"errors"
	"io"
)

// ReadAt implements [io.ReaderAt]. Over RDMA the server writes straight into p,
// with several calls in flight if it is larger than a block. It always asks the server.
func (f *File) ReadAt(p []byte, offset int64) (int, error) {
	n, err := f.moveAt(accessRead, p, offset)
	return n, f.fail("read", err)
}

// WriteAt implements [io.WriterAt]. It has several calls in flight if p is larger
// than a block. It copies p, to keep it until it is committed, except with O_SYNC. After an error, parts
// beyond the count may have been written too.
func (f *File) WriteAt(p []byte, offset int64) (int, error) {
	n, err := f.moveAt(accessWrite, p, offset)
	return n, f.fail("write", err)
}

// Read implements [io.Reader]. From the third in a row it reads ahead, unless
// [Config.NoReadAhead] is set. So it can miss what another client has written in the last 100 ms.
func (f *File) Read(p []byte) (int, error) {
	f.position.Lock()
	defer f.position.Unlock()
	err := f.allows(accessRead, f.offset, len(p))
	if err != nil {
		return 0, f.fail("read", err)
	}
	n := f.ahead.read(f, p)
	if n < len(p) {
		var more int
		more, err = f.ReadAt(p[n:], f.offset+int64(n))
		n += more
	}
	f.offset += int64(n)
	if f.ahead.passed(f.offset, err); n > 0 && errors.Is(err, io.EOF) {
		err = nil
	}
	return n, err
}

// Write implements [io.Writer]. Each Write is at least one call.
func (f *File) Write(p []byte) (int, error) {
	f.position.Lock()
	defer f.position.Unlock()
	n, err := f.WriteAt(p, f.offset)
	f.offset += int64(n)
	return n, err
}

func (f *File) blockSize(access uint32) int {
	if access == accessRead {
		return f.fs.client.readSize
	}
	return f.fs.client.writeSize
}

func (f *File) moveAt(access uint32, p []byte, offset int64) (n int, err error) {
	if err := f.allows(access, offset, len(p)); err != nil {
		return 0, err
	}
	if size := f.blockSize(access); len(p) <= size {
		b := block{offset: offset, data: p}
		f.move(f.fs.ctx, access, &b)
		n, err = b.n, b.err
	} else {
		var moved int64
		moved, err = f.transfer(access, offset, &slicer{rest: p, size: size})
		n = int(moved)
	}
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// slicer cuts the caller's buffer into blocks.
type slicer struct {
	rest []byte
	size int
}

func (s *slicer) next(bool) (data []byte, _ *buffer) {
	n := min(len(s.rest), s.size)
	data, s.rest = s.rest[:n], s.rest[n:]
	return data, nil
}

func (*slicer) done([]byte) error { return nil }
