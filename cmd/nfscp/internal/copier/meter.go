package copier

import (
	"context"
	"errors"
	"io"
	"time"
)

// meter carries one file's bytes. It reports progress, stops when the context
// ends, and tells the source's errors from the destination's.
type meter struct {
	ctx      context.Context
	source   content
	observer Observer
	moved    int64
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

type meteredReader struct {
	*meter
	r io.Reader
}

func (m *meteredReader) Read(p []byte) (int, error) {
	n, err := m.r.Read(p)
	if m.advance(int64(n)); err == io.EOF { // it must stay bare
		return n, io.EOF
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

// signalLag is how long the end of a stream waits for a signal. Ctrl-C also ends
// the program that feeds a pipe, and what that had written is not the whole file.
const signalLag = 50 * time.Millisecond

// stream is a pipe, terminal or device, whose reads and writes can block for ever.
// When the context ends it leaves them behind, so the process must end soon.
type stream struct {
	ctx context.Context
	r   io.Reader
	w   io.Writer
}

func (s stream) Write(p []byte) (int, error) {
	return abandonable(s.ctx, func() (int, error) { return s.w.Write(p) })
}

func (s stream) Read(p []byte) (int, error) {
	n, err := abandonable(s.ctx, func() (int, error) { return s.r.Read(p) })
	if errors.Is(err, io.EOF) {
		select {
		case <-s.ctx.Done():
			return n, s.ctx.Err()
		case <-time.After(signalLag):
		}
	}
	return n, err
}

// abandonable returns the result of f, or the error of ctx if that ends first.
func abandonable[T any](ctx context.Context, f func() (T, error)) (T, error) {
	var (
		value, none T
		err         error
		done        = make(chan struct{})
	)
	go func() {
		defer close(done)
		value, err = f()
	}()
	select {
	case <-done:
		return value, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}
