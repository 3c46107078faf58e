package rdmacm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/transport/hostport"
	"github.com/verbena-rdma/verbena/uverbs"
)

// backlog is how many requests may wait for Accept. Any more are refused.
const backlog = 1024

// Listener takes connection requests. It is safe for concurrent use.
type Listener struct {
	hub      *hub
	config   Config
	uid      uint64
	addr     netip.AddrPort
	requests chan *event
	ctx      context.Context // ends when no more requests will come
	cancel   context.CancelCauseFunc

	mu     sync.Mutex
	id     *cmID // nil while not listening
	closed bool
}

// Listen listens on HOST:PORT. With no host it listens on every device, also
// those added later, for IPv4 and IPv6. Port 0 picks a free port. RDMA ports
// are separate from TCP's. ctx bounds only the look-up of a name.
func Listen(ctx context.Context, address string, config *Config) (*Listener, error) {
	l, err := listen(ctx, address, config)
	if err != nil {
		return nil, &OpError{Op: "listen", Address: address, Err: err}
	}
	return l, nil
}

func listen(ctx context.Context, address string, config *Config) (*Listener, error) {
	checked, err := config.checked()
	if err != nil {
		return nil, err
	}
	host, port, err := hostport.Split(address, 0)
	if err != nil {
		return nil, err
	}
	ips, err := lookup(ctx, cmp.Or(host, "::"))
	if err != nil {
		return nil, err
	}
	h, err := acquireHub()
	if err != nil {
		return nil, err
	}
	l := &Listener{hub: h, config: checked, requests: make(chan *event, backlog)}
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	if l.uid, err = h.register(l); err == nil {
		err = l.openAny(ips, port)
	}
	if err != nil {
		_ = l.Close() // the reason for the failure matters more
		return nil, err
	}
	return l, nil
}

// openAny listens on the first of ips that allows it.
func (l *Listener) openAny(ips []netip.Addr, port uint16) (first error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, ip := range ips {
		bound, err := l.open(netip.AddrPortFrom(ip, port))
		if err == nil {
			l.addr = netip.AddrPortFrom(ip, bound)
			return nil
		}
		first = cmp.Or(first, err)
	}
	return first
}

// open sets l.id to a listening identifier, and returns its port.
func (l *Listener) open(local netip.AddrPort) (port uint16, err error) {
	id, err := l.hub.channel.createID(l.uid)
	if err != nil {
		return 0, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(explainBind(l.hub.kernel, local, err), id.destroy())
		}
	}()
	if local.Addr() == netip.IPv6Unspecified() {
		if err := setOption(id, abi.RDMA_OPTION_ID_AFONLY, int32(0)); err != nil {
			return 0, err
		}
	}
	if err := id.bind(local); err != nil {
		return 0, err
	}
	route, err := id.queryRoute()
	if err != nil {
		return 0, err
	}
	if own := l.config.Device; own != nil && route.NodeGuid != 0 && route.IbdevIndex != own.Index() {
		return 0, fmt.Errorf("%s is not an address of %s, which is Config.Device", local.Addr(), own.Name())
	}
	if err := id.listen(); err != nil {
		return 0, err
	}
	l.id = &id
	return abi.DecodeSockaddr(route.SrcAddr).Port(), nil
}

// shut destroys l.id, if there is one.
func (l *Listener) shut() error {
	id := l.id
	if id == nil {
		return nil
	}
	l.id = nil
	return id.destroy()
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Accept waits for a request. The caller answers it with [Conn.CreateQP] and
// [Conn.Accept], or with [Conn.Reject], and closes it either way. Unless it is
// ctx's or matches [ErrRequestFailed], an error is final.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	var err error
	select {
	case request := <-l.requests:
		var c *Conn
		if c, err = l.take(request); err == nil {
			return c, nil
		}
	case <-l.ctx.Done():
		err = context.Cause(l.ctx)
	case <-ctx.Done():
		err = ctx.Err()
	}
	return nil, &OpError{Op: "accept", Address: l.addr.String(), Err: err}
}

func (l *Listener) take(request *event) (*Conn, error) {
	l.mu.Lock()
	if l.ctx.Err() != nil {
		l.hub.refuse(request)
		l.mu.Unlock()
		return nil, context.Cause(l.ctx)
	}
	l.hub.retain()
	l.mu.Unlock()

	c := newConn(l.hub, l.config)
	c.id, c.hasID, c.state = cmID{l.hub.channel, request.id}, true, requested
	c.learnPeer(request)
	err := c.step(func() (err error) {
		if c.uid, err = l.hub.register(c); err != nil {
			return err
		}
		route, err := c.id.queryRoute()
		if err != nil {
			return err
		}
		return c.attach(route)
	})
	if err == nil {
		err = c.refuseLargerMTU()
	}
	if err != nil {
		_ = c.Close() // the reason for the failure matters more
		return nil, fmt.Errorf("%w: %w", ErrRequestFailed, err)
	}
	return c, nil
}

func (l *Listener) handle(e *event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case e.kind == connectRequest:
		if l.ctx.Err() != nil || len(l.requests) == backlog || !l.admits(e) {
			l.hub.refuse(e)
			return
		}
		l.requests <- e
	case e.kind == deviceRemoval:
		l.end(uverbs.ErrDeviceRemoved)
	case e.kind == addrChange && l.ctx.Err() == nil:
		// The identifier is tied to the port that the address has left.
		err := l.shut()
		if err == nil {
			_, err = l.open(l.addr)
		}
		if err != nil {
			l.end(fmt.Errorf("%w: %w", ErrAddrChanged, err))
		}
	}
}

// admits keeps other hosts from a listener on a loopback address, which the
// kernel treats like one on every address.
func (l *Listener) admits(request *event) bool {
	if !l.addr.Addr().IsLoopback() {
		return true
	}
	route, err := cmID{l.hub.channel, request.id}.queryRoute()
	return err == nil && route.IbRoute[0].Sgid == route.IbRoute[0].Dgid
}

func (l *Listener) end(cause error) { l.cancel(cause) }

// Close stops listening, and refuses the requests that Accept has not returned.
// Those that it has returned live on. A second Close does nothing.
func (l *Listener) Close() error {
	l.mu.Lock()
	if l.closed {
		l.mu.Unlock()
		return nil
	}
	l.closed = true
	l.end(uverbs.ErrClosed)
	err := l.shut()
	for drained := false; !drained; {
		select {
		case request := <-l.requests:
			l.hub.refuse(request)
		default:
			drained = true
		}
	}
	l.mu.Unlock()
	l.hub.unregister(l.uid)
	if err = errors.Join(err, l.hub.release()); err != nil {
		return &OpError{Op: "close", Address: l.addr.String(), Err: err}
	}
	return nil
}
