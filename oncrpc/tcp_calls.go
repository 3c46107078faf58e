package oncrpc

import (
	"cmp"
	"container/list"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/transport/recordmark"
	"github.com/verbena-rdma/verbena/internal/transport/redial"
)

// sendBatch is how many bytes of calls one write gathers.
const sendBatch = 64 << 10

// tcpCalls holds the calls that one side of a TCP connection has made. On a
// client it outlives the connections. A call's buffers are touched only under
// mu, so ending a call never waits for the network.
type tcpCalls struct {
	limit  int
	queued signal // a call has joined the queue

	mu      sync.Mutex
	nextXID uint32
	byXID   map[uint32]*tcpCall
	queue   list.List // of the *tcpCall that wait to be sent
	heard   bool      // a reply has come on the present connection
	closed  error
}

type tcpCall struct {
	*Call
	xid     uint32
	owner   *tcpPipeline
	waiting *list.Element // in the queue; nil once sent on the present connection
	sent    bool          // on any connection
	losses  int           // of connections that it was sent on
}

// signal wakes one waiter, now or later.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

func newTCPCalls(limit int) *tcpCalls {
	return &tcpCalls{limit: limit, queued: newSignal(), nextXID: rand.Uint32(), byXID: map[uint32]*tcpCall{}}
}

// add queues a call. The caller holds mu.
func (t *tcpCalls) add(call *Call, owner *tcpPipeline) error {
	call.Resent = false
	if t.closed != nil {
		return t.closed
	}
	if err := call.Check(); err != nil {
		return err
	}
	if size := call.HeaderLen() + call.Args.Len(); size > t.limit {
		return fmt.Errorf("%w: the call has %d bytes, and MaxMessage is %d", ErrTooLarge, size, t.limit)
	}
	for t.nextXID++; t.byXID[t.nextXID] != nil; {
		t.nextXID++
	}
	c := &tcpCall{Call: call, xid: t.nextXID, owner: owner}
	c.waiting = t.queue.PushBack(c)
	t.byXID[c.xid], owner.running[c] = c, struct{}{}
	return nil
}

// end hands a call that has its outcome to its owner. The caller holds mu.
func (t *tcpCalls) end(c *tcpCall) {
	if c.waiting != nil {
		t.queue.Remove(c.waiting)
	}
	delete(t.byXID, c.xid)
	delete(c.owner.running, c)
	c.owner.ended = append(c.owner.ended, c.Call)
	c.owner.ready.raise()
}

// fail ends a call that has no reply. The caller holds mu.
func (t *tcpCalls) fail(c *tcpCall, cause error) {
	if c.sent {
		cause = fmt.Errorf("%w; %w", cause, ErrOutcomeUnknown)
	}
	c.SetError(cause)
	t.end(c)
}

// appendQueued appends the records of the next calls, which then count as sent.
func (t *tcpCalls) appendQueued(dst []byte) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.queue.Len() > 0 && len(dst) < sendBatch {
		c, _ := t.queue.Remove(t.queue.Front()).(*tcpCall)
		c.waiting, c.Resent, c.sent = nil, c.sent, true
		dst = recordmark.Append(dst, c.HeaderLen()+c.Args.Len())
		dst = c.Args.AppendTo(c.AppendHeader(dst, c.xid))
	}
	return dst
}

// answer ends the call that a reply belongs to, with err if the reply could not
// be read.
func (t *tcpCalls) answer(xid uint32, message []byte, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.byXID[xid]
	switch {
	case c == nil || c.waiting != nil:
		return
	case err != nil:
		t.fail(c, err)
	default:
		c.SetReply(message, nil)
		t.end(c)
	}
	t.heard = true
}

// connectionLost queues the calls that may be sent again, in their order, and
// fails the other calls that were sent. It tells whether any reply had come.
func (t *tcpCalls) connectionLost(cause error) (heard bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	heard, t.heard = t.heard, false
	newestFirst := func(a, b *tcpCall) int { return cmp.Compare(t.nextXID-a.xid, t.nextXID-b.xid) }
	for _, c := range slices.SortedFunc(maps.Values(t.byXID), newestFirst) {
		if c.waiting != nil {
			continue
		}
		c.losses++
		if redial.MayResend(c.Idempotent, c.losses) {
			c.waiting = t.queue.PushFront(c)
		} else {
			t.fail(c, cause)
		}
	}
	return heard
}

// failAll ends every call.
func (t *tcpCalls) failAll(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.byXID {
		t.fail(c, cause)
	}
}

// close ends every call, and every later one, with the first cause that it was given.
func (t *tcpCalls) close(cause error) {
	t.mu.Lock()
	t.closed = cmp.Or(t.closed, cause)
	t.mu.Unlock()
	t.failAll(cause)
}

func (t *tcpCalls) outstanding() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.byXID)
}

func (t *tcpCalls) pipeline() *tcpPipeline {
	return &tcpPipeline{calls: t, ready: newSignal(), running: map[*tcpCall]struct{}{}}
}

func (t *tcpCalls) call(ctx context.Context, call *Call) error {
	if ctx.Err() != nil {
		call.Resent = false
		call.SetError(redial.ContextError(ctx))
		return call.Err
	}
	p := t.pipeline()
	p.Start(call)
	if _, err := p.Wait(ctx, make([]*Call, 1)); err != nil {
		p.Cancel(redial.ContextError(ctx))
	}
	return call.Err
}
