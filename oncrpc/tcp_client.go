package oncrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/internal/transport/redial"
)

const (
	defaultMaxCalls = 128

	// Ports below firstReserved belong to well-known services.
	firstReserved, lastReserved = 665, 1023
)

// NoReconnect is the ReconnectTimeout that ends a client with its connection. Any
// negative one does.
const NoReconnect time.Duration = -1

// TCPConfig holds the settings of a [TCPClient]. Nil or a zero field means the
// default.
type TCPConfig struct {
	// Source is the local address. By default the route decides.
	Source netip.Addr
	// ReservedPort connects from a port below 1024, as NFS exports demand unless
	// they are marked insecure. That takes root or CAP_NET_BIND_SERVICE.
	ReservedPort bool
	// Callbacks answers the server's calls. Without it they are dropped.
	Callbacks Handler
	// MaxMessage is the largest call or reply: [DefaultMaxMessage].
	MaxMessage int
	// ReconnectTimeout is how long the client tries to get the server back before
	// it fails the calls that wait: one minute. A later call tries again.
	ReconnectTimeout time.Duration
}

// TCPClient is a [Client] over TCP. When it loses its connection and has calls
// to make, it connects again, with back-off. It never sends a call twice on one
// connection, and sends it on the next only if it is [Call.Idempotent]. It is
// safe for concurrent use.
type TCPClient struct {
	config TCPConfig
	local  net.Addr
	remote net.Addr
	calls  *tcpCalls
	stop   context.CancelCauseFunc
	done   chan struct{}
	closed atomic.Bool
}

// DialTCP connects to address, which is HOST:PORT. ctx bounds only this first
// connection. Later ones go to the IP address that answered it.
func DialTCP(ctx context.Context, address string, config *TCPConfig) (*TCPClient, error) {
	c := &TCPClient{config: *cmp.Or(config, &TCPConfig{}), done: make(chan struct{})}
	if c.config.MaxMessage < 0 || c.config.MaxMessage > math.MaxInt32/2 {
		return nil, errors.New("a TCPConfig has a MaxMessage that is negative, or 1 GiB or more")
	}
	socket, err := c.dial(ctx, address)
	if err != nil {
		return nil, err
	}
	c.local, c.remote = socket.LocalAddr(), socket.RemoteAddr()
	c.calls = newTCPCalls(cmp.Or(c.config.MaxMessage, DefaultMaxMessage))
	ctx, c.stop = context.WithCancelCause(context.WithoutCancel(ctx))
	go c.run(ctx, socket)
	return c, nil
}

// LocalAddr is the local address of the first connection.
func (c *TCPClient) LocalAddr() net.Addr { return c.local }

// RemoteAddr is the address of the server.
func (c *TCPClient) RemoteAddr() net.Addr { return c.remote }

// Call implements [Client].
func (c *TCPClient) Call(ctx context.Context, call *Call) error { return c.calls.call(ctx, call) }

// Pipeline implements [Client].
func (c *TCPClient) Pipeline() Pipeline { return c.calls.pipeline() }

// Close implements [Client]. It ends the context of running callbacks, and does
// not wait for them.
func (c *TCPClient) Close() error {
	c.calls.close(ErrClosed)
	c.stop(ErrClosed)
	<-c.done
	if c.closed.Swap(true) {
		return ErrClosed
	}
	return nil
}

func (c *TCPClient) run(ctx context.Context, socket net.Conn) {
	defer close(c.done)
	outage := &redial.Outage{Timeout: cmp.Or(c.config.ReconnectTimeout, redial.DefaultTimeout)}
	limits := tcpLimits{message: c.calls.limit, calls: defaultMaxCalls, replies: newReplyMemory(defaultMaxBuffered)}
	for socket != nil {
		since := time.Now()
		err := newTCPConn(ctx, socket, limits, c.calls, c.config.Callbacks).run()
		if outage.Timeout < 0 {
			c.calls.close(err)
			return
		}
		if heard := c.calls.connectionLost(err); heard {
			outage.End()
		}
		outage.Lost(since, err)
		socket = c.reconnect(ctx, outage)
	}
}

// reconnect waits for a call to make, and returns a connection for it, or nil
// once the client is closed.
func (c *TCPClient) reconnect(ctx context.Context, outage *redial.Outage) net.Conn {
	for ctx.Err() == nil {
		if c.calls.outstanding() == 0 {
			outage.Rest()
			select {
			case <-c.calls.queued:
			case <-ctx.Done():
			}
			continue
		}
		pause, deadline, err := outage.Next()
		if err != nil {
			c.calls.failAll(fmt.Errorf("call to %v: %w", c.remote, err))
			continue
		}
		socket, err := c.attempt(ctx, pause, deadline)
		if err == nil {
			return socket
		}
		outage.Failed(err)
	}
	return nil
}

func (c *TCPClient) attempt(ctx context.Context, pause time.Duration, deadline time.Time) (net.Conn, error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	if err := backoff.Sleep(ctx, pause); err != nil {
		return nil, err
	}
	return c.dial(ctx, c.remote.String())
}

func (c *TCPClient) dial(ctx context.Context, address string) (net.Conn, error) {
	from := func(port int) (net.Conn, error) {
		var dialer net.Dialer
		if source := c.config.Source; port != 0 || source.IsValid() {
			dialer.LocalAddr = &net.TCPAddr{IP: source.AsSlice(), Zone: source.Zone(), Port: port}
		}
		return dialer.DialContext(ctx, "tcp", address)
	}
	if !c.config.ReservedPort {
		return from(0)
	}
	for _, offset := range rand.Perm(lastReserved - firstReserved + 1) {
		socket, err := from(firstReserved + offset)
		if errors.Is(err, os.ErrPermission) {
			return nil, fmt.Errorf("%w: a source port below 1024 takes root or CAP_NET_BIND_SERVICE", err)
		}
		if tcp, ok := socket.(*net.TCPConn); ok {
			// These ports are few, and an orderly close would block each for a minute.
			_ = tcp.SetLinger(0)
		}
		if !errors.Is(err, syscall.EADDRINUSE) {
			return socket, err
		}
	}
	return nil, fmt.Errorf("dial tcp %s: source ports %d to %d: %w", address, firstReserved, lastReserved, syscall.EADDRINUSE)
}
