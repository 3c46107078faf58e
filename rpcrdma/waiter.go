package rpcrdma

import (
	"context"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/uverbs"
)

// waiter is where calls end: that of one blocking call, or of a pipeline.
type waiter struct {
	ended       fifo[*oncrpc.Call]
	outstanding int

	signal    chan struct{}
	following bool       // asleep on signal
	successor bool       // woken to take over the polling
	pollingOn *uverbs.CQ // inside its Wait
}

func newWaiter() *waiter { return &waiter{signal: make(chan struct{}, 1)} }

// await waits until one of w's calls has ended, or ctx has. The first goroutine
// to wait polls for all, so a lone caller hands nothing off; the others sleep.
func (e *endpoint) await(ctx context.Context, w *waiter) (err error) {
	e.visits++
	for w.ended.len() == 0 && err == nil {
		if c := e.current; c != nil && !c.polled {
			err = c.lead(ctx, w)
		} else {
			err = e.follow(ctx, w)
		}
	}
	e.handOff()
	if w.ended.len() > 0 {
		return nil
	}
	return err
}

func (c *conn) lead(ctx context.Context, w *waiter) error {
	c.polled, w.pollingOn = true, c.cq
	n, err := c.wait(ctx)
	w.pollingOn = nil
	// Wait does not look at ctx while other calls keep it supplied.
	if err = c.handle(ctx, n, err); err == nil && w.ended.len() == 0 {
		err = ctx.Err()
	}
	c.pump()
	if c.polled = false; c.current != c {
		c.alertKeeper()
		c.advance()
	}
	return err
}

func (e *endpoint) follow(ctx context.Context, w *waiter) (err error) {
	if c := e.current; c != nil && c.keeping {
		c.cq.Wake()
	}
	w.following = true
	e.followers.push(w)
	e.mu.Unlock()
	signaled := true
	if done := ctx.Done(); done == nil {
		<-w.signal
	} else {
		select {
		case <-w.signal:
		case <-done:
			signaled, err = false, ctx.Err()
		}
	}
	e.mu.Lock()
	if w.following {
		w.following = false
		withdraw(&e.followers, w)
	} else if !signaled {
		<-w.signal
	}
	if w.successor {
		w.successor, e.succession = false, false
	}
	return err
}

func (e *endpoint) wake(w *waiter) {
	w.following = false
	withdraw(&e.followers, w)
	w.signal <- struct{}{}
	e.readied = true
}

// handOff makes sure that somebody will poll, if there is anything to poll for.
func (e *endpoint) handOff() {
	c := e.current
	switch {
	case c == nil || c.polled || e.succession:
	case e.followers.len() > 0:
		w := e.followers.first()
		w.successor, e.succession = true, true
		e.wake(w)
	case !c.keeperAlert && c.needsPolling():
		c.alertKeeper()
	}
}
