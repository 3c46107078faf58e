// Package requester is the half of a connection that makes calls: their queue, their
// forms and keys, their credits, and their cancellation.
package requester

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/redial"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/control"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
	"github.com/verbena-rdma/verbena/uverbs"
)

var errReservedProgram = fmt.Errorf("%w: %#x is reserved for the transport", oncrpc.ErrProgramUnavailable, control.Program)

// The failures that rpcrdma exports.
var (
	ErrChunk    = errors.New("the peer answered ERR_CHUNK: raise the call's MaxResults or its buffers if the reply can be larger, or else the call is beyond the peer's limits")
	ErrVersion  = errors.New("the peer does not speak version 1 of RPC-over-RDMA")
	ErrProtocol = errors.New("the peer broke the rules of RPC-over-RDMA")
)

// Violation describes what a peer did wrong.
func Violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// Config is what a requester works with.
type Config struct {
	Lock  *sync.Mutex
	Link  *link.Link
	Queue *Queue
	// Control is nil unless the peer is Verbena.
	Control *control.Channel
	// Credits is the most calls in flight. Grant is what the peer has given at the
	// start, and Receives what the link has claimed for replies.
	Credits, Grant, Receives int

	// The rest is for a client. A server's calls are inline, and it cannot reconnect.
	Pool        *frwr.Pool
	Scratch     *frwr.Arena // for long messages, and copies of buffers
	BudgetReady *atomic.Bool
	CancelGrace time.Duration
	// AlwaysCopy says that no other connection can follow this one.
	AlwaysCopy bool
	// MTU is that of the path.
	MTU int
	// Retire is called when the connection should finish its calls and take no more.
	Retire func(cause error)
	// Heard is called at the first reply.
	Heard func()
}

// Requester holds the calls that one connection has sent.
type Requester struct {
	config  Config
	link    *link.Link
	queue   *Queue
	events  *trace.Recorder
	pool    *frwr.Pool
	scratch *frwr.Arena
	// peerCancels says that the peer takes Cancel, so a key never costs the connection.
	peerCancels bool

	table    requestTable
	census   census
	risks    [risks]int32
	credits  credits
	ordinal  uint32 // of the next call
	replies  uint64
	stalled  bool // calls wait for credits, and that has been noted
	inBudget bool // the pool is in line for locked memory
	grace    grace

	outgoing wire.Header
	exposing []frwr.Buffer
	exposed  []*frwr.Region
}

func New(config Config) *Requester {
	c := &Requester{
		config: config, link: config.Link, queue: config.Queue, events: config.Queue.events,
		pool: config.Pool, scratch: config.Scratch, peerCancels: config.Control != nil,
		table:   requestTable{make([]*request, 2<<bits.Len(uint(config.Credits-1)))},
		credits: credits{link: config.Link, most: config.Credits, asked: min(FirstCredits, config.Credits), receives: config.Receives, firstReceives: config.Receives},
	}
	// Without a grant there is one credit until the first reply (RFC 8166, section 3.3.3).
	c.credits.granted(uint32(config.Grant))
	return c
}

// InFlight counts the calls that the peer owes an answer.
func (c *Requester) InFlight() int { return c.census.holdingCredits() }

// Wanted counts the calls whose callers wait.
func (c *Requester) Wanted() int { return c.census.live() + c.census.awaiting() }

// Idle tells whether it holds no request at all.
func (c *Requester) Idle() bool { return c.Wanted() == 0 && c.census[abandoned] == 0 }

func (c *Requester) enter(r *request, next state) { r.enter(next, &c.census, &c.census) }

// Issue sends queued calls in order while there is room.
func (c *Requester) Issue() {
	c.credits.want(c.census.holdingCredits() + c.queue.Len())
	for c.queue.Len() > 0 {
		if !c.credits.allow(c.census.holdingCredits()) && !c.findCredit() {
			return
		}
		r := c.queue.first()
		if !c.peerCancels && !c.admits(r) {
			return
		}
		// The budget's signal is consumed by reading it, so it is read only when the
		// call can go out at once.
		space := c.link.MessageSpace()
		if space == nil || c.inBudget && !c.config.BudgetReady.Swap(false) || !c.send(r, space) {
			return
		}
	}
	c.stalled = false
}

