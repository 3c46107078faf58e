package requester

import (
	"errors"
	"time"
)

// With a peer that takes no Cancel, taking a buffer back can cost the connection. So a
// call that may not be resent never shares one with a call that lends its caller's
// buffers and can be cancelled. Beside the first kind, the second opens only copies.

// copyPeriod is how long calls are copied after lending has cost a connection. A long
// call could otherwise be sent again for ever.
const copyPeriod = time.Minute

var errLending = errors.New("this side ended the connection, since a cancellation on it could fail a call that cannot be resent")

// risk is a request's part in that.
type risk uint8

const (
	harmless risk = iota
	fragile       // may not be resent
	lending       // can be cancelled, and has its caller's buffers open
	risks
)

// copying is the time in which a client copies whatever else is in flight.
type copying struct {
	until time.Time
	// needed says that a fragile call has been sent since it began.
	needed bool
}

func (c *copying) begin() { c.until, c.needed = time.Now().Add(copyPeriod), false }

func (c *copying) active() bool {
	switch {
	case c.until.IsZero():
		return false
	case time.Now().Before(c.until):
	case c.needed:
		c.begin()
	default:
		c.until = time.Time{}
	}
	return !c.until.IsZero()
}

// admits tells whether a call may join those in flight, and otherwise retires the connection.
func (c *Requester) admits(r *request) bool {
	if r.call.Idempotent || c.risks[lending] == 0 {
		return true
	}
	c.queue.copying.begin()
	c.config.Retire(errLending)
	return false
}

func (c *Requester) copiesToCancel(r *request) bool {
	return (!r.call.Idempotent || c.risks[fragile] > 0 || c.config.AlwaysCopy || c.queue.copying.active()) && r.owner.canCancel()
}

// countRisk follows the sending of a call, and dropRisk its end or its caller's leaving.
func (c *Requester) countRisk(r *request) {
	switch {
	case !r.call.Idempotent:
		r.risk, c.queue.copying.needed = fragile, true
	case r.lends() && r.owner.canCancel():
		r.risk = lending
	default:
		return
	}
	c.risks[r.risk]++
}

func (c *Requester) dropRisk(r *request) {
	if r.risk != harmless {
		c.risks[r.risk]--
		r.risk = harmless
	}
}
