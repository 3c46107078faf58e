package rpcrdma

import "time"

// cancel ends a call early. If the peer can reach the caller's own memory, the
// call ends only when reviewCancellations or the reply has closed that memory.
func (e *endpoint) cancel(r *request, cause error) {
	e.note(CallCancelled, r.xid, 0, 0, cause)
	c := r.conn
	switch {
	case c == nil:
		if e.current != nil && e.queue.first() == r {
			e.current.leaveBudgetLine()
		}
		withdraw(&e.queue, r)
		e.refuse(r, cause)
	case r.chunked && r.chunks.lent:
		r.cancelled = cause
		c.live--
		c.cancelling++
	default:
		c.live--
		c.abandon(r, cause)
	}
	// The endpoint no longer advances a retired connection.
	if c != nil && c.retired && c.err == nil {
		c.cq.Wake()
	}
}

// abandon hands the call back, and leaves the request to wait for its reply.
func (c *conn) abandon(r *request, cause error) {
	r.call.SetError(c.callError(r, cause))
	c.deliver(r)
}

// clogged tells whether a client's calls wait for nothing but abandoned ones.
func (c *conn) clogged() bool {
	return c.live == 0 && c.sent > 0 && c.queue.len() > 0 && c.server == nil
}

// reviewCancellations decides when cancelled calls cost the connection. The peer
// cannot be told to leave a key alone, and using a dead one breaks the
// connection, so the calls beside a cancelled one get time to finish first.
func (c *conn) reviewCancellations() {
	switch {
	case c.err != nil:
	case c.live == 0 && (c.cancelling > 0 || c.retired):
		c.fail(errRevoking)
	case c.cancelling == 0 && !c.clogged():
		c.stopGrace()
	case c.graceTimer == nil:
		var timer *time.Timer
		timer = time.AfterFunc(c.cancelGrace, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			if c.graceTimer == timer && c.err == nil {
				c.graceTimer = nil
				c.endGrace()
			}
		})
		c.graceTimer = timer
	}
}

func (c *conn) stopGrace() {
	if c.graceTimer != nil {
		c.graceTimer.Stop()
		c.graceTimer = nil
	}
}

// endGrace takes the buffers back by force. The calls that are left keep the
// connection for as long as it lasts, and new ones get another.
func (c *conn) endGrace() {
	if c.cancelling == 0 {
		if c.clogged() {
			c.fail(errClogged)
		}
		return
	}
	c.retired = true
	c.stepDown()
	c.alertKeeper()
	for _, r := range c.requests.all() {
		if r.cancelled == nil {
			continue
		}
		if err := c.destroyKeys(r); err != nil {
			c.fail(err)
			return
		}
		if r.answered {
			c.finish(r)
			continue
		}
		cause := r.cancelled
		r.cancelled = nil
		c.cancelling--
		c.abandon(r, cause)
	}
	c.advance()
}
