package requester

import (
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/control"
)

// A cancelled call must not return while the peer can reach its caller's memory, and a
// peer that uses a dead key breaks the connection.
//
// A Verbena peer is told to stop, and answers the call. Any other peer cannot be told.
// Its answer gets CancelGrace; then the keys are destroyed and the connection retires.
// lending.go keeps that from failing other calls.

const (
	// The grace timer ticks this often in each CancelGrace.
	ticksPerGrace = 4
	// maxGraces ends the wait for a Verbena peer that answers other calls, and not this.
	maxGraces = 10
	// bytesPerGrace is what even a slow link moves in one.
	bytesPerGrace = 8 << 20
)

// Why this side ends a connection.
var (
	ErrRevoking  = errors.New("this side ended the connection to take back the buffers of a cancelled call")
	errAbandoned = errors.New("this side ended the connection, since unanswered cancelled calls held its credits or memory")
)

// grace times the cancelled calls of a connection.
type grace struct {
	timer   *time.Timer
	running bool
	tick    int
	// The ticks in a row with no reply, and with calls waiting behind abandoned ones.
	silent, blocked int
	repliesSeen     uint64

	destroyed bool // a key that the peer may still use is dead
}

func (g *grace) stop() {
	if g.timer != nil {
		g.timer.Stop()
	}
}

// explain tells whether this side caused a connection's end, and the true cause.
func (g *grace) explain(err error) (ours bool, cause error) {
	if g.destroyed && !errors.Is(err, ErrRevoking) {
		return true, fmt.Errorf("the server did not let go of a cancelled call's buffers within CancelGrace, and closing them can end the connection: %w", err)
	}
	return errors.Is(err, ErrRevoking), err
}

func (c *Requester) cancel(r *request, cause error) {
	if r.state == sent && c.peerCancels {
		c.config.Control.Cancel(r.xid)
	}
	switch {
	case r.state == sent && !r.lends():
		c.abandon(r, cause)
	case r.state == sent:
		r.chunks.cancelled, r.chunks.cancelTick = cause, c.grace.tick
		c.enter(r, cancelling)
	case r.state == declined:
		c.queue.setError(r, cause)
		fallthrough
	case r.state == answered:
		r.chunks.cancelled, r.chunks.cancelTick = cause, c.grace.tick
		c.enter(r, reclaiming)
	}
	// No caller pumps a connection that has retired.
	c.link.Wake()
}

// abandon hands the call back, and leaves the request to wait for its reply.
func (c *Requester) abandon(r *request, cause error) {
	c.queue.fail(r, cause)
	c.dropRisk(r)
	c.enter(r, abandoned)
}

// takeCancelledAnswer follows the reply to a cancelled call. A real one stands.
func (c *Requester) takeCancelledAnswer(r *request) {
	switch err := r.call.Err; {
	case err == error(control.CancelledUnrun) && c.peerCancels:
		r.copies--
		c.queue.setError(r, r.chunks.cancelled)
	case err == error(control.CancelledRunning) && c.peerCancels:
		c.queue.setError(r, r.chunks.cancelled)
	}
	c.enter(r, reclaiming)
}

// HasCancelled tells whether Review has anything to look at.
func (c *Requester) HasCancelled() bool { return c.census.awaiting() > 0 || c.census[abandoned] > 0 }

// Review follows each change on a client's connection that HasCancelled.
func (c *Requester) Review() {
	switch g := &c.grace; {
	case c.link.Err() != nil:
	case !c.peerCancels && c.census[cancelling] > 0 && c.census.live() == 0:
		c.link.Fail(ErrRevoking) // no other call is at stake
	case !g.running && (c.census.awaiting() > 0 || c.blockedByAbandoned()):
		if g.timer == nil {
			g.timer = queues.StoppedTimer(c.onTick)
		}
		g.running, g.silent, g.blocked, g.repliesSeen = true, 0, 0, c.replies
		g.timer.Reset(c.config.CancelGrace / ticksPerGrace)
	}
}

// blockedByAbandoned tells whether a new connection would serve the queue better.
func (c *Requester) blockedByAbandoned() bool {
	held := int(c.census[abandoned])
	return c.queue.Len() > 0 && held > 0 && (c.census.live() == 0 || 2*held >= c.credits.window)
}

func (c *Requester) onTick() {
	c.config.Lock.Lock()
	defer c.config.Lock.Unlock()
	if c.link.Err() != nil {
		return
	}
	g := &c.grace
	g.tick++
	g.silent++
	if c.peerCancels && c.replies != g.repliesSeen {
		g.silent, g.repliesSeen = 0, c.replies
	}
	g.blocked++
	if !c.blockedByAbandoned() {
		g.blocked = 0
	}
	switch {
	case c.reclaimOverdue():
		c.config.Retire(ErrRevoking)
	case min(g.blocked, g.silent) >= ticksPerGrace:
		c.config.Retire(errAbandoned)
	}
	g.running = c.link.Err() == nil && (c.census.awaiting() > 0 || g.blocked > 0 && g.blocked < ticksPerGrace*maxGraces)
	if g.running {
		g.timer.Reset(c.config.CancelGrace / ticksPerGrace)
	}
}

// allowedSilence is the ticks for which a peer may send no reply. The answer to a Cancel
// comes behind the bulk data that is under way.
func (c *Requester) allowedSilence(requests []*request) int {
	var open int64
	for _, r := range requests {
		if r.chunked && c.peerCancels {
			for i := range r.chunks.offers {
				open += int64(len(r.chunks.offers[i].memory))
			}
		}
	}
	return ticksPerGrace * int(min(1+open/bytesPerGrace, maxGraces))
}

// reclaimOverdue takes back by force the buffers that have waited out their grace, and
// tells whether there were any.
func (c *Requester) reclaimOverdue() (found bool) {
	g, requests := &c.grace, c.table.all()
	allowed := c.allowedSilence(requests)
	for _, r := range requests {
		if r.state != cancelling && r.state != reclaiming {
			continue
		}
		waited := g.tick - r.chunks.cancelTick
		unheard := min(waited, g.silent) >= allowed
		if !unheard && waited < ticksPerGrace*maxGraces {
			continue
		}
		if !r.lends() {
			// Only our own memory is open. Destroying a key under its late invalidation
			// would break the connection.
			c.queue.fail(r, r.chunks.cancelled)
			c.dropRisk(r)
			c.enter(r, answered)
			continue
		}
		found, g.destroyed = true, true
		c.queue.copying.begin()
		if err := c.destroyKeys(r); err != nil {
			c.link.Fail(err)
			break
		}
		if r.state == reclaiming {
			c.keysDead(r)
		} else {
			c.abandon(r, r.chunks.cancelled)
		}
	}
	return found
}
