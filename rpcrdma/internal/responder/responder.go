// Package responder is the half of a connection that answers calls: their admission,
// the fetching of their arguments, the dispatch of their handlers, and their replies.
package responder

import (
	"context"
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/lifetime"
	"github.com/verbena-rdma/verbena/internal/transport/polling"
	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/queue"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
	"github.com/verbena-rdma/verbena/uverbs"
)

var (
	ErrNoRPC           = errors.New("the transport header is followed by no RPC message with its XID")
	errChunkedCallback = errors.New("a call from the server has chunks")
)

// Config is what a responder works with.
type Config struct {
	Lock   *sync.Mutex
	Link   *link.Link
	Events *trace.Recorder
	Role   *polling.Role
	// Raw, if it is set, takes the place of Handler.
	Handler oncrpc.Handler
	Raw     Raw
	Peer    oncrpc.Peer
	// Life is that of the server or client.
	Life context.Context
	// Handlers counts those that have a goroutine of their own.
	Handlers *quota.Account
	// Grant is the credits at the start, for which the link has claimed receives.
	Grant, MaxGrant int
	MaxMessage      int
	// Replied is called when a handler's own goroutine has queued its reply.
	Replied func()

	// The rest is for a server. A client's handlers take only inline calls, and never run
	// on a goroutine that polls.
	Arena  *frwr.Arena
	Holder *frwr.Holder
	// Memory counts arguments and buffers, and Receives the memory behind large grants.
	Memory, Receives *quota.Account
	// MaxUnsent is how many bytes of results may wait before further calls with chunks do.
	MaxUnsent           int64
	CanRead, Invalidate bool
	// NewPoller starts a polling goroutine in place of one that a handler blocks.
	NewPoller func()
}

// Responder holds the calls that one connection has received.
type Responder struct {
	config     Config
	link       *link.Link
	events     *trace.Recorder
	grant      grant
	admission  admission
	mover      mover
	dispatcher dispatcher

	exchanges []*Exchange // all, in use or spare
	spare     queue.Spares[Exchange]
	// Those in each of these states, except that pulling has only those with reads to add.
	pulling, starting, replying queue.FIFO[*Exchange]

	accepted uint32
}

func New(config Config) *Responder {
	r := &Responder{
		config: config, link: config.Link, events: config.Events,
		grant:     grant{link: config.Link, account: config.Receives, first: config.Grant, credits: config.Grant, most: config.MaxGrant},
		admission: admission{memory: config.Memory, events: config.Events, maxUnsent: config.MaxUnsent},
		mover:     mover{link: config.Link, holder: config.Holder, arena: config.Arena},
	}
	r.dispatcher.init(r, config.Lock, config.NewPoller)
	return r
}

// Active counts the exchanges from their call until their handler has returned and the
// last request of their reply has completed.
func (r *Responder) Active() int { return len(r.exchanges) - len(r.spare) }

// Accepted counts the calls that it has taken. It wraps round.
func (r *Responder) Accepted() uint32 { return r.accepted }

// Accept takes a call, whose header it empties, or a message that deserves RDMA_ERROR.
func (r *Responder) Accept(s *link.Slot, h *wire.Header, payload []byte, refusal error) {
	x := r.take(h.XID)
	x.slot, x.inSlot, x.message, x.refusal = s, true, payload, refusal
	r.accepted++
	r.events.Note(trace.CallReceived, h.XID, 0, len(payload), nil)
	r.grant.follow(h.Credits)
	if refusal == nil && h.Type == wire.Message && !h.HasChunks() {
		r.start(x)
		return
	}
	x.header.Take(h)
	switch {
	case refusal != nil:
	case r.config.Arena == nil:
		x.refusal = errChunkedCallback
	default:
		x.refusal = r.checkChunks(x)
	}
	switch {
	case x.refusal != nil:
		r.queueReply(x)
	case r.admission.exempts(x):
		r.start(x)
	default:
		r.admission.add(x)
	}
}

func (r *Responder) take(xid uint32) *Exchange {
	x := r.spare.Take()
	if x == nil {
		x = r.newExchange()
	}
	x.xid, x.key, x.planned, x.header.XID, x.header.Type = xid, 0, false, xid, wire.Message
	return x
}

func (r *Responder) newExchange() *Exchange {
	x := &Exchange{responder: r, index: len(r.exchanges)}
	x.ctx, x.cancel = context.WithCancelCause(r.link.Context())
	x.ctx = lifetime.With(x.ctx, r.config.Life)
	x.run, x.request.Peer = func() { r.dispatcher.runAside(x) }, r.config.Peer
	if r.config.Arena != nil {
		x.reply.Allocate = x.buffer
	}
	r.exchanges = append(r.exchanges, x)
	return x
}

// Pump moves every exchange on as far as there is room.
func (r *Responder) Pump() {
	// Replies go first, since they free what the others wait for.
	for r.replying.Len() > 0 && r.sendReply(r.replying.First()) {
		r.replying.Drop()
	}
	for r.starting.Len() > 0 && r.startAside(r.starting.First()) {
		r.starting.Drop()
	}
	for r.admission.pending() {
		x := r.admission.next()
		if x == nil {
			break
		}
		r.admitted(x)
	}
	for r.pulling.Len() > 0 && r.pull(r.pulling.First()) {
		r.pulling.Drop()
	}
}

