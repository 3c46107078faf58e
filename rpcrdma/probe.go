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
	probing    bool   // the timer runs
	addedSeen  uint32 // at the last tick
}

func (c *conn) waitsForPeer() bool { return c.sent > 0 || c.active > 0 }

func (c *conn) startProbing() {
	c.probing, c.addedSeen = true, c.send.added
	c.probeTimer.Reset(probeInterval)
}

// probe is the timer's tick. It lets the timer rest once nothing waits, so that
// idle connections wake nobody.
func (c *conn) probe() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.probing = c.err == nil && c.waitsForPeer(); !c.probing {
		return
	}
	if c.send.added == c.addedSeen && c.send.done(c.send.signaled) && c.canAdd() {
		c.postEmptyWrite()
	}
	c.startProbing()
}

// postEmptyWrite posts a request that needs no key and no receive, and completes
// once the peer has all that came before it.
func (c *conn) postEmptyWrite() {
	request := c.send.addMemory(uverbs.OpWrite, uverbs.SGE{}, true)
	request.RKey, request.RemoteAddr = 0, 0
	c.post()
}
