package nfs4

import (
	"io"
	"io/fs"
)

// WriteTo implements [io.WriterTo]. It keeps [Config.Depth] reads in flight while
// it writes to w.
func (f *File) WriteTo(w io.Writer) (int64, error) {
	f.position.Lock()
	defer f.position.Unlock()
	if err := f.allows(accessRead, f.offset, 0); err != nil {
		return 0, f.fail("read", err)
	}
	info, err := f.stat()
	if err != nil {
		return 0, f.fail("read", err)
	}
	n, err := f.download(w, f.offset, info.size)
	f.offset += n
	return n, err
}

// download reads from offset to the end of the file, which is expected at size.
func (f *File) download(w io.Writer, offset, size int64) (int64, error) {
	d := &downloader{buffers: f.borrower(accessRead), w: w, expected: size - offset}
	defer d.buffers.release()
	_, err := f.transfer(accessRead, offset, d)
	if d.err != nil {
		return d.written, d.err
	}
	return d.written, f.fail("read", err)
}

type downloader struct {
	buffers  borrower
	w        io.Writer
	expected int64 // bytes not yet asked for
	written  int64
	err      error
}

func (d *downloader) next(idle bool) []byte {
	if d.expected <= 0 && !idle { // the file has grown if the last block does not end it
		return nil
	}
	buffer := d.buffers.take()
	if d.expected > 0 && d.expected < int64(len(buffer)-pageSize) {
		// Expose no more than needed, but enough for the server to see the end.
		buffer = buffer[:(d.expected/pageSize+1)*pageSize]
	}
	d.expected -= int64(len(buffer))
	return buffer
}

func (d *downloader) done(data []byte) error {
	var n int
	n, d.err = writeAll(d.w, data)
	d.written += int64(n)
	d.buffers.reuse(data)
	return d.err
}

func writeAll(w io.Writer, data []byte) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	n, err := w.Write(data)
	if err == nil && n < len(data) {
		err = io.ErrShortWrite
	}
	return n, err
}

// ReadFrom implements [io.ReaderFrom]. It keeps [Config.Depth] writes in flight
// while it reads from r, and sends each block when that is full.
func (f *File) ReadFrom(r io.Reader) (int64, error) {
	f.position.Lock()
	defer f.position.Unlock()
	if err := f.allows(accessWrite, f.offset, 0); err != nil {
		return 0, f.fail("write", err)
	}
	u := &uploader{buffers: f.borrower(accessWrite), r: r}
	defer u.buffers.release()
	n, err := f.transfer(accessWrite, f.offset, u)
	if f.offset += n; err != nil {
		return n, f.fail("write", err)
	}
	return n, u.err
}

type uploader struct {
	buffers borrower
	r       io.Reader
	ended   bool
	err     error
}

func (u *uploader) next(bool) []byte {
	if u.ended {
		return nil
	}
	buffer := u.buffers.take()
	n, err := fill(u.r, buffer)
	u.ended, u.err = n < len(buffer) || err != nil, err
	return buffer[:n]
}

func (u *uploader) done(data []byte) error {
	u.buffers.reuse(data)
	return nil
}

// fill reads until buffer is full or r ends. Unlike [io.ReadFull] it keeps r's own
// [io.ErrUnexpectedEOF] apart from a proper end.
func fill(r io.Reader, buffer []byte) (n int, err error) {
	for n < len(buffer) && err == nil {
		var more int
		if more, err = r.Read(buffer[n:]); more < 0 || more > len(buffer)-n {
			return n, fs.ErrInvalid
		}
		n += more
	}
	if err == io.EOF { // only a bare one is a proper end
		err = nil
	}
	return n, err
}

// borrower holds the buffers of one transfer.
type borrower struct {
	pool      *bufferPool
	size      int
	all, idle [][]byte
}

func (f *File) borrower(access uint32) borrower {
	return borrower{pool: &f.fs.client.buffers, size: f.blockSize(access)}
}

// take returns a buffer. It can return nil only while others are in use.
func (b *borrower) take() []byte {
	if last := len(b.idle) - 1; last >= 0 {
		buffer := b.idle[last]
		b.idle = b.idle[:last]
		return buffer
	}
	buffer := b.pool.take(b.size, len(b.all) > 0)
	if buffer != nil {
		b.all = append(b.all, buffer)
	}
	return buffer
}

func (b *borrower) reuse(buffer []byte) { b.idle = append(b.idle, buffer[:b.size]) }

func (b *borrower) release() {
	for i, buffer := range b.all {
		b.pool.give(buffer, i > 0)
	}
}