// admitted sends a call on its way, once it has its memory.
func (r *Responder) admitted(x *Exchange) {
	h := &x.header
	if len(h.Reads) == 0 {
		r.start(x)
		return
	}
	whole := x.allocate(x.size)
	_, _ = x.assemble(whole) // checkChunks has seen that this succeeds
	r.events.AddReceived(x.size - len(x.message))
	x.message, x.inSlot = whole, false
	x.enter(pulling)
	r.pulling.Push(x)
	if h.Type == wire.NoMessage {
		r.events.Note(trace.LongCall, x.xid, 0, x.size, nil)
	} else {
		r.events.Note(trace.ReadChunk, x.xid, 0, x.size, nil)
	}
}

// pull fetches an exchange's arguments, and tells whether all are on their way.
func (r *Responder) pull(x *Exchange) bool {
	switch {
	case len(x.moves) == 0:
		r.pulled(x)
	case r.mover.addMoves(x, uverbs.OpRead):
		r.mover.endsArguments(x)
	default:
		return false
	}
	return true
}

func (r *Responder) pulled(x *Exchange) {
	r.admission.pulled(x)
	x.moves, x.moved = x.moves[:0], 0
	xid, direction := oncrpc.Peek(x.message)
	switch {
	case x.cancelled:
		r.answerUnrun(x)
	case x.header.Type == wire.NoMessage && (xid != x.xid || direction != oncrpc.CallMessage):
		x.refusal = ErrNoRPC
		r.queueReply(x)
	default:
		r.start(x)
	}
}

// Sent follows the completion of requests in the send queue.
func (r *Responder) Sent() {
	for r.mover.oldestDone() {
		switch x := r.mover.complete(); {
		case x == nil:
		case x.state == sending:
			r.release(x)
		default:
			r.pulled(x)
		}
	}
}

// start gets the handler run for a call that is whole.
func (r *Responder) start(x *Exchange) {
	x.request.Parse(x.message)
	if r.dispatcher.trusts(x) && !r.config.Handlers.Full() {
		x.enter(running)
		r.dispatcher.runInPlace(x)
	} else {
		r.startOrQueue(x)
	}
}

func (r *Responder) startOrQueue(x *Exchange) {
	x.enter(starting)
	if r.starting.Len() > 0 || !r.startAside(x) {
		r.starting.Push(x)
	}
}

// startAside gives a call a goroutine, if the limit on handlers allows. Its handler gets
// a copy of inline arguments, so that a cancellation can give their slot back at once.
func (r *Responder) startAside(x *Exchange) bool {
	if !r.config.Handlers.Try(&x.handler, 1) {
		return false
	}
	if x.inSlot {
		x.inline = append(x.inline[:0], x.message...)
		x.message, x.inSlot = x.inline, false
		x.request.Parse(x.message)
	}
	x.enter(running)
	r.config.Role.Readied()
	go x.run()
	return true
}

// serve runs the handler, with no lock.
func (r *Responder) serve(x *Exchange) {
	if r.config.Raw == nil {
		oncrpc.Serve(x.ctx, r.config.Handler, &x.request, &x.reply)
		return
	}
	x.head = nil
	r.config.Raw(x.ctx, x)
}

// handled takes an exchange back from its handler.
func (r *Responder) handled(x *Exchange) {
	r.config.Handlers.Release(&x.handler)
	if x.reply.Failed() {
		r.events.Note(trace.HandlerFailed, x.xid, 0, 0, nil)
	}
	if x.state == orphaned || r.link.Err() != nil {
		r.release(x)
		return
	}
	if !x.header.HasChunks() && r.sendPlainReply(x) {
		return
	}
	x.planReply()
	x.enter(replying)
	r.admission.replying(x)
	// At once if it can be, while the exchange is in the processor's cache.
	if r.replying.Len() > 0 || !r.sendReply(x) {
		r.replying.Push(x)
	}
}

// outlasted counts a handler that keeps the goroutine on which it ran in place.
func (r *Responder) outlasted(x *Exchange) { r.config.Handlers.Force(&x.handler, 1) }

func (r *Responder) replied() { r.config.Replied() }

func (r *Responder) queueReply(x *Exchange) {
	x.enter(replying)
	r.admission.replying(x)
	r.replying.Push(x)
}

// release ends an exchange that neither a handler nor the device uses.
func (r *Responder) release(x *Exchange) {
	if x.state >= replying {
		r.admission.replied(x)
	}
	if x.state == orphaned && x.slot != nil {
		r.grant.freeSlot()
	}
	if x.slot != nil && r.link.Err() == nil {
		r.link.Repost(x.slot)
	}
	x.slot = nil
	x.enter(free)
	x.clear()
	if !x.cancelled {
		r.spare.Put(x)
		return
	}
	last := len(r.exchanges) - 1
	moved := r.exchanges[last]
	r.exchanges[x.index], moved.index = moved, x.index
	r.exchanges[last] = nil
	r.exchanges = r.exchanges[:last]
}

// HasQuick tells whether handlers wait for RunQuick.
func (r *Responder) HasQuick() bool { return r.dispatcher.hasQuick() }

// RunQuick runs the handlers that need no goroutine, with the lock released. It reports
// false, and leaves it released, if another goroutine has taken over the polling.
func (r *Responder) RunQuick() bool { return r.dispatcher.runQuick() }

// End drops what cannot be answered, once the link is closed. An exchange with a
// running handler ends when that returns.
func (r *Responder) End() {
	for r.mover.busy() {
		if x := r.mover.drop(); x != nil {
			r.release(x)
		}
	}
	for _, waiting := range []*queue.FIFO[*Exchange]{&r.pulling, &r.starting, &r.replying} {
		for waiting.Len() > 0 {
			r.release(waiting.Pop())
		}
	}
	r.dispatcher.end(r.release)
	r.admission.end(r.release)
	r.config.Handlers.Leave()
	r.grant.end()
}
