package rpcrdma

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// endpoint is the side that calls are made from: a client, which outlives its
// connections, or one connection of a server. One lock guards it and all of its
// connections. No goroutine holds that lock while it waits.
type endpoint struct {
	mu sync.Mutex
	recorder
	device string

	current *conn   // takes new calls; nil while there is none
	conns   []*conn // those not torn down yet
	closed  error
	// reconnect is called when calls wait and there is no connection.
	reconnect func()
	dialErr   error // of the last attempt, while there is no connection

	credits     int
	cancelGrace time.Duration
	scratch     *frwr.Arena // for long messages and copies of small buffers

	queue   fifo[*request] // not sent yet
	nextXID uint32

	followers fifo[*waiter]
	// succession says that a follower has been woken to take over the polling.
	succession bool
	readied    bool   // a goroutine was made ready since the last wait
	visits     uint64 // waits begun, to tell whether callers are about

	spareRequests spares[request]
	spareWaiters  spares[waiter]
}

func newEndpoint(credits int, cancelGrace time.Duration, trace func(Event)) *endpoint {
	// A server's cache of replies must not mistake a new process for an old one.
	return &endpoint{recorder: recorder{trace: trace}, credits: credits, cancelGrace: cancelGrace, nextXID: rand.Uint32()}
}

// RemoteAddr implements [oncrpc.Peer].
func (e *endpoint) RemoteAddr() netip.AddrPort {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.peer
}

// Call implements [oncrpc.Peer] and [oncrpc.Client].
func (e *endpoint) Call(ctx context.Context, call *oncrpc.Call) error {
	e.mu.Lock()
	w := e.spareWaiters.take()
	if w == nil {
		w = newWaiter()
	}
	r := e.submit(call, w)
	if ctx.Err() == nil {
		e.advance()
		_ = e.await(ctx, w)
	}
	if w.ended.len() == 0 {
		e.cancel(r, contextError(ctx))
		e.advance()
		_ = e.await(context.Background(), w)
	}
	w.ended.pop()
	e.spareWaiters.put(w)
	e.mu.Unlock()
	return call.Err
}

// submit queues a call, or ends it at once.
func (e *endpoint) submit(call *oncrpc.Call, w *waiter) *request {
	r := e.spareRequests.take()
	if r == nil {
		r = new(request)
	}
	r.call, r.waiter, r.xid, r.sends = call, w, e.newXID(), 0
	call.Resent = false
	w.outstanding++
	err := e.closed
	if err == nil {
		err = call.Check()
	}
	if err != nil {
		e.refuse(r, err)
	} else {
		e.queue.push(r)
	}
	return r
}

func (e *endpoint) newXID() uint32 {
	e.nextXID++
	return e.nextXID
}

// advance sends what is queued, as far as that is possible now.
func (e *endpoint) advance() {
	if e.current != nil {
		e.current.pump()
	}
	if e.current == nil && e.queue.len() > 0 && e.reconnect != nil {
		e.reconnect()
	}
}

// refuse ends a request that no connection holds.
func (e *endpoint) refuse(r *request, cause error) {
	r.call.SetError(e.callError(r, cause))
	e.deliver(r)
	e.spareRequests.put(r)
}

func (e *endpoint) refuseQueue(cause error) {
	for e.queue.len() > 0 {
		e.refuse(e.queue.pop(), cause)
	}
}

// shut ends the endpoint for good.
func (e *endpoint) shut(cause error) {
	if e.closed == nil {
		e.closed = cause
	}
	e.refuseQueue(e.closed)
	for _, c := range e.conns {
		c.fail(cause)
	}
}

// deliver hands a call back. From here on it is the caller's.
func (e *endpoint) deliver(r *request) {
	e.note(CallEnded, r.xid, 0, 0, r.call.Err)
	w := r.waiter
	w.ended.push(r.call)
	w.outstanding--
	r.call, r.waiter = nil, nil
	if w.following {
		e.wake(w)
	} else if w.pollingOn != nil {
		w.pollingOn.Wake()
	}
}
