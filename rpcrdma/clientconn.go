package rpcrdma

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/polling"
	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/control"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/requester"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/responder"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

const (
	// shrinkAfter is how long a connection keeps credits that it does not use.
	shrinkAfter = time.Second
	// maxShrinks ends the shrinking if a server always asks for more.
	maxShrinks = 2 * maxCredits
)

var errGoingAway = fmt.Errorf("the server is going away: %w", oncrpc.ErrServerClosed)

// clientState is where a client's connection is. [clientConn.enter] makes every transition.
//
//	connecting ─▶ current ─▶ retiring ─▶ failed
//	                 └─────────────────────▲
type clientState uint8

const (
	connecting clientState = iota
	current                // takes the client's calls
	retiring               // finishes those that it has
	failed                 // is being torn down
)

// clientConn is one connection of a client. Its line's lock guards it.
type clientConn struct {
	duplex
	line   *line
	state  clientState
	domain *frwr.Domain
	pool   *frwr.Pool
	peer   wire.Hello
	seat   *polling.Seat
	since  time.Time
	// retired is why it takes no more calls.
	retired     error
	budgetReady atomic.Bool

	shrinkTimer *time.Timer
	shrinking   bool // the timer runs, or messages are under way
	shrinks     int
}

// prepare makes the connection's resources, once its device is known.
func (c *clientConn) prepare(cm *rdmacm.Conn) (params rdmacm.Params, err error) {
	config := &c.line.client.config
	c.cm, c.side = cm, c
	if err := c.openDomain(); err != nil {
		return params, err
	}
	fixed := c.grant() + spareSlots
	c.link, err = link.Open(cm, c.domain, link.Config{
		Lock: &c.line.endpoint.mu, Polling: config.Polling, InlineSize: config.InlineSize,
		Slots: c.firstCredits() + fixed, MaxSlots: config.Credits + fixed,
	})
	if err != nil {
		return params, err
	}
	c.pool, err = c.link.OpenPool(&frwr.PoolConfig{Strategy: config.Strategy, Ready: func() {
		c.budgetReady.Store(true)
		c.link.Wake()
	}})
	if err != nil {
		return params, err
	}
	// A server that invalidates an ordinary registration breaks the connection.
	hello := wire.Hello{
		RemoteInvalidation: c.pool.Strategy() == frwr.Windows, SendSize: config.InlineSize, RecvSize: config.InlineSize,
		Control: true, Grant: c.grant(),
	}
	return rdmacm.Params{PrivateData: hello.Bytes(), InitiatorDepth: rdmacm.NoReads, Undo: c.discard}, nil
}

// openDomain keeps the connection's keys from every other server. A window works on one
// queue pair, and any other key needs a domain of its own.
func (c *clientConn) openDomain() error {
	given := c.line.client.config.Domain
	strategy, err := c.line.client.config.Strategy.For(c.cm.Device())
	switch {
	case err != nil:
	case given != nil && strategy == frwr.Windows:
		c.domain = given
	default:
		c.domain, err = frwr.NewDomain(c.cm.Device(), &frwr.DomainConfig{StrictOrdering: given != nil && given.Ordering() == 0})
	}
	return err
}

func (c *clientConn) ownsDomain() bool {
	return c.domain != nil && c.domain != c.line.client.config.Domain
}

func (c *clientConn) closeDomain() error {
	if !c.ownsDomain() {
		return nil
	}
	return queues.CloseTwice(c.domain)
}

func (c *clientConn) firstCredits() int {
	return min(requester.FirstCredits, c.line.client.config.Credits)
}

func (c *clientConn) grant() int {
	if c.line.client.config.Callbacks == nil {
		return 0
	}
	return callbackCredits
}

// discard frees what prepare made. The failure to connect is the one to tell.
func (c *clientConn) discard() {
	if c.link != nil {
		_ = c.link.Close()
	}
	_ = c.closeDomain()
	c.link, c.domain = nil, nil
}

