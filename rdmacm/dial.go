package rdmacm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/hostport"
	"github.com/verbena-rdma/verbena/uverbs"
)

// Dial connects to HOST:PORT. ctx bounds the dial, and not the connection.
//
// Once the device is known, Dial calls setup. That must make a protection
// domain and completion queues on [Conn.Device], call [Conn.CreateQP] and post
// the first receives. It runs at most once: of a name's addresses, Dial takes
// the first that an RDMA device has a route to.
//
// If Dial fails after setup ran, the Conn is closed already, and the caller
// closes what setup made.
func Dial(ctx context.Context, address string, config *Config, setup func(*Conn) (Params, error)) (*Conn, error) {
	checked, err := config.checked()
	if setup == nil {
		err = errors.New("setup is nil, but must create the queue pair")
	}
	if err != nil {
		return nil, &OpError{Op: "dial", Address: address, Err: err}
	}
	ctx, cancel := checked.bound(ctx)
	defer cancel()
	c, err := resolveAny(ctx, address, checked)
	if err != nil {
		return nil, &OpError{Op: "dial", Address: address, Err: err}
	}
	succeeded := false
	defer func() {
		if !succeeded {
			_ = c.Close() // the reason for the failure matters more
		}
	}()
	params, err := setup(c)
	if err == nil {
		err = c.connect(ctx, params)
	}
	if err != nil {
		return nil, &OpError{Op: "dial", Address: address, Device: c.path.Device, Err: err}
	}
	succeeded = true
	return c, nil
}

// resolveAny returns a Conn that has a path, or the failure of the first address.
func resolveAny(ctx context.Context, address string, config Config) (*Conn, error) {
	host, port, err := hostport.Split(address, 0)
	switch {
	case err != nil:
		return nil, err
	case host == "" || port == 0:
		return nil, errors.New("the address needs a host and a port: write HOST:PORT")
	}
	ips, err := lookup(ctx, host)
	if err != nil {
		return nil, err
	}
	return resolveFirst(ctx, ips, port, config)
}

func resolveFirst(ctx context.Context, ips []netip.Addr, port uint16, config Config) (*Conn, error) {
	h, err := acquireHub()
	if err != nil {
		return nil, err
	}
	defer func() { _ = h.release() }() // closes the hub only after a failure
	var first error
	for _, ip := range ips {
		if config.Source.IsValid() && config.Source.Is4() != ip.Is4() {
			continue
		}
		if ctx.Err() != nil {
			return nil, cmp.Or(first, ctx.Err())
		}
		c, err := resolve(ctx, h, netip.AddrPortFrom(ip, port), config)
		if err == nil {
			return c, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, cmp.Or(first, fmt.Errorf("the source %s and the peer differ in IP version; use IPv4 or IPv6 for both", config.Source))
}

func resolve(ctx context.Context, h *hub, peer netip.AddrPort, config Config) (*Conn, error) {
	c := newConn(h, config)
	err := c.step(func() (err error) {
		if c.uid, err = h.register(c); err == nil {
			c.id, err = h.channel.createID(c.uid)
		}
		return err
	})
	if err != nil {
		h.unregister(c.uid)
		return nil, err
	}
	h.retain()
	if err := c.findPath(ctx, peer); err != nil {
		_ = c.Close() // the reason for the failure matters more
		return nil, err
	}
	return c, nil
}

func (c *Conn) findPath(ctx context.Context, peer netip.AddrPort) error {
	if err := c.step(c.applyConfig); err != nil {
		return err
	}
	err := c.exchange(ctx, addrResolved, func() error { return c.id.resolveAddress(peer) })
	if err == nil {
		err = c.exchange(ctx, routeResolved, func() error { return c.id.resolveRoute() })
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return silentPeer(err)
	case err != nil:
		return explainResolve(c.hub.kernel, c.config.Source, peer.Addr(), err)
	}
	return c.step(c.attach)
}

// applyConfig sets what goes into the path, and so reaches the peer too.
func (c *Conn) applyConfig() error {
	if c.config.TOS != 0 {
		if err := setOption(c.id, abi.RDMA_OPTION_ID_TOS, c.config.TOS); err != nil {
			return err
		}
	}
	if c.config.AckTimeout != 0 {
		if err := setOption(c.id, abi.RDMA_OPTION_ID_ACK_TIMEOUT, c.config.ackTimeoutCode()); err != nil {
			return err
		}
	}
	if !c.config.Source.IsValid() {
		return nil
	}
	source := netip.AddrPortFrom(c.config.Source, 0)
	return explainBind(c.hub.kernel, source, c.id.bind(source))
}

func (c *Conn) connect(ctx context.Context, params Params) error {
	if err := checkPrivateData(params.PrivateData, MaxDialData); err != nil {
		return err
	}
	offered := params.within(c.deviceLimit())
	err := c.exchange(ctx, connectResponse, func() error {
		if c.qp == nil {
			return errNoQP
		}
		return c.id.connect(c.connParam(params.PrivateData, offered))
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return silentPeer(err)
	}
	if err != nil {
		return err
	}
	return c.step(func() error {
		// INIT comes again, because only now does the kernel grant the peer its rights.
		agreed := params.within(offered.min(c.peerLimit))
		if err := c.advance(agreed, uverbs.StateInit, uverbs.StateRTR, uverbs.StateRTS); err != nil {
			return err
		}
		if err := c.id.establish(); err != nil {
			return withdrawnOr(err)
		}
		c.state = connected
		return nil
	})
}
