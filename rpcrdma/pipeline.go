package rpcrdma

import (
	"cmp"
	"context"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// pipeline implements [oncrpc.Pipeline].
type pipeline struct {
	endpoint *endpoint
	waiter   *waiter
}

func (p *pipeline) Start(calls ...*oncrpc.Call) {
	e := p.endpoint
	e.mu.Lock()
	for _, call := range calls {
		e.submit(call, p.waiter)
	}
	e.advance()
	e.handOff()
	e.mu.Unlock()
}

func (p *pipeline) Wait(ctx context.Context, done []*oncrpc.Call) (n int, err error) {
	e, w := p.endpoint, p.waiter
	e.mu.Lock()
	if w.outstanding > 0 && len(done) > 0 {
		err = e.await(ctx, w)
	}
	n = min(len(done), w.ended.len())
	for i := range done[:n] {
		done[i] = w.ended.pop()
	}
	e.mu.Unlock()
	return n, err
}

func (p *pipeline) Cancel(cause error) {
	e, w := p.endpoint, p.waiter
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, r := range e.requestsOf(w) {
		e.cancel(r, cmp.Or(cause, context.Canceled))
	}
	e.advance()
	// await returns for any call that has ended, so those stand aside meanwhile.
	var ended fifo[*oncrpc.Call]
	for {
		for w.ended.len() > 0 {
			ended.push(w.ended.pop())
		}
		if w.outstanding == 0 {
			break
		}
		_ = e.await(context.Background(), w)
	}
	w.ended = ended
}

func (e *endpoint) requestsOf(w *waiter) (found []*request) {
	for position := e.queue.head; position < e.queue.tail; position++ {
		if r := *e.queue.at(position); r.waiter == w {
			found = append(found, r)
		}
	}
	for _, c := range e.conns {
		for _, r := range c.requests.all() {
			if r.waiter == w {
				found = append(found, r)
			}
		}
	}
	return found
}
