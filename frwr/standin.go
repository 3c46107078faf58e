package frwr

import (
	"bytes"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/uverbs"
)

// ErrNotCopiedBack says that a key is dead, but that what the peer wrote has
// not reached the buffer. The pool can go on. See [Region.Err].
var ErrNotCopiedBack = errors.New("frwr: what the peer wrote has not reached the buffer")

var (
	errUnreadable = fmt.Errorf("%w: the buffer cannot be read; it is unmapped, or lies beyond the end of its file", syscall.EFAULT)
	errUnwritable = fmt.Errorf("%w: the buffer cannot be written; it is read-only, or its file has shrunk or has no room", syscall.EFAULT)
)

// standIn is exposed in place of memory that Linux will not pin, such as the
// shared mapping of a file on disk. The zero value stands in for nothing.
type standIn struct {
	memory []byte
	// These are set if the peer may write. Only what differs from before is
	// copied back, since other processes may be writing the rest of the file.
	original, before []byte
}

// newStandIn copies a buffer to memory that touches as many pages.
func newStandIn(b *Buffer, pageSize int) (standIn, error) {
	space := make([]byte, len(b.Data)+pageSize)
	s := standIn{memory: space[(address(b.Data)-address(space))%uintptr(pageSize):][:len(b.Data)]}
	switch {
	case !tryCopy(s.memory, b.Data):
		return standIn{}, fmt.Errorf("frwr: %w", errUnreadable)
	case b.Access&uverbs.RemoteWrite == 0:
		return s, nil
	// Better to learn now that it is read-only than when the peer has done its work.
	case !tryCopy(b.Data[:1], s.memory):
		return standIn{}, fmt.Errorf("frwr: %w", errUnwritable)
	}
	s.original, s.before = b.Data, slices.Clone(s.memory)
	return s, nil
}

// end follows the death of the key.
func (s *standIn) end() (err error) {
	const block = 4096
	for start := 0; start < len(s.original) && err == nil; start += block {
		end := min(start+block, len(s.original))
		if first, last := difference(s.before[start:end], s.memory[start:end]); !tryCopy(s.original[start+first:start+last], s.memory[start+first:]) {
			err = fmt.Errorf("%w: %w", ErrNotCopiedBack, errUnwritable)
		}
	}
	*s = standIn{}
	return err
}

// difference returns the shortest range outside which a and b are the same.
func difference(a, b []byte) (start, end int) {
	if bytes.Equal(a, b) {
		return 0, 0
	}
	for a[start] == b[start] {
		start++
	}
	for end = len(a); a[end-1] == b[end-1]; {
		end--
	}
	return start, end
}

// tryCopy is copy for mapped memory, which may fault.
func tryCopy(to, from []byte) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { ok = recover() == nil }()
	copy(to, from)
	return true
}