// send takes r out of the queue, and sends or refuses it, unless it must wait.
func (c *Requester) send(r *request, space []byte) bool {
	if c.table.find(r.xid) != nil {
		if r.copies > 0 {
			return false // it must keep its XID, which came from another connection
		}
		r.xid = c.UnusedXID()
	}
	call := r.call
	if call.Program == control.Program {
		return c.notSent(r, errReservedProgram)
	}
	var message []byte
	var err error
	size, replyInline := call.HeaderLen()+call.Args.Len(), c.replyFitsInline(call)
	if replyInline && wire.MinLen+size <= c.link.SendLimit() {
		message = call.Args.AppendTo(call.AppendHeader(wire.BeginPlain(space, r.xid, c.credits.asking()), r.xid))
	} else if message, err = c.marshalChunks(r, space, size, replyInline); err != nil {
		return c.notSent(r, err)
	}
	c.LeaveBudget() // what was set aside must go back, also if this call had no use for it
	c.queue.take()
	c.link.AddRing(uverbs.OpSend, message, false)
	c.table.add(r)
	r.enter(sent, &c.queue.census, &c.census)
	if r.resent {
		call.Resent = r.copies > 0
		c.events.Note(trace.CallResent, r.xid, 0, 0, nil)
	}
	if !c.peerCancels {
		c.countRisk(r)
	}
	r.on, r.ordinal, r.resent = c, c.ordinal, true
	r.copies++
	c.ordinal++
	c.events.AddSent(len(message))
	c.events.Note(trace.CallSent, r.xid, 0, len(message), nil)
	return true
}

// UnusedXID returns one that no call in flight has. XIDs come round within an hour at
// full speed, and a call may take longer.
func (c *Requester) UnusedXID() uint32 {
	for {
		if xid := c.queue.NewXID(); c.table.find(xid) == nil {
			return xid
		}
	}
}

func (c *Requester) notSent(r *request, err error) (refused bool) {
	if errors.Is(err, frwr.ErrBudgetFull) {
		c.inBudget = true
		c.events.Note(trace.MemoryStall, r.xid, 0, 0, nil)
		return false
	}
	c.LeaveBudget()
	if errors.Is(err, uverbs.ErrDeviceRemoved) {
		c.link.Fail(err) // the call is not at fault, and waits for the next connection
		return false
	}
	c.queue.take()
	c.queue.refuse(r, err)
	return true
}

// findCredit tries for one more, and otherwise notes the stall.
func (c *Requester) findCredit() bool {
	if c.census.holdingCredits() < c.credits.window && c.credits.addReceives() {
		return true
	}
	c.grow()
	if !c.stalled {
		c.stalled = true
		c.events.Note(trace.CreditStall, 0, 0, c.credits.window, nil)
	}
	return false
}

// LeaveBudget gives up the place in line for locked memory, as when the call that
// waited there has been cancelled.
func (c *Requester) LeaveBudget() {
	if c.inBudget {
		c.inBudget = false
		c.pool.Withdraw()
	}
}

// Answer takes a reply, unless no call in flight has its XID. ended is the key that the
// reply has invalidated, if any.
func (c *Requester) Answer(h *wire.Header, payload []byte, ended *frwr.Region) bool {
	r := c.table.find(h.XID)
	if r == nil || r.state != sent && r.state != cancelling && r.state != abandoned {
		return false
	}
	if ended != nil && ended.Tag != r {
		c.link.Fail(Violation("a reply with XID %#x invalidated key %#x of another call", h.XID, ended.Key()))
	}
	c.credits.granted(h.Credits)
	c.replies++
	if c.replies == 1 && c.config.Heard != nil {
		c.config.Heard()
	}
	if r.state == sent && !r.chunked && h.Type == wire.Message && !h.HasChunks() { // as most are
		r.call.SetReply(payload, nil)
		c.finish(r)
		return true
	}
	placed, err := c.check(r, h)
	switch {
	case r.call == nil:
	case err != nil:
		c.queue.setError(r, err)
	case h.Type == wire.Message:
		r.call.SetReply(payload, placed)
	}
	switch {
	case r.state == cancelling:
		c.takeCancelledAnswer(r)
	case r.chunked:
		c.enter(r, answered)
	default:
		c.finish(r)
		return true
	}
	c.events.AddReceived(r.chunks.received())
	if !c.queue.mtu.works && r.chunked {
		c.noteBulk(r.chunks)
	}
	c.revoke(r, ended)
	return true
}

