package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/transport/hostport"
)

// leastShare is the least time that one of a name's addresses gets.
const leastShare = 2 * time.Second

// Dial connects to HOST:PORT. ctx bounds the dial, and not the connection. It tries a
// name's addresses in turn, each for its share of the time.
//
// Once the device is known, Dial calls setup. That must make a protection
// domain and completion queues on [Conn.Device], call [Conn.CreateQP] and post
// the first receives. It runs once, and later addresses on the same device get the same
// queue pair, so the Conn's addresses and path are final only when Dial returns. Those
// on other devices are left out, unless setup returns [Params.Undo].
//
// If Dial fails after setup ran, the Conn is closed already, and the caller
// closes what setup made.
func Dial(ctx context.Context, address string, config *Config, setup func(*Conn) (Params, error)) (*Conn, error) {
	checked, err := config.checked()
	if setup == nil {
		err = errors.New("setup is nil, but must create the queue pair")
	}
	ctx, cancel := checked.bound(ctx)
	defer cancel()
	var peers []netip.AddrPort
	var h *hub
	if err == nil {
		peers, err = findPeers(ctx, address, checked.Source)
	}
	if err == nil {
		h, err = acquireHub()
	}
	if err != nil {
		return nil, &OpError{Op: "dial", Address: address, Err: err}
	}
	d := &dialer{conn: newConn(h, checked), setup: setup}
	succeeded := false
	defer func() {
		if !succeeded {
			_ = d.conn.Close() // the reason for the failure matters more
		}
	}()
	if err := d.tryEach(ctx, peers); err != nil {
		d.conn.end(err)
		return nil, &OpError{Op: "dial", Address: address, Device: d.conn.path.Device, Err: err}
	}
	succeeded = true
	return d.conn, nil
}

// findPeers returns at least one address.
func findPeers(ctx context.Context, address string, source netip.Addr) (peers []netip.AddrPort, err error) {
	host, port, err := hostport.Split(address, 0)
	switch {
	case err != nil:
		return nil, err
	case host == "" || port == 0:
		return nil, errors.New("the address needs a host and a port: write HOST:PORT")
	}
	ips, err := lookup(ctx, host)
	for _, ip := range ips {
		if !source.IsValid() || source.Is4() == ip.Is4() {
			peers = append(peers, netip.AddrPortFrom(ip, port))
		}
	}
	if err == nil && len(peers) == 0 {
		err = fmt.Errorf("the source %s and the peer differ in IP version; use IPv4 or IPv6 for both", source)
	}
	return peers, err
}

// dialer is one Dial. Each attempt has an identifier of its own, and all share the Conn.
type dialer struct {
	conn  *Conn
	setup func(*Conn) (Params, error)
	// params is what setup returned for the Conn's device, or nil.
	params *Params
}

// reach is how far an attempt came. Of several failures, the first that came furthest is told.
type reach uint8

const (
	routing reach = iota
	requesting
	// final is this side's own work, which no other address would help.
	final
)

func (d *dialer) tryEach(ctx context.Context, peers []netip.AddrPort) (told error) {
	deadline, _ := ctx.Deadline()
	var furthest reach
	for i, peer := range peers {
		share, cancel := context.WithTimeout(ctx, max(time.Until(deadline)/time.Duration(len(peers)-i), leastShare))
		reached, err := d.try(share, peer)
		cancel()
		if err == nil || reached == final {
			return err
		}
		if told == nil || reached > furthest || errors.Is(err, context.Canceled) {
			told, furthest = err, reached
		}
		if ctx.Err() != nil {
			break
		}
	}
	return told
}

func (d *dialer) try(ctx context.Context, peer netip.AddrPort) (reach, error) {
	c := d.conn
	route, err := c.findPath(ctx, peer, nil)
	for limit := c.config.MTU; err == nil; {
		if primary := &route.IbRoute[0]; limit != 0 && limit < mtuBytes(primary.Mtu) {
			if route, err = c.findPath(ctx, peer, withMTU(primary, limit)); err != nil {
				break
			}
		}
		if err = d.attach(route); err != nil {
			break
		}
		if err = d.prepare(); err != nil {
			return final, err
		}
		if err = c.request(ctx, d.params); err == nil {
			return final, c.confirm(d.params)
		}
		if limit = peerMTU(err); limit == 0 || limit >= c.path.MTU {
			return requesting, err
		}
		err = nil
	}
	return routing, err
}

// attach moves the Conn to a path, if what setup has made allows.
func (d *dialer) attach(route *abi.RdmaUcmQueryRouteResp) error {
	c := d.conn
	if d.params != nil && c.device.Index() != route.IbdevIndex {
		if d.params.Undo == nil {
			return errors.New("the path leads over another device than the one that setup has used")
		}
		c.mu.Lock()
		c.qp = nil
		c.mu.Unlock()
		d.params.Undo()
		d.params = nil
	}
	return c.step(func() error { return c.attach(route) })
}

func (d *dialer) prepare() error {
	if d.params != nil {
		return nil
	}
	params, err := d.setup(d.conn)
	if err != nil {
		return err
	}
	d.params = &params
	return d.conn.step(func() error {
		if d.conn.qp == nil {
			return errNoQP
		}
		return checkPrivateData(params.PrivateData, MaxDialData)
	})
}

// request asks the peer, and waits for its acceptance.
func (c *Conn) request(ctx context.Context, params *Params) error {
	err := c.exchange(ctx, connectResponse, func() error {
		return c.id.connect(c.connParam(params.PrivateData, params.within(c.deviceLimit())), c.qp.ECE())
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return silentPeer(err)
	}
	return err
}

// confirm follows the peer's acceptance.
func (c *Conn) confirm(params *Params) error {
	return c.step(func() error {
		c.qp.ProposeECE(c.peerECE)
		if err := c.advance(params.within(c.deviceLimit().min(c.peerLimit))); err != nil {
			return err
		}
		if err := c.id.establish(); err != nil {
			return withdrawnOr(err)
		}
		c.state = connected
		return nil
	})
}
