package responder

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/reduce"
)

// state is where a call from the peer is. [Exchange.enter] makes every transition.
//
//	free ─▶ admitting ─▶ pulling ─▶ starting ─▶ running ─▶ replying ─▶ sending ─▶ free
//	                                               └─▶ orphaned ─▶ free
//
// A call skips the states that it has no use for. A refusal or a cancellation leads from
// any state before running to replying, and the end of the connection from any to free.
// A call that was to run behind a handler that blocks goes back from running to starting.
type state uint8

const (
	free      state = iota
	admitting       // waits for memory
	pulling         // its arguments are being fetched
	starting        // waits for a handler
	running         // belongs to its handler
	orphaned        // so it does, and it has been answered as cancelled
	replying        // waits for room in the send queue
	sending         // the device still reads its results
	states
)

var transitions = [states]uint8{
	free:      1<<admitting | 1<<starting | 1<<running | 1<<replying,
	admitting: 1<<pulling | 1<<starting | 1<<running | 1<<replying | 1<<free,
	pulling:   1<<starting | 1<<running | 1<<replying | 1<<free,
	starting:  1<<running | 1<<replying | 1<<free,
	running:   1<<starting | 1<<orphaned | 1<<replying | 1<<free,
	orphaned:  1 << free,
	replying:  1<<sending | 1<<free,
	sending:   1 << free,
}

// uncountedBuffer is what a handler gets for free, so that small calls never wait for
// memory. The limit on handlers and the credits bound their sum.
const uncountedBuffer = 4 << 10

// Exchange is one call from the peer, and its reply. While it is running or orphaned,
// its handler owns all but the first group of fields.
type Exchange struct {
	responder *Responder
	state     state
	cancelled bool
	inSlot    bool // message lies there
	index     int  // in the responder's list
	xid       uint32
	// key is what the reply invalidates, if it is not zero.
	key     uint32
	slot    *link.Slot
	score   *score
	handler quota.Charge
	// ctx serves call after call, until one is cancelled.
	ctx    context.Context
	cancel context.CancelCauseFunc
	run    func() // kept, since a go statement with arguments allocates

	header  wire.Header // the call's, which then becomes the reply's
	message []byte      // the call's inline part, and later all of it
	inline  []byte      // room for a copy of that
	size    int         // of the whole call
	// refusal makes the answer an RDMA_ERROR.
	refusal error

	request oncrpc.Request
	reply   oncrpc.Reply
	// head is all of the reply that precedes its encoder's bytes, or nil for no reply.
	head, headBuffer []byte
	planned          bool
	reduction        reduce.Reduction

	memory  quota.Charge
	asked   int      // of Reply.Buffer
	buffers [][]byte // from the arena
	moves   []move
	moved   int // moves[:moved] are in the send queue
	placed  int // bytes of results that go into chunks
}

func (x *Exchange) enter(next state) {
	if transitions[x.state]&(1<<next) == 0 {
		panic(badTransition{x.state, next})
	}
	x.state = next
}

// badTransition is a panic's value. Unlike a message, it lets enter be inlined.
type badTransition struct{ from, to state }

func (b badTransition) Error() string {
	return fmt.Sprintf("rpcrdma: a received call cannot go from state %d to %d", b.from, b.to)
}

// buffer serves Reply.Buffer. It waits for room, also if the connection has ended: all
// of its handlers would otherwise allocate at once.
func (x *Exchange) buffer(n int) []byte {
	x.asked += n
	if x.asked > uncountedBuffer {
		x.responder.config.Memory.Wait(&x.memory, int64(n))
	}
	return x.allocate(n)
}

func (x *Exchange) allocate(n int) []byte {
	buffer := x.responder.config.Arena.Alloc(n)
	x.buffers = append(x.buffers, buffer)
	return buffer
}

// Raw answers whole messages, in place of a handler. It runs as a handler does, and ends
// with SetHead, Refuse or neither, which sends no reply.
type Raw func(ctx context.Context, x *Exchange)

// Message returns the call as it would come over TCP, and Request its parsed form.
func (x *Exchange) Message() []byte          { return x.message }
func (x *Exchange) Request() *oncrpc.Request { return &x.request }

// Reply returns the encoder for the end of the reply, and its bulk items.
func (x *Exchange) Reply() *oncrpc.Reply { return &x.reply }

// SetHead gives the start of the reply, which must last as long as the exchange.
func (x *Exchange) SetHead(head []byte) { x.head = head }

// SetHeadFromReply starts the reply with the RPC header for the outcome of [oncrpc.Serve].
func (x *Exchange) SetHeadFromReply() {
	x.headBuffer = x.reply.AppendHeader(x.headBuffer[:0], x.xid)
	x.head = x.headBuffer
}

// Refuse answers with ERR_CHUNK.
func (x *Exchange) Refuse(cause error) { x.refusal = cause }

// Room bounds the reply by what the peer has offered for it. Nothing larger could be sent.
func (x *Exchange) Room() int64 {
	room := x.header.Reply.Size() + int64(x.responder.link.SendLimit())
	for _, chunk := range x.header.Writes {
		room += chunk.Size()
	}
	return min(room, int64(x.responder.config.MaxMessage))
}

// Alloc returns memory that lasts as long as the exchange. It counts against the
// server's limit, and never waits.
func (x *Exchange) Alloc(n int) []byte {
	if n > uncountedBuffer {
		x.responder.config.Memory.Force(&x.memory, int64(n))
	}
	return x.allocate(n)
}

// maxReplyKept is the largest encoder that a spare exchange holds on to.
const maxReplyKept = 64 << 10

// clear drops all that the call has held.
func (x *Exchange) clear() {
	x.reply.Finish()
	if len(x.buffers) > 0 || x.header.HasChunks() || len(x.reply.Items()) > 0 {
		config := &x.responder.config
		for _, buffer := range x.buffers {
			_ = config.Arena.Free(buffer) // the arena's own buffer, freed once
		}
		config.Memory.Release(&x.memory)
		for i := range x.moves {
			x.moves[i].local = nil
		}
		clear(x.buffers)
		x.buffers, x.moves, x.moved, x.placed, x.asked, x.message = x.buffers[:0], x.moves[:0], 0, 0, 0, nil
		x.header.ClearChunks()
		// These lead into the buffers.
		x.request.Credential.Body, x.request.Verifier.Body, x.head = nil, nil, nil
		x.request.Args.Reset(nil)
		x.reply.Reset()
	}
	if cap(x.reply.Bytes()) > maxReplyKept {
		x.reply.Encoder = oncrpc.Encoder{}
	}
}
