package rpcrdma

import (
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// guard ends a server's connection: when the peer stalls or idles, and gently
// at Shutdown.
type guard struct {
	patrol *time.Timer
	// What the last patrol saw.
	callsSeen   uint64
	retiredSeen uint32
	wasSending  bool
	quietSince  time.Duration

	draining bool // Shutdown has begun
	closing  bool // its calls are done, and new ones are ignored
}

func (c *conn) startPatrol() {
	config := &c.server.config
	period := min(config.StallTimeout, config.IdleTimeout)
	c.quietSince = time.Since(epoch)
	c.patrol = time.AfterFunc(period, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.inspect(config); c.err == nil {
			c.patrol.Reset(period)
		}
	})
}

func (c *conn) inspect(config *ServerConfig) {
	now, calls := time.Since(epoch), c.counts[CallReceived]
	if calls != c.callsSeen || c.active > 0 || c.live > 0 {
		c.callsSeen, c.quietSince = calls, now
	}
	// A peer that asks for endless RNR retries and posts no receive would
	// otherwise hold its replies' memory for ever.
	sending := !c.send.done(c.send.signaled)
	switch quiet := now - c.quietSince; {
	case sending && c.wasSending && c.send.retired == c.retiredSeen, calls == 0 && quiet >= config.StallTimeout:
		c.fail(errStalled)
	case quiet >= config.IdleTimeout:
		c.fail(errIdle)
	}
	c.wasSending, c.retiredSeen = sending, c.send.retired
}

// beginDrain lowers the grant to one, so that a busy client soon has no call here.
func (c *conn) beginDrain() {
	if c.err == nil {
		c.draining, c.grant = true, 1
		c.cq.Wake()
	}
}

// continueDrain ends the connection once its last reply has reached the peer.
func (c *conn) continueDrain() {
	switch {
	case c.active > 0:
	case !c.closing:
		if c.canAdd() {
			c.closing = true
			c.postEmptyWrite()
		}
	case c.send.done(c.send.signaled):
		c.fail(oncrpc.ErrServerClosed)
	}
}
