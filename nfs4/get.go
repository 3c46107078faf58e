package nfs4

import (
	"bytes"
	"io"
	"io/fs"
	"os"
)

// Get writes a whole file to w. A file of up to 64 KiB takes one round trip, and a
// larger one is read with [Config.Depth] calls in flight.
func (f *FS) Get(name string, w io.Writer) error {
	buffer := f.client.buffers.take(min(smallFile, f.client.readSize), false)
	defer f.client.buffers.give(buffer, false)
	var (
		h    handle
		info attributes
		n    int
		eof  bool
	)
	err := f.at(name, follow, func(dir place, base string) error {
		p := dir.child(base)
		return f.client.do(f.ctx, repeatable, func(q *compound) {
			q.lookup(p)
			q.read(stateID{}, 0, buffer)
		}, func(q *compound) {
			if h, info = q.lookupResult(p); q.outcome() == nil && info.Type() == fs.ModeSymlink {
				q.err = statusSymlink
			}
			n, eof = q.readResult()
		})
	})
	if err != nil {
		return pathError("read", name, err)
	}
	if eof {
		_, err = writeAll(w, buffer[:n])
		return err
	}
	// Once open, the file stays readable even if it is replaced or removed.
	file, err := f.OpenFile(name, os.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it has nothing to commit
	if file.handle != h {               // that has happened already
		_, err = file.WriteTo(w)
	} else if _, err = writeAll(w, buffer[:n]); err == nil {
		_, err = file.download(w, int64(n), info.size)
	}
	return err
}

// ReadFile returns a whole file.
func (f *FS) ReadFile(name string) ([]byte, error) {
	content := bytes.NewBuffer([]byte{})
	if err := f.Get(name, content); err != nil {
		return nil, err
	}
	return content.Bytes(), nil
}