// start makes an established connection the client's current one.
func (c *clientConn) start() {
	cl, e := c.line.client, c.line.endpoint
	c.since, c.peer, c.shrinkTimer = time.Now(), c.link.Agree(cl.config.InlineSize), queues.StoppedTimer(c.onShrinkTimer)
	c.begin(e, c.peer, func() { c.enter(failed) })
	c.calls = requester.New(requester.Config{
		Lock: &e.mu, Link: c.link, Queue: &e.queue, Control: c.control,
		Credits: cl.config.Credits, Grant: c.peer.Grant, Receives: c.firstCredits(),
		Pool: c.pool, Scratch: cl.scratch, BudgetReady: &c.budgetReady, CancelGrace: cl.config.CancelGrace,
		AlwaysCopy: !c.line.reconnects(), Retire: c.retire, Heard: c.line.heard, MTU: c.cm.Path().MTU,
	})
	c.answers = responder.New(responder.Config{
		Lock: &e.mu, Link: c.link, Events: &e.events, Role: &e.role, Handler: cl.config.Callbacks, Peer: e, Life: cl.life,
		Handlers: cl.handlers.Open(c.link.Wake), Grant: c.grant(), MaxGrant: c.grant(), MaxMessage: requester.MaxMessage, Replied: c.Pump,
	})
	c.seat = e.role.Seat(c)
	c.enter(current)
}

func (c *clientConn) enter(next clientState) {
	if next <= c.state {
		return
	}
	if c.state == current {
		c.line.stepDown(c)
		c.calls.LeaveBudget()
		c.seat.StepDown()
	}
	c.state = next
}

// retire has the connection finish its calls. The client sends new ones on another.
func (c *clientConn) retire(cause error) {
	c.retired = cmp.Or(c.retired, cause)
	c.enter(retiring)
	c.line.retired(cause)
	c.link.Wake()
}

// run is the connection's own goroutine. It polls when no caller does, and tears down.
func (c *clientConn) run() {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.seat.Run(c.link.Context())
	c.link.Fail(context.Cause(c.link.Context()))
	c.shrinkTimer.Stop()
	c.line.lost(c)
	c.teardown(c.closeDomain)
	c.line.forget(c)
}

// Pump implements [polling.Source].
func (c *clientConn) Pump() {
	queued := c.line.queued()
	if !queued {
		c.calls.LeaveBudget()
	}
	c.pump(queued && c.state == current)
	if c.calls.HasCancelled() {
		c.calls.Review()
	}
	if !c.shrinking && c.calls.Grown() && c.control != nil && c.state == current {
		c.shrinking = true
		c.shrinkTimer.Reset(shrinkAfter)
	}
	if c.state == current {
		return
	}
	if c.calls.Wanted() == 0 && c.answers.Active() == 0 {
		c.link.Fail(c.retired)
	}
	if c.line.queued() {
		c.line.resume()
	}
}

// NeedsPolling implements [polling.Source].
func (c *clientConn) NeedsPolling() bool {
	return !c.calls.Idle() || c.line.queued() || c.grant() > 0 || c.control != nil && c.control.Busy()
}

func (c *clientConn) takeCall(s *link.Slot, h *wire.Header, payload []byte, malformed error) error {
	switch {
	case malformed != nil:
		return malformed
	case c.grant() == 0:
		return errNoCallbacks
	}
	c.answers.Accept(s, h, payload, nil)
	return nil
}

func (c *clientConn) takeControl(m control.Message) {
	if m.Procedure == control.GoingAway {
		c.events.Note(trace.GoingAway, 0, 0, int(m.Accepted), nil)
		c.retire(errGoingAway)
		c.calls.GoingAway(m.Accepted)
	}
}

// onShrinkTimer gives back the receives that a burst of calls has left on both sides.
// Only a message can use one up, so Shrink goes to and fro until none is left.
func (c *clientConn) onShrinkTimer() {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.shrinks = 0
	c.shrink()
	c.Pump()
	c.line.endpoint.role.HandOff()
}

func (c *clientConn) shrink() {
	c.shrinking = c.state == current && c.calls.Shrink()
	if c.shrinking {
		c.shrinks++
		c.control.Shrink()
	}
}

func (c *clientConn) shrinkAnswered(more bool) {
	c.calls.Thaw()
	c.shrinking = false
	if (more || c.link.HasSurplus()) && c.shrinks < maxShrinks {
		c.shrink()
	}
}
