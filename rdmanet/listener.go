package rdmanet

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmanet/internal/rsocket"
)

// listener answers each request on a goroutine of its own, so a slow peer delays no other.
type listener struct {
	config Config
	cm     *rdmacm.Listener
	addr   net.Addr
	ctx    context.Context // ends with Close, or when the address is lost
	stop   context.CancelCauseFunc
	closed atomic.Bool

	handshakes sync.WaitGroup
	ready      chan *Conn
	open       atomic.Int64
	growth     *quota.Pool
	loggedAt   atomic.Int64 // the second of the last warning
}

// Listen listens on HOST:PORT. With no host it takes every RDMA device, and port 0 picks a
// free one. RDMA ports are separate from TCP's. ctx bounds only the look-up of a name.
//
// Accept returns a [*Conn]. A request that is refused, as for a limit, is logged through
// [slog], at most once a second.
func Listen(ctx context.Context, address string, config *Config) (net.Listener, error) {
	settings, err := config.withDefaults()
	if err != nil {
		return nil, opError("listen", nil, err)
	}
	cm, err := rdmacm.Listen(ctx, address, &settings.CM)
	if err != nil {
		return nil, opError("listen", nil, err)
	}
	growth := settings.MaxPinned / growthShare
	l := &listener{config: settings, cm: cm, addr: net.TCPAddrFromAddrPort(cm.Addr()), ready: make(chan *Conn), growth: quota.NewPool(growth, growth)}
	l.ctx, l.stop = context.WithCancelCause(context.Background())
	l.handshakes.Go(l.takeRequests)
	return l, nil
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.ready:
		return c, nil
	case <-l.ctx.Done():
		return nil, opError("accept", l.addr, context.Cause(l.ctx))
	}
}

// Close resets the connections that Accept has not returned, and leaves the others alone.
func (l *listener) Close() error {
	if l.closed.Swap(true) {
		return opError("close", l.addr, net.ErrClosed)
	}
	l.stop(net.ErrClosed)
	err := l.cm.Close()
	l.handshakes.Wait()
	if err != nil {
		return opError("close", l.addr, err)
	}
	return nil
}

func (l *listener) takeRequests() {
	for {
		cm, err := l.cm.Accept(l.ctx)
		switch {
		case errors.Is(err, rdmacm.ErrRequestFailed):
			l.warn(err)
		case err != nil:
			l.stop(err)
			return
		default:
			if err := l.countIn(); err != nil {
				l.refuse(cm, err)
			} else {
				l.handshakes.Go(func() { l.answer(cm) })
			}
		}
	}
}

// countIn is called by one goroutine.
func (l *listener) countIn() error {
	switch open := l.open.Load(); {
	case open >= int64(l.config.MaxConnections):
		return fmt.Errorf("the listener has its MaxConnections of %d", open)
	case open >= l.config.connectionsThatFit():
		return fmt.Errorf("the listener has the %d connections that its MaxPinned holds", open)
	}
	l.open.Add(1)
	return nil
}

func (l *listener) countOut() { l.open.Add(-1) }

func (l *listener) answer(cm *rdmacm.Conn) {
	c := &Conn{cm: cm, onClose: l.countOut}
	if err := l.handshake(c); err != nil {
		err = errors.Join(err, c.free())
		l.countOut()
		l.refuse(cm, err)
		return
	}
	select {
	case l.ready <- c:
	case <-l.ctx.Done():
		c.reset()
	}
}

func (l *listener) handshake(c *Conn) error {
	peer, err := rsocket.ParseHello(c.cm.Peer().PrivateData)
	if err != nil {
		return err
	}
	params, err := c.prepare(&l.config, l.growth.Open(nil))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(l.ctx, l.config.HandshakeTimeout)
	defer cancel()
	if err := c.cm.Accept(ctx, params); err != nil {
		return err
	}
	c.start(peer, &l.config)
	return nil
}

func (l *listener) refuse(cm *rdmacm.Conn, cause error) {
	l.warn(cause, "peer", cm.RemoteAddr())
	_ = cm.Close() // it may fail because the peer has gone, which is just as good
}

func (l *listener) warn(cause error, attrs ...any) {
	if now := time.Now().Unix(); l.ctx.Err() == nil && l.loggedAt.Swap(now) != now {
		slog.Warn("rdmanet: a connection was refused", append(attrs, "listener", l.addr, "cause", cause)...)
	}
}
