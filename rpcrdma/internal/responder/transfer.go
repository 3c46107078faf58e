package responder

import (
	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/queue"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// maxDirect is the most that one request moves, well within any device's limit.
	maxDirect = 4 << 20
	// Memory that cannot be pinned moves through a few staging buffers. If those
	// cannot be pinned either, it moves through the connection's own ring, so
	// that no connection ever waits for another.
	stagingSize       = 128 << 10
	maxStagingBuffers = 4
)

// move is data to read from the peer, or to write to it.
type move struct {
	local  []byte
	key    uint32
	offset uint64
}

// transfer is what to do when a request in the send queue has completed.
type transfer struct {
	number  uint32
	hold    frwr.Hold
	staging []byte // from the server's arena
	// A read that went through other memory is copied from there.
	from, to []byte
	// last is the exchange whose arguments this completes or whose reply.
	last *Exchange
}

// mover makes the RDMA Reads and Writes of a connection, and holds their memory until
// they have completed.
type mover struct {
	link           *link.Link
	holder         *frwr.Holder
	arena          *frwr.Arena
	transfers      queue.FIFO[transfer]
	stagingBuffers int
}

// addMoves puts an exchange's moves in the send queue, and tells whether all are.
func (m *mover) addMoves(x *Exchange, op uverbs.Opcode) bool {
	for x.moved < len(x.moves) {
		next := &x.moves[x.moved]
		if !m.link.CanAdd() {
			return false
		}
		request, n := m.addPiece(op, next.local, x.moved == len(x.moves)-1)
		if request == nil {
			return false
		}
		request.RKey, request.RemoteAddr = next.key, next.offset
		next.local, next.offset = next.local[n:], next.offset+uint64(n)
		if len(next.local) == 0 {
			x.moved++
		}
	}
	return true
}

// addPiece adds a request for the first n bytes of local, or returns nil for now.
func (m *mover) addPiece(op uverbs.Opcode, local []byte, lastMove bool) (request *uverbs.SendWR, n int) {
	t := m.transfers.Next()
	n = min(len(local), maxDirect)
	if m.holder.Hold(&t.hold, local[:n]) {
		// A write ends with its reply, which is signaled.
		request = m.link.AddMemory(op, t.hold.SGE, op == uverbs.OpRead && lastMove)
	} else if request, n = m.addStaged(t, op, local); request == nil {
		return nil, 0
	}
	t.number = m.link.Added()
	m.transfers.Commit()
	return request, n
}

// addStaged is addPiece for memory that cannot be pinned.
func (m *mover) addStaged(t *transfer, op uverbs.Opcode, local []byte) (*uverbs.SendWR, int) {
	if len(local) > link.RingPiece && m.stagingBuffers == maxStagingBuffers {
		return nil, 0
	}
	through := m.stage(t, len(local))
	switch {
	case through == nil:
		return nil, 0
	case op == uverbs.OpRead:
		t.from, t.to = through, local[:len(through)]
	default:
		copy(through, local)
	}
	if t.staging != nil {
		return m.link.AddMemory(op, t.hold.SGE, true), len(through)
	}
	return m.link.AddRing(op, through, op == uverbs.OpRead), len(through)
}

// stage returns registered memory for up to n bytes, or nil for now.
func (m *mover) stage(t *transfer, n int) []byte {
	if n > link.RingPiece {
		buffer := m.arena.Alloc(stagingSize)
		through := buffer[:min(n, stagingSize)]
		if m.holder.Hold(&t.hold, through) {
			t.staging = buffer
			m.stagingBuffers++
			return through
		}
		_ = m.arena.Free(buffer)
	}
	space := m.link.RingSpace(min(n, link.RingPiece))
	return space[:cap(space)]
}

// endsArguments marks the request just added as the last read of an exchange.
func (m *mover) endsArguments(x *Exchange) { m.transfers.Last().last = x }

// endsReply keeps an exchange until the Send just added has completed.
func (m *mover) endsReply(x *Exchange) {
	m.link.SignalSoon()
	// As a rule the last write lies just before, and its record will do for both.
	t := m.transfers.Last()
	if m.transfers.Len() == 0 || t.number != m.link.Added()-1 || t.last != nil || t.to != nil || t.staging != nil {
		t = m.transfers.Next()
		m.transfers.Commit()
	}
	t.number, t.last = m.link.Added(), x
}

func (m *mover) busy() bool { return m.transfers.Len() > 0 }

// oldestDone tells whether there is a transfer that has completed.
func (m *mover) oldestDone() bool { return m.busy() && m.link.Done(m.transfers.Peek().number) }

// complete is drop for a transfer that has completed. It must run before the ring is
// used again: a read may lie there.
func (m *mover) complete() *Exchange {
	if t := m.transfers.Peek(); t.to != nil {
		copy(t.to, t.from)
	}
	return m.drop()
}

// drop frees the oldest transfer, and returns the exchange that it was the last of.
func (m *mover) drop() *Exchange {
	t := m.transfers.Peek()
	last := t.last
	m.holder.Release(&t.hold)
	if t.staging != nil {
		m.stagingBuffers--
		_ = m.arena.Free(t.staging) // the arena's own buffer, freed once
	}
	m.transfers.Drop()
	return last
}
