package nfs4

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
)

// readFileAttempts is how often ReadFile tries a file that keeps changing.
const readFileAttempts = 3

// Get writes a whole file to w. A file of up to 64 KiB takes one round trip, and a
// larger one is read with [Config.Depth] calls in flight. If the file changes
// between those calls, Get fails with [ErrChanged] after w has had its data.
func (f *FS) Get(name string, w io.Writer) error {
	head := f.client.buffers.take(min(smallFile, f.client.readSize))
	defer head.release()
	var (
		h    handle
		info attributes
		n    int
		eof  bool
	)
	err := f.at(name, follow, func(dir place, base string) (err error) {
		if len(dir.via) >= maxLookupsBeforeRead {
			if dir, err = f.pin(dir); err != nil {
				return err
			}
		}
		p := dir.child(base)
		return f.client.do(f.ctx, repeatable, func(q *compound) {
			q.lookup(p, lookupMask)
			q.mayRead()
			q.read(stateID{}, 0, head.data)
			q.MaxResults += lookupResults(p) + mayReadResults
		}, func(q *compound) {
			if h, info = q.lookupResult(p); q.outcome() == nil && info.Type() == fs.ModeSymlink {
				q.err = StatusSymlink
			}
			q.mayReadResult()
			n, eof = q.readResult()
		})
	})
	if err != nil {
		return pathError("read", name, err)
	}
	if eof {
		_, err = writeAll(w, head.data[:n])
		return err
	}
	// Once open, the file stays readable even if it is replaced or removed.
	file, err := f.OpenFile(name, os.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it has nothing to commit
	if file.handle != h {               // that has happened already
		if info, err = file.stat(); err != nil {
			return file.fail("read", err)
		}
		n = 0
	}
	return file.getRest(w, head.data[:n], &info)
}

// getRest writes head and all that follows it, and checks that the file is as before.
func (f *File) getRest(w io.Writer, head []byte, before *attributes) error {
	if err := f.allows(accessRead, 0, 0); err != nil {
		return f.fail("read", err)
	}
	if _, err := writeAll(w, head); err != nil {
		return err
	}
	if _, err := f.download(w, int64(len(head)), before.size); err != nil {
		return err
	}
	after, err := f.stat()
	if err == nil && !after.sameContent(before) {
		err = ErrChanged
	}
	return f.fail("read", err)
}

// ReadFile returns a whole file. If that changes meanwhile it tries twice more, and
// then fails with [ErrChanged].
func (f *FS) ReadFile(name string) ([]byte, error) {
	content := bytes.NewBuffer([]byte{})
	for attempt := 1; ; attempt++ {
		switch err := f.Get(name, content); {
		case err == nil:
			return content.Bytes(), nil
		case !errors.Is(err, ErrChanged) || attempt == readFileAttempts:
			return nil, err
		}
		content.Reset()
	}
}
