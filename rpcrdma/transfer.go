package rpcrdma

import (
	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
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
	ringPiece         = smallestRing / 4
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
	// last is the exchange whose arguments this completes or, if replied, whose reply.
	last    *exchange
	replied bool
}

// addMoves puts an exchange's moves in the send queue, and tells whether all are.
func (c *conn) addMoves(x *exchange, op uverbs.Opcode) bool {
	for x.moved < len(x.moves) {
		m := &x.moves[x.moved]
		if !c.canAdd() {
			return false
		}
		request, n := c.addPiece(op, m.local, x.moved == len(x.moves)-1)
		if request == nil {
			return false
		}
		request.RKey, request.RemoteAddr = m.key, m.offset
		if m.local, m.offset = m.local[n:], m.offset+uint64(n); len(m.local) == 0 {
			x.moved++
		}
	}
	return true
}

// addPiece adds a request for the first n bytes of local, or returns nil for now.
func (c *conn) addPiece(op uverbs.Opcode, local []byte, lastMove bool) (request *uverbs.SendWR, n int) {
	t := c.inTransfer.next()
	piece := local[:min(len(local), maxDirect)]
	if c.holder.Hold(&t.hold, piece) {
		// A write ends with its reply, which is signaled.
		request = c.send.addMemory(op, t.hold.SGE, op == uverbs.OpRead && lastMove)
	} else if len(local) > ringPiece && c.stagingBuffers == maxStagingBuffers {
		return nil, 0
	} else if through := c.stage(t, len(local)); through == nil {
		return nil, 0
	} else {
		if piece = local[:len(through)]; op == uverbs.OpRead {
			t.from, t.to = through, piece
		} else {
			copy(through, piece)
		}
		if t.staging != nil {
			request = c.send.addMemory(op, t.hold.SGE, true)
		} else {
			request = c.send.addRing(op, through, op == uverbs.OpRead)
		}
	}
	t.number = c.send.added
	c.inTransfer.tail++
	return request, len(piece)
}

// stage returns registered memory for up to n bytes, or nil for now.
func (c *conn) stage(t *transfer, n int) []byte {
	if n > ringPiece {
		buffer := c.server.arena.Alloc(stagingSize)
		through := buffer[:min(n, stagingSize)]
		if c.holder.Hold(&t.hold, through) {
			t.staging = buffer
			c.stagingBuffers++
			return through
		}
		_ = c.server.arena.Free(buffer)
	}
	space := c.send.space(min(n, ringPiece))
	return space[:cap(space)]
}

// pull fetches an exchange's arguments, and tells whether all are on their way.
func (c *conn) pull(x *exchange) bool {
	if len(x.moves) == 0 {
		c.pulled(x)
		return true
	}
	if !c.addMoves(x, uverbs.OpRead) {
		return false
	}
	c.inTransfer.at(c.inTransfer.tail - 1).last = x
	return true
}

func (c *conn) pulled(x *exchange) {
	c.beingPulled -= int64(x.size)
	x.moves, x.moved = x.moves[:0], 0
	if x.header.Type == wire.NoMessage {
		if xid, direction := oncrpc.Peek(x.message); xid != x.header.XID || direction != oncrpc.CallMessage {
			x.refusal = errNoRPC
			c.replying.push(x)
			return
		}
	}
	c.start(x)
}

// endTransfers must run before the ring is used again: a read may lie there.
func (c *conn) endTransfers() {
	for c.inTransfer.len() > 0 && c.send.done(c.inTransfer.at(c.inTransfer.head).number) {
		if t := c.inTransfer.at(c.inTransfer.head); t.to != nil {
			copy(t.to, t.from)
		}
		switch last, replied := c.endTransfer(); {
		case replied:
			c.release(last)
		case last != nil:
			c.pulled(last)
		}
	}
}

// endTransfer frees the oldest transfer, and returns its last and replied.
func (c *conn) endTransfer() (*exchange, bool) {
	t := c.inTransfer.at(c.inTransfer.head)
	last, replied := t.last, t.replied
	c.holder.Release(&t.hold)
	if t.staging != nil {
		c.stagingBuffers--
		_ = c.server.arena.Free(t.staging)
	}
	*t = transfer{}
	c.inTransfer.head++
	return last, replied
}

// releaseOnceSent keeps an exchange until the request just added has completed.
func (c *conn) releaseOnceSent(x *exchange) {
	c.send.signalSoon()
	// As a rule the last write lies just before, and its record will do for both.
	t := c.inTransfer.at(c.inTransfer.tail - 1)
	if c.inTransfer.len() == 0 || t.number != c.send.added-1 || t.last != nil || t.to != nil || t.staging != nil {
		t = c.inTransfer.next()
		c.inTransfer.tail++
	}
	t.number, t.last, t.replied = c.send.added, x, true
}
