package rpcrdma

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// firstCredits is what a connection begins with room for. It grows with its
	// use, so that many quiet connections pin little.
	firstCredits = 8
	// spareSlots take a message that no credit covers, such as one that is dropped.
	spareSlots = 1
	// maxSends ends a call that breaks every connection that it is sent on.
	maxSends = 16
)

// requester is the half of a connection that makes calls.
type requester struct {
	requests requestTable
	window   int    // calls that may be in flight
	asked    uint32 // credits that calls ask for
	sent     int    // calls in flight, each holding a credit
	live     int    // requests that a caller still wants answered
	heard    bool   // a reply has come
	stalled  bool

	inBudgetLine bool
	budgetReady  atomic.Bool

	cancelling int // requests that wait to get their buffers back
	graceTimer *time.Timer
	// retired says that a key which the peer still holds was destroyed, so the
	// connection only serves the calls that it has.
	retired bool

	keeper
	outgoing wire.Header
	exposing []frwr.Buffer
	exposed  []*frwr.Region
}

func (c *conn) initRequester() {
	c.requests.buckets = make([]*request, 2<<bits.Len(uint(c.credits-1)))
	// Until the first reply there is one credit (RFC 8166, section 3.3.3).
	c.window, c.asked = 1, uint32(min(firstCredits, c.credits))
}

// issueCalls sends queued calls in order while there is room.
func (c *conn) issueCalls() {
	if demand := c.sent + c.queue.len(); demand > int(c.asked) {
		c.asked = uint32(min(1<<bits.Len(uint(demand-1)), c.credits))
	}
	for c.queue.len() > 0 && c.cancelling == 0 && c.hasCredit() {
		// The budget says only once that it is ready, so that is asked last.
		space := c.messageSpace()
		if space == nil || c.inBudgetLine && !c.budgetReady.Swap(false) {
			return
		}
		r := c.queue.first()
		// XIDs come round within an hour at full speed, and a call may take longer.
		for c.requests.find(r.xid) != nil && r.sends == 0 {
			r.xid = c.newXID()
		}
		message, err := c.marshal(r, space)
		if err != nil && errors.Is(err, frwr.ErrBudgetFull) {
			c.inBudgetLine = true
			c.note(MemoryStall, r.xid, 0, 0, nil)
			return
		}
		// What was set aside must go back, also if this call had no use for it.
		c.leaveBudgetLine()
		if err != nil && errors.Is(err, uverbs.ErrDeviceRemoved) {
			c.fail(err) // the call is not at fault, and waits for the next connection
			return
		}
		if c.queue.pop(); err != nil {
			c.refuse(r, err)
			continue
		}
		c.send.addRing(uverbs.OpSend, message, false)
		c.requests.add(r)
		r.conn = c
		c.sent++
		c.live++
		if r.sends++; r.sends > 1 {
			r.call.Resent = true
			c.note(CallResent, r.xid, 0, 0, nil)
		}
		c.note(CallSent, r.xid, 0, len(message), nil)
	}
}

// hasCredit tells whether the peer has room for a call, and this side for its reply.
func (c *conn) hasCredit() bool {
	receives := len(c.recv.slots) - c.grant - spareSlots
	if c.sent < c.window && (c.sent < receives || c.addSlots(min(receives, c.credits-receives))) {
		c.stalled = c.stalled && c.queue.len() > 1
		return true
	}
	if !c.stalled {
		c.stalled = true
		c.note(CreditStall, 0, 0, c.window, nil)
	}
	return false
}

func (c *conn) leaveBudgetLine() {
	if c.inBudgetLine {
		c.inBudgetLine = false
		c.pool.Withdraw()
	}
}

func (c *conn) marshal(r *request, space []byte) ([]byte, error) {
	call := r.call
	if wire.MinLen+call.HeaderLen()+call.Args.Len() > c.sendLimit || !c.replyFitsInline(call) {
		return c.marshalChunks(r, space)
	}
	return call.Args.AppendTo(call.AppendHeader(wire.AppendPlain(space, r.xid, c.asked), r.xid)), nil
}

func (c *conn) replyFitsInline(call *oncrpc.Call) bool {
	size := wire.MinLen + call.MaxReplyLen()
	for _, buffer := range call.Buffers {
		size += padded(len(buffer))
	}
	return size <= c.recvLimit
}

func (c *conn) answerable(xid uint32) *request {
	if r := c.requests.find(xid); r != nil && !r.answered {
		return r
	}
	return nil
}

// answer takes the reply in c.header. ended is the key that it invalidated.
func (c *conn) answer(r *request, payload []byte, ended *frwr.Region) {
	h := &c.header
	c.sent--
	c.window, c.heard = int(min(max(h.Credits, 1), c.asked)), true
	r.answered = true
	var placed []int
	var err error
	switch {
	case h.Type == wire.Error && h.Code == wire.ErrVers:
		err = fmt.Errorf("%w, but %d to %d", ErrVersion, h.Low, h.High)
	case h.Type == wire.Error:
		err = ErrChunk
	case r.chunked:
		placed, err = r.chunks.checkReply(h)
	case h.HasChunks() || h.Type != wire.Message:
		err = violation("the reply has chunks, and the call offered none")
	}
	switch {
	case r.call == nil:
	case err != nil:
		r.call.SetError(c.callError(r, err))
	case h.Type == wire.Message:
		r.call.SetReply(payload, placed)
	}
	if r.chunked {
		c.revoke(r, ended)
	} else {
		c.finish(r)
	}
}

// forget takes a request off the connection. Its keys are dead.
func (c *conn) forget(r *request) {
	c.requests.remove(r)
	if r.cancelled != nil {
		c.cancelling--
	} else if r.call != nil {
		c.live--
	}
	if r.chunked {
		r.chunks.free(c.scratch)
	}
	r.conn, r.answered, r.cancelled, r.chunked = nil, false, nil, false
}

// finish ends an answered request whose keys are dead.
func (c *conn) finish(r *request) {
	if r.chunked && r.call != nil {
		if err := r.chunks.collect(r.call, r.xid); err != nil {
			r.call.SetError(c.callError(r, err))
		}
	}
	if c.forget(r); r.call != nil {
		c.deliver(r)
	}
	c.spareRequests.put(r)
}

// endRequests settles what was in flight, once the link is closed.
func (c *conn) endRequests() {
	c.stopGrace()
	for _, r := range slices.Backward(c.requests.all()) {
		if r.chunked {
			c.noteRevoked(r)
		}
		if r.answered || r.call == nil {
			c.finish(r)
			continue
		}
		cause := r.cancelled
		c.forget(r)
		switch {
		case cause != nil:
			c.refuse(r, cause)
		case r.call.Idempotent && c.closed == nil && r.sends < maxSends:
			c.queue.pushFirst(r)
		default:
			c.refuse(r, c.err)
		}
	}
	c.conns = slices.DeleteFunc(c.conns, func(other *conn) bool { return other == c })
}
