package rpcrdma

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testhook"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/control"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/requester"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/responder"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

var (
	errStalled = errors.New("the peer stalled for longer than StallTimeout")
	errIdle    = errors.New("the peer was idle for longer than IdleTimeout")
	errLate    = errors.New("the call came after the server had begun to close the connection")
)

// serverState is where a server's connection is. [serverConn.enter] makes every transition.
//
//	serving ─┬─▶ draining ──┬─▶ flushing ─▶ ended
//	         └─▶ finishing ─┘
//
// Only a Verbena client can be told which calls were accepted, which finishing needs.
// A failure leads from any state to ended.
type serverState uint8

const (
	serving   serverState = iota
	draining              // grants one credit, until a moment with no call
	finishing             // takes no more calls, and answers those that it has
	flushing              // waits until the last reply has reached the peer
	ended                 // is being torn down
)

// serverConn is one connection of a server. Its endpoint's lock guards it.
type serverConn struct {
	duplex
	server   *Server
	endpoint *endpoint // for callbacks
	domain   *frwr.Domain
	state    serverState
	// closing is why it has left the state serving.
	closing error
	timeout peerTimeout
}

// handshake makes the connection's resources and accepts it.
func (c *serverConn) handshake() (peer wire.Hello, err error) {
	s, config := c.server, &c.server.config
	c.endpoint, c.side, c.longCalls = newEndpoint(config.Trace, c.Pump, nil), c, true
	if c.domain, err = s.domains.use(c.cm.Device(), config.MaxPinned); err != nil {
		return peer, err
	}
	// One slot more is for the reply to a first callback.
	c.link, err = link.Open(c.cm, c.domain, link.Config{
		Lock: &c.endpoint.mu, Polling: config.Polling, InlineSize: config.InlineSize,
		Slots: c.firstGrant() + 1 + spareSlots, MaxSlots: config.Credits + callbackCredits + spareSlots,
	})
	if err != nil {
		return peer, err
	}
	peer = c.link.Agree(config.InlineSize)
	if testhook.NoControl.Load() {
		peer.Control, peer.Grant = false, 0
	}
	// Shutdown lets it finish: the client may count itself connected, and have sent calls.
	ctx, cancel := context.WithTimeout(s.handshakes, config.StallTimeout)
	defer cancel()
	hello := wire.Hello{RemoteInvalidation: true, SendSize: config.InlineSize, RecvSize: config.InlineSize, Control: peer.Control, Grant: c.firstGrant()}
	return peer, c.cm.Accept(ctx, rdmacm.Params{PrivateData: hello.Bytes(), ResponderResources: rdmacm.NoReads})
}

func (c *serverConn) firstGrant() int { return min(requester.FirstCredits, c.server.config.Credits) }

// discard frees what a failed handshake made.
func (c *serverConn) discard() error {
	if c.domain == nil {
		return nil
	}
	return errors.Join(c.link.Close(), c.server.domains.release(c.cm.Device()))
}

// start makes the parts of an established connection.
func (c *serverConn) start(peer wire.Hello) {
	s, e := c.server, c.endpoint
	c.begin(e, peer, func() { c.enter(ended) })
	c.calls = requester.New(requester.Config{
		Lock: &e.mu, Link: c.link, Queue: &e.queue, Control: c.control, Credits: callbackCredits, Grant: peer.Grant, Receives: 1,
	})
	var raw responder.Raw
	if s.newRaw != nil {
		raw = s.newRaw(c)
	}
	c.answers = responder.New(responder.Config{
		Lock: &e.mu, Link: c.link, Events: &e.events, Role: &e.role, Handler: s.handler, Raw: raw, Peer: e, Life: s.life,
		Handlers: s.handlers.Open(c.link.Wake), Grant: c.firstGrant(), MaxGrant: s.config.Credits, MaxMessage: s.config.MaxMessage,
		Replied: c.replied, Arena: s.arena, Holder: c.domain.NewHolder(), Memory: s.memory.Open(c.link.Wake), Receives: s.receives.Open(nil),
		MaxUnsent: s.config.MaxBuffered / connectionShare, CanRead: c.cm.Peer().InitiatorDepth > 0, Invalidate: peer.RemoteInvalidation,
		NewPoller: func() { go c.run() },
	})
	c.timeout.start(c)
}

