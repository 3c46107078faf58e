package nfs4

import (
	"sync/atomic"

	"github.com/verbena-rdma/verbena/frwr"
)

// smallFile is the most that moves in the same call that opens or finds a file.
const smallFile = 64 << 10

// bufferPool lends the buffers of transfers. Each transfer can always have one,
// and all share the spare ones, so memory does not multiply with their number.
type bufferPool struct {
	arena *frwr.Arena
	spare atomic.Int64
}

// take returns a buffer, or nil if it would be a spare one and none is left.
func (p *bufferPool) take(size int, spare bool) []byte {
	if spare && p.spare.Add(-1) < 0 {
		p.spare.Add(1)
		return nil
	}
	return p.arena.Alloc(size)
}

func (p *bufferPool) give(buffer []byte, spare bool) {
	_ = p.arena.Free(buffer) // it fails only for a buffer that take did not return
	if spare {
		p.spare.Add(1)
	}
}
