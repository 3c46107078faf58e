package rpcrdma

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/internal/transport/polling"
	"github.com/verbena-rdma/verbena/internal/transport/redial"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/queue"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/requester"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// endpoint is the side that calls are made from: a client, which outlives its
// connections, or one connection of a server. One lock guards it and all of its
// connections. No goroutine holds that lock while it waits.
type endpoint struct {
	mu     sync.Mutex
	events trace.Recorder
	device string
	role   polling.Role
	queue  requester.Queue
	// advance sends what is queued, as far as that is possible now.
	advance func()
	// explainUnsent adds to an error why its call never left.
	explainUnsent func(cause error) error
	spareOwners   queue.Spares[requester.Owner]
}

func newEndpoint(hook func(Event), advance func(), explainUnsent func(error) error) *endpoint {
	e := &endpoint{events: newRecorder(hook), advance: advance, explainUnsent: explainUnsent}
	e.role = polling.NewRole(&e.mu)
	e.queue = requester.NewQueue(&e.events, &e.role, e.describe)
	return e
}

func (e *endpoint) describe(cause error, unsent bool) error {
	if unsent && e.explainUnsent != nil {
		cause = e.explainUnsent(cause)
	}
	return fmt.Errorf("rpcrdma: call to %s over %s: %w", e.events.Peer(), e.device, cause)
}

// RemoteAddr implements [oncrpc.Peer].
func (e *endpoint) RemoteAddr() netip.AddrPort {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.events.Peer()
}

// Call implements [oncrpc.Peer] and [oncrpc.Client].
func (e *endpoint) Call(ctx context.Context, call *oncrpc.Call) error {
	e.call(ctx, call, requester.Past{})
	return call.Err
}

// call ends a call, unless the result says that it was diverted.
func (e *endpoint) call(ctx context.Context, call *oncrpc.Call, past requester.Past) requester.Past {
	e.mu.Lock()
	owner := e.spareOwners.Take()
	if owner == nil {
		owner = new(requester.Owner)
	}
	owner.Bind(ctx)
	e.queue.Submit(call, owner)
	if past.Diverted {
		owner.Resume(call, past)
	}
	if ctx.Err() == nil {
		e.role.Batch(e.advance)
		_ = e.role.Await(ctx, owner.Waiter())
	}
	if owner.Ended() == 0 {
		e.cancel(owner, redial.ContextError(ctx))
	}
	owner.Next()
	owner.Waiter().Reset()
	past = owner.TakePast()
	owner.Bind(nil) //nolint:staticcheck // a spare owner keeps no context alive
	e.spareOwners.Put(owner)
	e.mu.Unlock()
	return past
}

// cancel returns once all of an owner's calls have ended.
func (e *endpoint) cancel(owner *requester.Owner, cause error) {
	e.queue.Cancel(owner, cause)
	e.advance()
	for owner.Outstanding() > 0 {
		owner.Waiter().Reset()
		_ = e.role.Await(context.Background(), owner.Waiter())
	}
	e.role.HandOff()
}

// pipeline implements [oncrpc.Pipeline].
type pipeline struct {
	endpoint *endpoint
	owner    requester.Owner
}

func (p *pipeline) Start(calls ...*oncrpc.Call) {
	e := p.endpoint
	e.mu.Lock()
	for _, call := range calls {
		e.queue.Submit(call, &p.owner)
	}
	e.advance()
	e.role.HandOff()
	e.mu.Unlock()
}

func (p *pipeline) Wait(ctx context.Context, done []*oncrpc.Call) (n int, err error) {
	e, owner := p.endpoint, &p.owner
	e.mu.Lock()
	if owner.Ended() == 0 {
		owner.Waiter().Reset()
	}
	if owner.Outstanding() > 0 && len(done) > 0 {
		err = e.role.Await(ctx, owner.Waiter())
	}
	n = min(len(done), owner.Ended())
	for i := range done[:n] {
		done[i] = owner.Next()
	}
	e.mu.Unlock()
	return n, err
}

func (p *pipeline) Cancel(cause error) {
	p.endpoint.mu.Lock()
	defer p.endpoint.mu.Unlock()
	p.endpoint.cancel(&p.owner, cmp.Or(cause, context.Canceled))
}
