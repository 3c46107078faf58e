package rpcrdma

import (
	"time"

	"github.com/verbena-rdma/verbena/uverbs"
)

// probeInterval is how long a side that waits may go without sending.
const probeInterval = 5 * time.Second

// prober finds a peer that has gone without a word, as in a power cut. A device
// notices that only when it sends, so a call that the peer's device has already
// acknowledged would wait for ever. The peer's device answers a probe by itself,
// however slow or busy its program is.
type prober struct {
	probeTimer *time.Timer
	addedSeen  uint32 // at the last tick
}

func (c *conn) startProbing() {
	c.probeTimer = time.AfterFunc(probeInterval, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.err != nil {
			return
		}
		quiet := c.send.added == c.addedSeen && c.send.done(c.send.signaled)
		if quiet && (c.sent > 0 || c.active > 0) && c.canAdd() {
			c.postEmptyWrite()
		}
		c.addedSeen = c.send.added
		c.probeTimer.Reset(probeInterval)
	})
}

// postEmptyWrite posts a request that needs no key and no receive, and completes
// once the peer has all that came before it.
func (c *conn) postEmptyWrite() {
	request := c.send.addMemory(uverbs.OpWrite, uverbs.SGE{}, true)
	request.RKey, request.RemoteAddr = 0, 0
	c.post()
}