// check returns how much the peer has placed in each of the call's buffers.
func (c *Requester) check(r *request, h *wire.Header) (placed []int, err error) {
	switch {
	case h.Type == wire.Error && h.Code == wire.ErrVers:
		return nil, fmt.Errorf("%w, but %d to %d", ErrVersion, h.Low, h.High)
	case h.Type == wire.Error:
		return nil, ErrChunk
	case r.chunked:
		return r.chunks.checkReply(h)
	case h.HasChunks() || h.Type != wire.Message:
		return nil, Violation("the reply has chunks, and the call offered none")
	}
	return nil, nil
}

// keysDead ends a request that the peer has done with, and can no longer reach.
func (c *Requester) keysDead(r *request) {
	if r.state == declined {
		c.forget(r)
		c.queue.putBack(r, &c.census)
		return
	}
	if r.chunked && r.call != nil && r.chunks.needsCollecting() {
		if err := r.chunks.collect(r.call, r.xid); err != nil {
			c.queue.setError(r, err)
		}
	}
	c.finish(r)
}

// finish frees a request whose keys are dead, and whose call has its outcome.
func (c *Requester) finish(r *request) {
	c.forget(r)
	if r.call != nil {
		c.queue.deliver(r)
	}
	c.queue.recycle(r, &c.census)
}

// forget takes a request off the connection.
func (c *Requester) forget(r *request) {
	c.table.remove(r)
	c.dropRisk(r)
	if r.chunked {
		r.chunks.free(c.scratch)
		r.chunked = false
	}
	r.on = nil
}

// GoingAway takes the server's word that it runs only the first accepted calls. The
// others are sent again, on another connection, once their keys are dead.
func (c *Requester) GoingAway(accepted uint32) {
	for _, r := range slices.Backward(c.table.all()) {
		if int32(r.ordinal-accepted) < 0 {
			break
		}
		switch r.state {
		case sent:
			r.copies--
			c.enter(r, declined)
		case cancelling:
			r.copies--
			c.queue.setError(r, r.chunks.cancelled)
			c.enter(r, reclaiming)
		case abandoned:
			c.enter(r, answered)
		default:
			continue
		}
		if r.chunked {
			c.revoke(r, nil)
		} else {
			c.keysDead(r)
		}
	}
}

// End settles what was in flight, once the link is closed and so every key is dead.
func (c *Requester) End() {
	c.grace.stop()
	ours, cause := c.grace.explain(c.link.Err())
	requests := c.table.all()
	if !ours && slices.ContainsFunc(requests, (*request).large) {
		cause = c.suspectMTU(cause)
	}
	for _, r := range slices.Backward(requests) {
		if r.chunked {
			c.noteRevoked(r)
		}
		switch r.state {
		case sent:
			c.lose(r, cause, ours)
		case cancelling:
			c.queue.setError(r, r.chunks.cancelled)
			c.finish(r)
		default:
			c.keysDead(r)
		}
	}
}

// lose ends a call whose connection was lost, or queues it again. A loss that this side
// caused does not count against it.
func (c *Requester) lose(r *request, cause error, ours bool) {
	if !ours {
		r.losses++
	}
	if redial.MayResend(r.call.Idempotent, int(r.losses)) && c.queue.Closed() == nil {
		c.forget(r)
		c.queue.putBack(r, &c.census)
		return
	}
	c.queue.setError(r, cause)
	c.finish(r)
}
