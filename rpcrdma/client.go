package rpcrdma

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/balance"
	"github.com/verbena-rdma/verbena/internal/transport/hostport"
	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/requester"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// maxCallbackHandlers bounds those that still run after the server has cancelled them.
const maxCallbackHandlers = 1024

// Client makes calls to one server over RDMA. When a connection is lost, the
// next call makes another. It is safe for concurrent use.
type Client struct {
	address  string
	config   ClientConfig
	life     context.Context
	end      context.CancelFunc
	closed   atomic.Bool
	running  sync.WaitGroup
	scratch  *frwr.Arena
	handlers *quota.Pool

	lines     []*line
	loads     balance.Loads
	pipelines atomic.Uint32
}

var _ oncrpc.Client = (*Client)(nil)

// Dial connects to a server at HOST or HOST:PORT. The device follows from the
// route to it. ctx bounds only the first connections. All go to the IP address that
// answered first.
func Dial(ctx context.Context, address string, config *ClientConfig) (*Client, error) {
	settings, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	if address, err = withPort(address); err != nil {
		return nil, err
	}
	cl := &Client{
		address: address, config: settings, loads: balance.New(settings.Connections),
		scratch: frwr.NewArena(), handlers: quota.NewPool(maxCallbackHandlers, maxCallbackHandlers),
	}
	cl.life, cl.end = context.WithCancel(context.Background())
	for range settings.Connections {
		cl.lines = append(cl.lines, newLine(cl))
	}
	for i, l := range cl.lines {
		if err := l.open(ctx); err != nil {
			_ = cl.Close() // the reason for the failure matters more
			return nil, balance.DialError(i, len(cl.lines), err)
		}
	}
	return cl, nil
}

func withPort(address string) (string, error) {
	host, port, err := hostport.Split(address, DefaultPort)
	if err != nil {
		return "", fmt.Errorf("rpcrdma: %w", err)
	}
	return hostport.Join(host, port), nil
}

// Call makes one call and waits for its end, as [oncrpc.Client] describes.
//
// If ctx ends while the server can reach one of the call's own buffers, Call first
// closes that buffer. With a Verbena server that takes a round trip. With another, or a
// silent one, it takes up to [ClientConfig.CancelGrace], and the client then reconnects.
// A Verbena server that is busy with other calls or with much data gets up to ten times
// as long.
func (cl *Client) Call(ctx context.Context, call *oncrpc.Call) error {
	if len(cl.lines) == 1 {
		return cl.lines[0].endpoint.Call(ctx, call)
	}
	for past := (requester.Past{}); ; {
		i := cl.loads.Take(cl.usable)
		past = cl.lines[i].endpoint.call(ctx, call, past)
		if cl.loads.Release(i); !past.Diverted {
			return call.Err
		}
	}
}

func (cl *Client) usable(i int) bool {
	up := cl.lines[i].isUp()
	if !up {
		cl.lines[i].revive()
	}
	return up
}

// Pipeline returns a new way to keep many calls in flight from one goroutine. It stays on
// one of the client's Connections, and the next pipeline gets the next.
func (cl *Client) Pipeline() oncrpc.Pipeline {
	return &pipeline{endpoint: cl.lines[(cl.pipelines.Add(1)-1)%uint32(len(cl.lines))].endpoint}
}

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

// Terms returns those of the first connection, or of the latest that took its place.
func (cl *Client) Terms() Terms {
	l := cl.lines[0]
	l.endpoint.mu.Lock()
	defer l.endpoint.mu.Unlock()
	return l.terms
}

// Stats returns the client's counters.
func (cl *Client) Stats() Stats {
	var counts trace.Counts
	inFlight, pinned := 0, int64(0)
	if cl.config.Domain != nil {
		pinned = cl.config.Domain.Pinned()
	}
	for _, l := range cl.lines {
		calls, bytes := l.addStats(&counts)
		inFlight, pinned = inFlight+calls, pinned+bytes
	}
	stats := newStats(&counts)
	stats.InFlight, stats.Pinned = inFlight, pinned
	return stats
}

// Close ends every call, and returns when the server can reach none of their
// buffers. A second Close gives [oncrpc.ErrClosed].
func (cl *Client) Close() error {
	for _, l := range cl.lines {
		l.close()
	}
	cl.end()
	cl.running.Wait()
	if cl.closed.Swap(true) {
		return fmt.Errorf("rpcrdma: %w", oncrpc.ErrClosed)
	}
	return cl.scratch.Close()
}
