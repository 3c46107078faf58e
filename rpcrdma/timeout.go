package rpcrdma

import (
	"time"

	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// peerTimeout ends a connection whose peer stalls or idles.
type peerTimeout struct {
	timer *time.Timer
	// What the last tick saw.
	calls      uint64
	retired    uint32
	sending    bool
	quietSince time.Time
}

func (t *peerTimeout) start(c *serverConn) {
	config := &c.server.config
	period := min(config.StallTimeout, config.IdleTimeout)
	t.quietSince = time.Now()
	t.timer = time.AfterFunc(period, func() {
		c.locked(func() {
			if c.state != ended {
				t.check(c, config)
				t.timer.Reset(period)
			}
		})
	})
}

func (t *peerTimeout) stop() { t.timer.Stop() }

func (t *peerTimeout) check(c *serverConn, config *ServerConfig) {
	calls := c.events.Counts().Events[trace.CallReceived]
	if calls != t.calls || c.answers.Active() > 0 || c.calls.Wanted() > 0 {
		t.calls, t.quietSince = calls, time.Now()
	}
	// A peer that asks for endless RNR retries and posts no receive would
	// otherwise hold its replies' memory for ever.
	sending := !c.link.Settled()
	stuck := sending && t.sending && c.link.Retired() == t.retired
	t.sending, t.retired = sending, c.link.Retired()
	switch quiet := time.Since(t.quietSince); {
	case stuck:
		c.link.Fail(errStalled)
	case calls == 0 && quiet >= config.StallTimeout:
		c.closeUnused(errStalled)
	case quiet >= config.IdleTimeout:
		c.closeUnused(errIdle)
	}
}

// closeUnused lets a Verbena client learn that a call which crosses the end never ran.
func (c *serverConn) closeUnused(cause error) {
	if c.control != nil && c.state == serving {
		c.closeGently(cause)
	} else {
		c.link.Fail(cause)
	}
}
