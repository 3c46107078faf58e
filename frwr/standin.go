package frwr

import (
	"fmt"
	"runtime/debug"
	"syscall"

	"github.com/verbena-rdma/verbena/uverbs"
)

// standIn is exposed in place of memory that Linux will not pin: the shared
// mapping of a file on disk that a peer is to write, or on Linux 6.1 one that
// is read-only. The zero value stands in for nothing.
type standIn struct {
	memory []byte
	// original is set if what the peer wrote must be copied back.
	original []byte
}

// newStandIn copies a buffer to memory that touches as many pages.
func newStandIn(b *Buffer, pageSize int) (standIn, error) {
	space := make([]byte, len(b.Data)+pageSize)
	s := standIn{memory: space[(address(b.Data)-address(space))%uintptr(pageSize):][:len(b.Data)]}
	if !tryCopy(s.memory, b.Data) {
		return standIn{}, fmt.Errorf("frwr: %w: the buffer cannot be read; it is unmapped, or lies beyond the end of its file", syscall.EFAULT)
	}
	if b.Access&uverbs.RemoteWrite == 0 {
		return s, nil
	}
	// Better to learn now that it is read-only than when the peer has done its work.
	s.original = b.Data
	return s, s.copyBack()
}

func (s *standIn) copyBack() error {
	if !tryCopy(s.original, s.memory) {
		return fmt.Errorf("frwr: %w: the buffer cannot be written; it is read-only, or its file has shrunk or has no room", syscall.EFAULT)
	}
	return nil
}

// end follows the death of the key.
func (s *standIn) end() error {
	err := s.copyBack()
	*s = standIn{}
	return err
}

// tryCopy is copy for mapped memory, which may fault.
func tryCopy(to, from []byte) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { ok = recover() == nil }()
	copy(to, from)
	return true
}
