package copier

import (
	"context"
	"errors"
	"io"
	"time"
)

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
