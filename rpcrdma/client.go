package rpcrdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/internal/transport/hostport"
	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/internal/transport/redial"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/requester"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// maxCallbackHandlers bounds those that still run after the server has cancelled them.
const maxCallbackHandlers = 1024

// Client makes calls to one server over RDMA. When its connection is lost, the
// next call makes another. It is safe for concurrent use.
type Client struct {
	address  string
	config   ClientConfig
	life     context.Context
	end      context.CancelFunc
	running  sync.WaitGroup
	scratch  *frwr.Arena
	handlers *quota.Pool

	endpoint *endpoint     // its lock guards the fields below
	current  *clientConn   // takes new calls; nil while there is none
	conns    []*clientConn // those not torn down yet
	terms    Terms
	outage   redial.Outage
	dialing  bool
	dialErr  error // of the last attempt, while there is no connection
}

var _ oncrpc.Client = (*Client)(nil)

// Dial connects to a server at HOST or HOST:PORT. The device follows from the
// route to it. ctx bounds only this first connection. Later ones go to the IP
// address that answered it.
func Dial(ctx context.Context, address string, config *ClientConfig) (*Client, error) {
	settings, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	if address, err = withPort(address); err != nil {
		return nil, err
	}
	cl := &Client{address: address, config: settings, outage: redial.Outage{Timeout: settings.ReconnectTimeout}}
	cl.endpoint = newEndpoint(settings.Trace, cl.advance, cl.explainUnsent)
	c, err := cl.connect(ctx, settings.CM)
	if err != nil {
		return nil, err
	}
	// The name may stand for several servers, and only this one knows the calls so far.
	cl.address = c.cm.RemoteAddr().String()
	cl.life, cl.end = context.WithCancel(context.Background())
	cl.scratch, cl.handlers = frwr.NewArena(), quota.NewPool(maxCallbackHandlers, maxCallbackHandlers)
	cl.endpoint.mu.Lock()
	defer cl.endpoint.mu.Unlock()
	cl.adopt(c)
	return cl, nil
}

func withPort(address string) (string, error) {
	host, port, err := hostport.Split(address, DefaultPort)
	if err != nil {
		return "", fmt.Errorf("rpcrdma: %w", err)
	}
	return hostport.Join(host, port), nil
}

func (cl *Client) connect(ctx context.Context, cm rdmacm.Config) (*clientConn, error) {
	ctx, cancel := context.WithTimeout(ctx, cl.config.ConnectTimeout)
	defer cancel()
	c := &clientConn{client: cl}
	if _, err := rdmacm.Dial(ctx, cl.address, &cm, c.prepare); err != nil {
		c.discard()
		return nil, err
	}
	return c, nil
}

// adopt makes c the current connection.
func (cl *Client) adopt(c *clientConn) {
	c.start()
	cl.current, cl.conns = c, append(cl.conns, c)
	if before, now := cl.terms.Path.MTU, c.cm.Path().MTU; now < before && cl.endpoint.queue.SuspectsMTU() {
		slog.Warn("large RPC calls lost their connections, so the client has lowered its MTU; give both interfaces and each switch the same",
			"server", cl.address, "from", before, "to", now)
	}
	cl.terms = Terms{c.cm.Path(), c.pool.Strategy(), c.link.SendLimit(), c.link.RecvLimit()}
	if closed := cl.endpoint.queue.Closed(); closed != nil {
		c.link.Fail(closed)
	}
	cl.running.Go(c.run)
	cl.resume()
}

func (cl *Client) reconnects() bool { return cl.config.ReconnectTimeout >= 0 }
func (cl *Client) queued() bool     { return cl.endpoint.queue.Len() > 0 }

// advance sends what is queued, as far as that is possible now.
func (cl *Client) advance() {
	if cl.current != nil {
		cl.current.Pump()
	} else {
		cl.startRedial()
	}
}

// resume is advance for a goroutine that is not about to poll the current connection.
func (cl *Client) resume() {
	cl.advance()
	cl.endpoint.role.HandOff()
}

// These follow the life of each connection: its first reply, the end of its taking
// calls and any reason that was given for that, its failure, and its teardown.

func (cl *Client) heard() { cl.outage.End() }

func (cl *Client) stepDown(c *clientConn) {
	cl.current = nil
	cl.outage.Lost(c.since, cmp.Or(c.retired, c.link.Err()))
}

func (cl *Client) retired(cause error) {
	if !errors.Is(cause, errGoingAway) { // this side's own doing, which needs no pause
		cl.outage.End()
	}
	if !cl.reconnects() {
		cl.endpoint.queue.Close(cause)
	}
}

func (cl *Client) lost(c *clientConn) {
	switch cause := c.link.Err(); {
	case !cl.reconnects():
		cl.endpoint.queue.Close(cause)
	case errors.Is(cause, requester.ErrRevoking):
		cl.outage.End()
	}
}

