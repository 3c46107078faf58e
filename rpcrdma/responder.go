package rpcrdma

import (
	"errors"

	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// responder is the half of a connection that answers calls.
type responder struct {
	handler oncrpc.Handler
	server  *Server // nil on a client
	stream  *stream // of a StreamListener, from the first call on
	// grant is the credits that replies give. Each has a receive buffer, which
	// its call keeps until the reply, so a client that obeys it finds one posted.
	grant int
	// invalidate says that the client offered remote invalidation.
	invalidate bool
	canRead    bool

	active int // exchanges, from the call until the reply's last request completes
	// An exchange with chunks passes through these in order; others skip some.
	admitting, pulling, replying fifo[*exchange]
	inTransfer                   fifo[transfer]
	leased                       int64 // of MaxBuffered; at least buffered
	buffered, beingPulled        int64
	stagingBuffers               int
	inAllowanceLine              bool  // guarded by the allowance
	grantedBytes                 int64 // its part of the memory for large grants
	spareExchanges               spares[exchange]

	runner
	guard
}

// exchange is one call from the peer, and its reply.
type exchange struct {
	conn    *conn
	slot    *slot
	header  wire.Header // the call's, which then becomes the reply's
	message []byte      // the call's inline part, and later all of it
	size    int         // of the whole call
	// refusal makes the answer an RDMA_ERROR.
	refusal error
	// key is what the reply invalidates, if it is not zero.
	key uint32

	request   oncrpc.Request
	reply     oncrpc.Reply
	rpcHeader []byte
	relayed   bool // the handler has set rpcHeader, in memory that is not kept
	planned   bool
	reduction reduction
	score     *score
	run       func() // kept, since a go statement with arguments allocates

	cost    int64    // its part of MaxBuffered
	buffers [][]byte // from the server's arena
	moves   []move
	moved   int // moves[:moved] are in the send queue
}

var errChunkedCallback = errors.New("a call from the server has chunks")

// accept takes the call in c.header, or a message that deserves RDMA_ERROR.
func (c *conn) accept(s *slot, payload []byte, refusal error) {
	if c.closing {
		return
	}
	x := c.spareExchanges.take()
	if x == nil {
		x = c.newExchange()
	}
	h := &c.header
	x.slot, x.message, x.refusal, x.key, x.planned = s, payload, refusal, 0, false
	c.active++
	c.note(CallReceived, h.XID, 0, len(payload), nil)
	if c.server != nil && int(h.Credits) > c.grant {
		c.server.raiseGrant(c)
	}
	if refusal == nil && h.Type == wire.Message && !h.HasChunks() {
		x.header.XID, x.header.Type = h.XID, wire.Message
		c.start(x)
		return
	}
	x.header.Take(h)
	switch {
	case refusal != nil:
	case c.server == nil:
		x.refusal = errChunkedCallback
	default:
		x.refusal = c.appraise(x)
	}
	if x.refusal != nil {
		c.replying.push(x)
	} else {
		c.admitting.push(x)
	}
}

func (c *conn) newExchange() *exchange {
	x := &exchange{conn: c}
	x.run, x.request.Peer = x.runAside, c.endpoint
	if c.server != nil {
		x.reply.Allocate = x.allocate
		if c.server.relays {
			x.request.Peer = relayPeer{c.endpoint, x}
		}
	}
	return x
}

func (x *exchange) allocate(n int) []byte {
	buffer := x.conn.server.arena.Alloc(n)
	x.buffers = append(x.buffers, buffer)
	return buffer
}

// pumpExchanges moves every exchange on as far as there is room.
func (c *conn) pumpExchanges() {
	// Replies go first, since they free what the others wait for.
	for c.replying.len() > 0 && c.sendReply(c.replying.first()) {
		c.replying.pop()
	}
	for c.admitting.len() > 0 && c.admit(c.admitting.first()) {
		c.admitting.pop()
	}
	for c.pulling.len() > 0 && c.pull(c.pulling.first()) {
		c.pulling.pop()
	}
}

// maxReplyKept is the largest encoder that a spare exchange holds on to.
const maxReplyKept = 64 << 10

// release ends an exchange that neither a handler nor the device uses.
func (c *conn) release(x *exchange) {
	c.buffered -= x.cost
	x.cost = 0
	if len(x.buffers) > 0 || x.header.HasChunks() || len(x.reply.Items()) > 0 {
		for _, buffer := range x.buffers {
			// The arena's own buffer, freed once.
			_ = c.server.arena.Free(buffer)
		}
		for i := range x.moves {
			x.moves[i].local = nil
		}
		clear(x.buffers)
		x.buffers, x.moves, x.moved, x.message = x.buffers[:0], x.moves[:0], 0, nil
		x.header.ClearChunks()
		// These lead into the buffers.
		x.request.Credential.Body, x.request.Verifier.Body = nil, nil
		x.request.Args.Reset(nil)
		x.reply.Reset()
	}
	if x.relayed {
		x.relayed, x.rpcHeader = false, nil
	}
	if cap(x.reply.Bytes()) > maxReplyKept {
		x.reply.Encoder = oncrpc.Encoder{}
	}
	c.active--
	c.spareExchanges.put(x)
}

// endExchanges drops what cannot be answered, once the link is closed. Those
// with a running handler end when it returns.
func (c *conn) endExchanges() {
	for c.inTransfer.len() > 0 {
		if last, _ := c.endTransfer(); last != nil {
			c.release(last)
		}
	}
	for _, queue := range []*fifo[*exchange]{&c.admitting, &c.pulling, &c.replying} {
		for queue.len() > 0 {
			c.release(queue.pop())
		}
	}
	for _, x := range c.quick {
		c.release(x)
	}
	c.quick = nil
	c.returnLease()
}
