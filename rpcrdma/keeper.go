package rpcrdma

import (
	"context"
	"time"
)

// keeperPatience is how long callers may stay away before the keeper polls. It
// does not step in sooner, since the next caller would have to take over.
const keeperPatience = 10 * time.Millisecond

// keeper is the goroutine of a client's connection. It polls when no caller
// does, for callbacks and for calls that nobody waits for, and it tears down.
type keeper struct {
	alert       chan struct{}
	keeperAlert bool // it will look at the connection without being told
	keeping     bool // it has the role of polling
}

func (c *conn) alertKeeper() {
	c.keeperAlert = true
	select {
	case c.alert <- struct{}{}:
	default:
	}
}

func (c *conn) needsPolling() bool {
	return c.requests.count > 0 || c.queue.len() > 0 || c.handler != nil
}

// keep returns when the connection has ended and nobody polls it.
func (c *conn) keep() {
	patience := time.NewTimer(keeperPatience)
	defer patience.Stop()
	for c.err == nil {
		visits := c.visits
		switch c.keeperAlert = !c.polled && c.needsPolling(); {
		case c.retired && !c.polled:
			c.pollWhile(func() bool { return true })
		case !c.keeperAlert:
			c.pause(nil)
		default:
			patience.Reset(keeperPatience)
			if c.pause(patience.C) && !c.polled {
				c.pollWhile(func() bool { return c.visits == visits && c.followers.len() == 0 && c.needsPolling() })
			}
		}
	}
	for c.polled {
		c.mu.Unlock()
		<-c.alert
		c.mu.Lock()
	}
}

// pause sleeps until an alert, the end of the connection, or timeout, and tells
// whether it was the timeout.
func (c *conn) pause(timeout <-chan time.Time) (timedOut bool) {
	c.mu.Unlock()
	select {
	case <-c.alert:
	case <-c.ctx.Done():
	case <-timeout:
		timedOut = true
	}
	c.mu.Lock()
	if c.ctx.Err() != nil {
		c.fail(context.Cause(c.ctx))
	}
	return timedOut
}

func (c *conn) pollWhile(wanted func() bool) {
	c.polled, c.keeping = true, true
	for c.pump(); c.err == nil && wanted(); c.pump() {
		if c.poll(c.ctx) != nil {
			c.fail(context.Cause(c.ctx))
		}
	}
	c.polled, c.keeping = false, false
	c.handOff()
}
