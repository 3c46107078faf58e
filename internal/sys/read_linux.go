package sys

import (
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// reader is the state of a hostFile's one Read. os.File's own wraps a passed
// deadline in a new error, and that is how every wait is woken.
type reader struct {
	mu      sync.Mutex
	attempt func(fd uintptr) bool // tryRead, bound once
	event   []byte
	n       int
	err     error
}

func (r *reader) tryRead(fd uintptr) bool {
	for r.err = unix.EINTR; r.err == unix.EINTR; {
		r.n, r.err = unix.Read(int(fd), r.event)
	}
	return r.err != unix.EAGAIN
}

func (f *hostFile) Read(event []byte) (int, error) {
	r := &f.reader
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.attempt == nil {
		r.attempt = r.tryRead
	}
	r.event = event
	switch err := f.raw.Read(r.attempt); {
	case err != nil && f.Fd() == closedFd:
		return 0, os.ErrClosed
	case err != nil:
		return 0, err
	case r.err != nil:
		return 0, r.err
	case r.n == 0:
		return 0, io.EOF
	}
	return r.n, nil
}
