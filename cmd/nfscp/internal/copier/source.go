package copier

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/nfs4"
)

// content is the bytes of a source. A local one can be read, and a remote one writes
// itself. Both fail with [nfs4.ErrChanged] if the file changes meanwhile.
type content struct {
	label   label
	open    func() (io.ReadCloser, error)
	writeTo func(io.Writer) error
	// spent, if set, tells whether the source cannot start again.
	spent func() bool
}

// reader opens either kind of source.
func (c content) reader() (io.ReadCloser, error) {
	if c.open != nil {
		return c.open()
	}
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		w.CloseWithError(c.writeTo(w))
	}()
	return pipe{r, done}, nil
}

// pipe waits for its writer, which has a file to close on the server.
type pipe struct {
	*io.PipeReader
	done chan struct{}
}

func (p pipe) Close() error {
	defer func() { <-p.done }()
	return p.PipeReader.Close()
}

// clockTick is twice the longest step of the clock that Linux stamps files with.
const clockTick = 20 * time.Millisecond

// watchedFile is a local file that ends with an error if it has changed.
type watchedFile struct {
	file   *os.File
	before fs.FileInfo
}

func watch(file *os.File, err error) (io.ReadCloser, error) {
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		_ = file.Close() // it was only read
		return nil, err
	}
	// A write in the same tick as the last one would leave the times as they are.
	if age := time.Since(info.ModTime()); age.Abs() < clockTick {
		time.Sleep(clockTick - age)
	}
	return watchedFile{file, info}, nil
}

func (w watchedFile) Close() error { return w.file.Close() }

func (w watchedFile) Read(p []byte) (int, error) {
	n, err := w.file.Read(p)
	if err != io.EOF {
		return n, err
	}
	after, err := w.file.Stat()
	switch {
	case err != nil:
		return n, err
	case after.Size() != w.before.Size() || !after.ModTime().Equal(w.before.ModTime()) || !sameChangeTime(w.before, after):
		return n, nfs4.ErrChanged
	}
	return n, io.EOF
}

// maxReplay is more than a destination reads before it can refuse a file.
const maxReplay = 128 << 10

// streamContent is a source that can be read only once, apart from its first bytes.
func streamContent(name label, open func() (io.Reader, error)) content {
	var s replay
	return content{label: name, spent: func() bool { return s.spent }, open: func() (_ io.ReadCloser, err error) {
		if s.r == nil {
			s.r, err = open()
		}
		return io.NopCloser(io.MultiReader(bytes.NewReader(s.head), &s)), err
	}}
}

// replay notes the first bytes that it reads.
type replay struct {
	r     io.Reader
	head  []byte
	ended bool
	spent bool
}

func (s *replay) Read(p []byte) (int, error) {
	if s.ended { // a terminal would wait for more
		return 0, io.EOF
	}
	n, err := s.r.Read(p)
	s.ended = err == io.EOF
	if s.spent = s.spent || len(s.head)+n > maxReplay || err != nil && !s.ended; !s.spent {
		s.head = append(s.head, p[:n]...)
	}
	return n, err
}
