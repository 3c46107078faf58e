package copier

import (
	"context"
	"io"
	"io/fs"

	"github.com/verbena-rdma/verbena/internal/sparse"
)

// meter carries one file's bytes. It reports progress, stops when the context
// ends, and tells the source's errors from the destination's.
type meter struct {
	ctx      context.Context
	source   content
	info     fs.FileInfo // nil for standard input
	observer Observer
	moved    int64
}

func (r *run) newMeter(source content, info fs.FileInfo) *meter {
	return &meter{ctx: r.ctx, source: source, info: info, observer: r.Observer}
}

func (m *meter) isFile() bool { return m.info != nil && m.info.Mode().IsRegular() }

// size is 0 for a stream.
func (m *meter) size() int64 {
	if m.isFile() {
		return m.info.Size()
	}
	return 0
}

// sparseSize is the size of a source that takes less room than that, and else 0.
func (m *meter) sparseSize() int64 {
	if m.isFile() {
		if used := inodeOf(m.info).Used; used >= 0 && used < m.size() {
			return m.size()
		}
	}
	return 0
}

func (m *meter) advance(n int64) {
	m.moved += n
	m.observer.Moved(n)
}

// restart counts the progress back, unless the source cannot start again.
func (m *meter) restart() bool {
	if m.source.spent != nil && m.source.spent() {
		return false
	}
	m.advance(-m.moved)
	return true
}

// read lends the source to consume as a reader.
func (m *meter) read(consume func(io.Reader) error) error {
	r, err := m.source.reader()
	if err != nil {
		return m.source.label.blame(err)
	}
	defer func() { _ = r.Close() }() // it was only read
	return consume(&meteredReader{m, r})
}

// writeTo writes the source to w.
func (m *meter) writeTo(w io.Writer, dest label) error {
	w = &meteredWriter{m, w, dest}
	if m.source.writeTo != nil {
		return m.source.label.blame(m.source.writeTo(w))
	}
	r, err := m.source.open()
	if err == nil {
		_, err = io.Copy(w, r)
		_ = r.Close() // it was only read
	}
	return m.source.label.blame(err)
}

// writeSparsely is writeTo that passes over the holes of a local source.
func (m *meter) writeSparsely(w *sparse.Writer, dest label) error {
	if m.source.writeTo != nil {
		return m.writeTo(w, dest)
	}
	return m.read(func(r io.Reader) error {
		_, err := w.ReadFrom(r)
		return dest.blame(err)
	})
}

type meteredReader struct {
	*meter
	r io.Reader
}

func (m *meteredReader) Read(p []byte) (int, error) {
	if err := m.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := m.r.Read(p)
	if m.advance(int64(n)); err == io.EOF { // it must stay bare
		return n, io.EOF
	}
	return n, m.source.label.blame(err)
}

func (m *meteredReader) SkipHole() (n int64, err error) {
	if skipper, ok := m.r.(sparse.Skipper); ok {
		n, err = skipper.SkipHole()
		m.advance(n)
	}
	return n, m.source.label.blame(err)
}

type meteredWriter struct {
	*meter
	w    io.Writer
	dest label
}

func (m *meteredWriter) Write(p []byte) (int, error) {
	if err := m.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := m.w.Write(p)
	m.advance(int64(n))
	return n, m.dest.blame(err)
}
