package rdmacm

import (
	"context"
	"errors"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// findPath begins an attempt to dial. The kernel looks the path up, unless it is given.
func (c *Conn) findPath(ctx context.Context, peer netip.AddrPort, given *abi.IbPathRecData) (route *abi.RdmaUcmQueryRouteResp, err error) {
	source := c.config.sourceFor(peer.Addr())
	if err := c.step(func() error { return c.renewID(source) }); err != nil {
		return nil, err
	}
	err = c.exchange(ctx, addrResolved, func() error { return c.id.resolveAddress(peer) })
	if err == nil {
		err = c.exchange(ctx, routeResolved, func() error {
			if given != nil {
				return setOptionAt(c.id, abi.RDMA_OPTION_IB, abi.RDMA_OPTION_IB_PATH, *given)
			}
			return c.id.resolveRoute()
		})
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return nil, silentPeer(err)
	case err != nil:
		return nil, explainResolve(c.hub.kernel, source, peer.Addr(), err)
	}
	err = c.step(func() (err error) {
		route, err = c.id.queryRoute()
		return err
	})
	return route, err
}

// sourceFor returns the address to dial from, or none to leave that to the route. A
// chosen device may share a subnet with others, and the route then names only one.
func (c *Config) sourceFor(peer netip.Addr) netip.Addr {
	if c.Source.IsValid() || c.Device == nil {
		return c.Source
	}
	if _, err := c.Device.GIDFor(peer); err == nil {
		return netip.Addr{}
	}
	addrs, _ := c.Device.Addrs(0) // with none, the route shows what is wrong
	for _, a := range addrs {
		if a.Addr.Is4() == peer.Is4() && !a.Addr.IsLinkLocalUnicast() {
			return a.Addr
		}
	}
	return netip.Addr{}
}

// renewID forgets any earlier attempt, and makes an identifier for the next.
func (c *Conn) renewID(source netip.Addr) (err error) {
	if err := c.dropID(); err != nil {
		return err
	}
	c.state, c.awaited = dialling, noEvent
	c.learnPeer(new(event))
	c.progress, c.failed = make(chan struct{}, 1), make(chan error, 1)
	if c.uid, err = c.hub.register(c); err != nil {
		return err
	}
	if c.id, err = c.hub.channel.createID(c.uid); err != nil {
		return err
	}
	c.hasID = true
	return c.applyConfig(source)
}

// applyConfig sets what goes into the path, and so reaches the peer too.
func (c *Conn) applyConfig(source netip.Addr) error {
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
	if !source.IsValid() {
		return nil
	}
	local := netip.AddrPortFrom(source, 0)
	return explainBind(c.hub.kernel, local, c.id.bind(local))
}