func (cl *Client) forget(c *clientConn) {
	cl.conns = slices.DeleteFunc(cl.conns, func(other *clientConn) bool { return other == c })
	cl.resume()
}

func (cl *Client) explainUnsent(cause error) error {
	switch {
	case cl.dialErr != nil && !errors.Is(cause, cl.dialErr):
		return fmt.Errorf("%w while the connection was down: %w", cause, cl.dialErr)
	case cl.dialErr == nil && cl.current == nil && cl.endpoint.queue.Closed() == nil:
		return fmt.Errorf("%w while the connection was down", cause)
	}
	return cause
}

func (cl *Client) startRedial() {
	if !cl.dialing && cl.queued() && cl.reconnects() {
		cl.dialing = true
		cl.running.Go(cl.redial)
	}
}

// redial connects again for as long as calls wait, up to ReconnectTimeout.
func (cl *Client) redial() {
	e := cl.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	for cl.queued() {
		pause, deadline, err := cl.outage.Next()
		if err != nil {
			e.queue.RefuseAll(err)
			break
		}
		cm := cl.nextPath()
		e.mu.Unlock()
		c, err := cl.connectAfter(pause, deadline, cm)
		e.mu.Lock()
		if err == nil {
			cl.dialing, cl.dialErr = false, nil
			e.events.Note(trace.Reconnected, 0, 0, 0, nil)
			cl.adopt(c)
			return
		}
		cl.outage.Failed(err)
		cl.dialErr = cl.outage.Cause()
	}
	cl.outage.Rest()
	cl.dialing = false
}

// nextPath returns the settings of the next connection.
func (cl *Client) nextPath() rdmacm.Config {
	cm := cl.config.CM
	if cl.endpoint.queue.SuspectsMTU() {
		cm.MTU = requester.PlainMTU
	}
	return cm
}

func (cl *Client) connectAfter(pause time.Duration, deadline time.Time, cm rdmacm.Config) (*clientConn, error) {
	ctx, cancel := context.WithDeadline(cl.life, deadline)
	defer cancel()
	if err := backoff.Sleep(ctx, pause); err != nil {
		return nil, err
	}
	return cl.connect(ctx, cm)
}

// Call makes one call and waits for its end, as [oncrpc.Client] describes.
//
// If ctx ends while the server can reach one of the call's own buffers, Call first
// closes that buffer. With a Verbena server that takes a round trip. With another, or a
// silent one, it takes up to [ClientConfig.CancelGrace], and the client then reconnects.
// A Verbena server that is busy with other calls or with much data gets up to ten times
// as long.
func (cl *Client) Call(ctx context.Context, call *oncrpc.Call) error {
	return cl.endpoint.Call(ctx, call)
}

// Pipeline returns a new way to keep many calls in flight from one goroutine.
func (cl *Client) Pipeline() oncrpc.Pipeline { return &pipeline{endpoint: cl.endpoint} }

// Terms is what a client chose and agreed for a connection.
type Terms struct {
	// Path is the device, GID and MTU.
	Path rdmacm.Path
	// Strategy is frwr.Windows or frwr.PerCall.
	Strategy frwr.Strategy
	// InlineCall and InlineReply are the largest messages that one Send carries,
	// with their transport header.
	InlineCall, InlineReply int
}

// Terms returns those of the latest connection.
func (cl *Client) Terms() Terms {
	cl.endpoint.mu.Lock()
	defer cl.endpoint.mu.Unlock()
	return cl.terms
}

// Stats returns the client's counters.
func (cl *Client) Stats() Stats {
	cl.endpoint.mu.Lock()
	defer cl.endpoint.mu.Unlock()
	stats := newStats(cl.endpoint.events.Counts())
	stats.InFlight = cl.endpoint.queue.Len()
	for _, c := range cl.conns {
		stats.InFlight += c.calls.Wanted()
		stats.Pinned += c.link.Pinned()
		if c.ownsDomain() {
			stats.Pinned += c.domain.Pinned()
		}
	}
	if cl.config.Domain != nil {
		stats.Pinned += cl.config.Domain.Pinned()
	}
	return stats
}

// Close ends every call, and returns when the server can reach none of their
// buffers. A second Close gives [oncrpc.ErrClosed].
func (cl *Client) Close() error {
	e := cl.endpoint
	e.mu.Lock()
	again := cl.life.Err() != nil
	cl.end()
	e.queue.Close(oncrpc.ErrClosed)
	for _, c := range cl.conns {
		c.link.Fail(oncrpc.ErrClosed)
	}
	e.mu.Unlock()
	cl.running.Wait()
	if again {
		return fmt.Errorf("rpcrdma: %w", oncrpc.ErrClosed)
	}
	return cl.scratch.Close()
}
