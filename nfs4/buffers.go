package nfs4

import (
	"sync/atomic"

	"github.com/verbena-rdma/verbena/frwr"
)

// smallFile is the most that moves in the same call that opens or finds a file.
const smallFile = 64 << 10

// quota is an amount that is taken and given back, and never waited for.
type quota struct{ left atomic.Int64 }

func (q *quota) take(n int) bool {
	if q.left.Add(-int64(n)) < 0 {
		q.give(n)
		return false
	}
	return true
}

func (q *quota) give(n int) { q.left.Add(int64(n)) }

// bufferPool lends the buffers of transfers, and bounds them.
type bufferPool struct {
	arena *frwr.Arena
	// spare counts the buffers in flight beyond each transfer's first, so that memory
	// does not multiply with the number of transfers.
	spare quota
	// uncommitted counts the bytes that are kept to be written again.
	uncommitted quota
}

// buffer goes back to its pool when its last holder releases it.
type buffer struct {
	pool    *bufferPool
	data    []byte
	holders atomic.Int32
	charge  int // to pool.uncommitted
}

func (p *bufferPool) take(size int) *buffer {
	b := &buffer{pool: p, data: p.arena.Alloc(size)}
	b.hold()
	return b
}

// keep returns a buffer that counts as uncommitted and starts with data, or nil if
// there is no room. That is from, if data lies in one, and otherwise a copy.
func (p *bufferPool) keep(data []byte, from *buffer) *buffer {
	size := len(data)
	if from != nil {
		size = len(from.data)
	}
	// Rounding up also bounds the number of small writes that are kept.
	charge := (size + pageSize - 1) / pageSize * pageSize
	switch {
	case !p.uncommitted.take(charge):
		return nil
	case from != nil:
		from.hold()
	default:
		from = p.take(size)
		copy(from.data, data)
	}
	from.charge = charge
	return from
}

func (b *buffer) hold() { b.holders.Add(1) }

// release does nothing to a nil buffer, which stands for the caller's own memory.
func (b *buffer) release() {
	if b != nil && b.holders.Add(-1) == 0 {
		_ = b.pool.arena.Free(b.data) // it fails only for memory that take did not return
		b.pool.uncommitted.give(b.charge)
	}
}