func (c *serverConn) enter(next serverState) {
	if next <= c.state {
		return
	}
	c.state = next
	switch next {
	case draining:
		c.answers.LowerGrant()
	case finishing:
		if c.control != nil {
			c.events.Note(trace.GoingAway, 0, 0, int(c.answers.Accepted()), nil)
			c.control.GoAway(c.answers.Accepted())
		}
	case flushing:
		c.link.PostEmptyWrite()
	}
}

// closeGently ends the connection once its calls have been answered.
func (c *serverConn) closeGently(cause error) {
	if c.state != serving {
		return
	}
	c.closing = cause
	if c.control != nil {
		c.enter(finishing)
	} else {
		c.enter(draining)
	}
	c.link.Wake()
}

func (c *serverConn) continueClosing() {
	switch {
	case c.answers.Active() > 0 || c.control != nil && c.control.Due():
	case c.state < flushing && c.link.CanAdd():
		c.enter(flushing)
	case c.state == flushing && c.link.Settled():
		c.link.Fail(c.closing)
	}
}

// Pump starts whatever can start.
func (c *serverConn) Pump() { c.pump(c.endpoint.queue.Len() > 0) }

// replied follows a handler that had a goroutine of its own.
func (c *serverConn) replied() {
	c.Pump()
	if c.answers.HasQuick() || c.state != serving {
		c.link.Wake()
	}
}

// run serves the connection until it ends, or a handler blocks this goroutine.
func (c *serverConn) run() {
	c.lock.Lock()
	for c.Pump(); c.state != ended; c.Pump() {
		if c.state != serving {
			c.continueClosing()
		}
		if !c.answers.HasQuick() {
			c.poll()
		}
		if c.answers.HasQuick() && c.state != ended && !c.answers.RunQuick() {
			return
		}
	}
	c.timeout.stop()
	c.endpoint.queue.Close(c.link.Err())
	c.teardown(func() error { return c.server.domains.release(c.cm.Device()) })
	c.lock.Unlock()
	c.server.countOut(c)
}

func (c *serverConn) poll() {
	ctx := c.link.Context()
	c.endpoint.role.Yield()
	completions, err := c.link.Wait(ctx)
	if c.Handle(completions); err != nil {
		c.link.Fail(context.Cause(ctx))
	}
}

func (c *serverConn) takeCall(s *link.Slot, h *wire.Header, payload []byte, malformed error) error {
	switch {
	case malformed != nil && !deservesError(h, malformed):
		return malformed
	case c.state >= finishing:
		return errLate
	}
	c.answers.Accept(s, h, payload, malformed)
	return nil
}

// deservesError tells whether a server answers a bad message with RDMA_ERROR,
// or discards it (RFC 8166, sections 4.2.4, 4.5 and 4.6.2).
func deservesError(h *wire.Header, err error) bool {
	return errors.Is(err, wire.ErrVersion) || !errors.Is(err, wire.ErrShort) && h.Type != wire.Error && h.Type != wire.Done
}

func (c *serverConn) takeControl(m control.Message) {
	switch {
	case m.Procedure == control.Shrink:
		c.answers.Shrink()
	case m.Procedure == control.Grow && c.state == serving:
		c.answers.Grow(m.Credits)
	}
}

func (*serverConn) shrinkAnswered(bool) {} // a server sends no Shrink

// Drain, Fail and NoteDropped are those of a [stream.Transport].
func (c *serverConn) Drain() { c.locked(func() { c.closeGently(oncrpc.ErrServerClosed) }) }

// drainIfUnused is Drain for a connection that has had no call.
func (c *serverConn) drainIfUnused() {
	c.locked(func() {
		if c.events.Counts().Events[trace.CallReceived] == 0 {
			c.closeGently(oncrpc.ErrServerClosed)
		}
	})
}

func (c *serverConn) Fail(cause error) { c.locked(func() { c.link.Fail(cause) }) }

func (c *serverConn) NoteDropped(xid uint32, size int, cause error) {
	c.locked(func() { c.events.Note(trace.Dropped, xid, 0, size, cause) })
}

func (c *serverConn) locked(f func()) {
	c.endpoint.mu.Lock()
	defer c.endpoint.mu.Unlock()
	f()
}
