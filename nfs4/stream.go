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
	d := &downloader{client: f.fs.client, w: w, expected: size - offset}
	_, err := f.transfer(accessRead, offset, d)
	if d.err != nil {
		return d.written, d.err
	}
	return d.written, f.fail("read", err)
}

type downloader struct {
	client   *Client
	w        io.Writer
	expected int64 // bytes not yet asked for
	written  int64
	err      error
}

func (d *downloader) next(idle bool) ([]byte, *buffer) {
	if d.expected <= 0 && !idle { // the file has grown if the last block does not end it
		return nil, nil
	}
	b := d.client.buffers.take(d.client.readSize)
	data := b.data
	if d.expected > 0 && d.expected < int64(len(data)-pageSize) {
		// Expose no more than needed, but enough for the server to see the end.
		data = data[:(d.expected/pageSize+1)*pageSize]
	}
	d.expected -= int64(len(data))
	return data, b
}

func (d *downloader) done(data []byte) error {
	var n int
	n, d.err = writeAll(d.w, data)
	d.written += int64(n)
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
	u := &uploader{client: f.fs.client, r: r}
	n, err := f.transfer(accessWrite, f.offset, u)
	if f.offset += n; err != nil {
		return n, f.fail("write", err)
	}
	return n, u.err
}

type uploader struct {
	client *Client
	r      io.Reader
	ended  bool
	err    error
}

func (u *uploader) next(bool) ([]byte, *buffer) {
	if u.ended {
		return nil, nil
	}
	b := u.client.buffers.take(u.client.writeSize)
	n, err := fill(u.r, b.data)
	u.ended, u.err = n < len(b.data) || err != nil, err
	return b.data[:n], b
}

func (*uploader) done([]byte) error { return nil }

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
