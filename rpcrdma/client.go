package rpcrdma

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/backoff"
	"github.com/verbena-rdma/verbena/internal/hostport"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
)

// callbackCredits is how many calls from the server a client takes at once.
const callbackCredits = 8

// Client makes calls to one server over RDMA. When its connection is lost, the
// next call makes another. It is safe for concurrent use.
type Client struct {
	address string
	config  ClientConfig
	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup

	endpoint *endpoint // its lock guards the fields below
	terms    Terms
	dialing  bool
	backoff  backoff.Backoff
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
	e := newEndpoint(settings.Credits, settings.CancelGrace, settings.Trace)
	cl := &Client{address: address, config: settings, endpoint: e}
	c, err := cl.connect(ctx)
	if err != nil {
		return nil, err
	}
	// The name may stand for several servers, and only this one knows the calls so far.
	cl.address = c.cm.RemoteAddr().String()
	cl.life, cl.end = context.WithCancel(context.Background())
	e.scratch = frwr.NewArena()
	if settings.ReconnectTimeout >= 0 {
		e.reconnect = cl.startRedial
	}
	e.mu.Lock()
	defer e.mu.Unlock()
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

func (cl *Client) connect(ctx context.Context) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, cl.config.ConnectTimeout)
	defer cancel()
	c := &conn{endpoint: cl.endpoint}
	_, err := rdmacm.Dial(ctx, cl.address, &cl.config.CM, func(cm *rdmacm.Conn) (rdmacm.Params, error) {
		c.cm = cm
		return cl.prepare(c)
	})
	if err != nil {
		// The failure to connect is the one to tell.
		if _ = c.closeLink(); c.domain != nil {
			_ = closeFirmly(c.domain)
		}
		return nil, err
	}
	c.agree(cl.config.InlineSize)
	return c, nil
}

func (cl *Client) prepare(c *conn) (params rdmacm.Params, err error) {
	config := &cl.config
	// A domain for each connection keeps its keys from every other server.
	if c.domain, err = frwr.NewDomain(c.cm.Device(), nil); err != nil {
		return params, err
	}
	if c.handler = config.Callbacks; c.handler != nil {
		c.grant = callbackCredits
	}
	err = c.open(linkConfig{
		lock: &c.mu, polling: config.Polling, inlineSize: config.InlineSize,
		slots:    min(firstCredits, config.Credits) + c.grant + spareSlots,
		maxSlots: config.Credits + c.grant + spareSlots,
	})
	if err != nil {
		return params, err
	}
	c.pool, err = frwr.NewPool(c.domain, c.qp, &frwr.PoolConfig{Strategy: config.Strategy, Ready: func() {
		c.budgetReady.Store(true)
		c.cq.Wake()
	}})
	if err != nil {
		return params, err
	}
	// A server that invalidates an ordinary registration breaks the connection.
	hello := wire.Hello{RemoteInvalidation: c.pool.Strategy() == frwr.Windows, SendSize: config.InlineSize, RecvSize: config.InlineSize}
	return rdmacm.Params{PrivateData: hello.Bytes(), InitiatorDepth: rdmacm.NoReads}, nil
}

// adopt makes c the current connection.
func (cl *Client) adopt(c *conn) {
	e := cl.endpoint
	cl.terms = Terms{c.cm.Path(), c.pool.Strategy(), c.sendLimit, c.recvLimit}
	c.alert = make(chan struct{}, 1)
	c.begin(cl.life)
	if e.closed != nil {
		c.fail(e.closed)
	}
	cl.running.Go(func() { cl.tend(c) })
	e.advance()
	e.handOff()
}

func (cl *Client) tend(c *conn) {
	e := cl.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	c.keep()
	if e.reconnect == nil {
		e.shut(c.err)
	}
	if c.heard || errors.Is(c.err, errRevoking) {
		cl.backoff.Reset()
	}
	c.teardown(func() error { return closeFirmly(c.domain) })
	e.advance()
	e.handOff()
}

func (cl *Client) startRedial() {
	if !cl.dialing {
		cl.dialing = true
		cl.running.Go(cl.redial)
	}
}

// redial connects again for as long as calls wait, up to ReconnectTimeout.
func (cl *Client) redial() {
	ctx, cancel := context.WithTimeout(cl.life, cl.config.ReconnectTimeout)
	defer cancel()
	e := cl.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	for e.queue.len() > 0 {
		pause := cl.backoff.Next()
		e.mu.Unlock()
		c, err := cl.connectAfter(ctx, pause)
		e.mu.Lock()
		if err == nil {
			cl.dialing, e.dialErr = false, nil
			e.note(Reconnected, 0, 0, 0, nil)
			cl.adopt(c)
			return
		}
		if ctx.Err() == nil || e.dialErr == nil {
			e.dialErr = err
		}
		if ctx.Err() != nil {
			// Or a pause longer than the timeout would keep later calls from trying.
			cl.backoff.Reset()
			e.refuseQueue(fmt.Errorf("no new connection within %v: %w", cl.config.ReconnectTimeout, e.dialErr))
		}
	}
	cl.dialing = false
}

func (cl *Client) connectAfter(ctx context.Context, pause time.Duration) (*conn, error) {
	if err := backoff.Sleep(ctx, pause); err != nil {
		return nil, err
	}
	return cl.connect(ctx)
}

// Call makes one call and waits for its end, as [oncrpc.Client] describes.
//
// If ctx ends while the server can reach one of the call's own buffers, Call
// first closes that buffer. That takes up to [ClientConfig.CancelGrace], and the
// client then reconnects.
func (cl *Client) Call(ctx context.Context, call *oncrpc.Call) error {
	return cl.endpoint.Call(ctx, call)
}

// Pipeline returns a new way to keep many calls in flight from one goroutine.
func (cl *Client) Pipeline() oncrpc.Pipeline { return &pipeline{cl.endpoint, newWaiter()} }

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
	return cl.endpoint.counts.stats()
}

// Close ends every call, and returns when the server can reach none of their
// buffers. A second Close gives [oncrpc.ErrClosed].
func (cl *Client) Close() error {
	e := cl.endpoint
	e.mu.Lock()
	again := cl.life.Err() != nil
	cl.end()
	e.shut(oncrpc.ErrClosed)
	e.mu.Unlock()
	cl.running.Wait()
	if again {
		return fmt.Errorf("rpcrdma: %w", oncrpc.ErrClosed)
	}
	return e.scratch.Close()
}
