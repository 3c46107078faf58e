package requester

import (
	"math/bits"

	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
)

// FirstCredits is what a connection begins with room for. It grows with its use, so
// that many quiet connections pin little.
const FirstCredits = 8

// credits is how many calls may be in flight: as many as the peer has granted, and as
// this side has receives for their replies.
type credits struct {
	link *link.Link
	most int

	asked, grant  int
	window        int // the smaller of those
	stalledAt     int // the window that Grow last asked to widen
	receives      int
	firstReceives int

	busy   bool // calls have wanted more than FirstCredits since shrink last looked
	frozen bool // replies that are under way may still carry a grant that is gone
}

func (c *credits) asking() uint32 { return uint32(c.asked) }

// want raises what the calls ask for.
func (c *credits) want(calls int) {
	if calls > FirstCredits {
		c.busy = true
		if calls > c.asked && !c.frozen {
			c.asked = min(1<<bits.Len(uint(calls-1)), c.most)
			c.window = min(c.grant, c.asked)
		}
	}
}

func (c *credits) granted(n uint32) {
	c.grant = int(min(max(n, 1), uint32(c.most)))
	c.window = min(c.grant, c.asked)
}

// grow asks a Verbena server for a larger grant, once for each window. Only replies
// carry one otherwise, and slow calls that fill the window would block all others.
func (c *Requester) grow() {
	if k := &c.credits; c.peerCancels && k.window < k.asked && k.window != k.stalledAt {
		k.stalledAt = k.window
		c.config.Control.Grow(k.asking())
	}
}

// Granted takes the answer to Grow.
func (c *Requester) Granted(n uint32) { c.credits.granted(n) }

// allow tells whether one more call may join those in flight.
func (c *credits) allow(inFlight int) bool { return inFlight < min(c.window, c.receives) }

func (c *credits) addReceives() bool {
	more := min(c.receives, c.most-c.receives)
	if !c.link.Claim(more) {
		return false
	}
	c.receives += more
	return true
}

// Grown tells whether the connection has asked for more than its first credits.
func (c *Requester) Grown() bool { return c.credits.asked > FirstCredits }

// Shrink goes back to the first credits, unless calls have wanted more since it was
// last called. They cannot grow again until Thaw.
func (c *Requester) Shrink() bool {
	k := &c.credits
	busy := k.busy || c.census.holdingCredits()+c.queue.Len() > FirstCredits
	k.busy = false
	if busy {
		return false
	}
	k.link.Unclaim(k.receives - k.firstReceives)
	k.asked = min(FirstCredits, k.most)
	k.window, k.stalledAt, k.receives, k.frozen = min(k.window, k.asked), 0, k.firstReceives, true
	return true
}

// Thaw follows the server's answer to the news of a Shrink.
func (c *Requester) Thaw() { c.credits.grant, c.credits.frozen = c.credits.window, false }
