//go:build linux

package rdmacm

import (
	"context"
	"errors"
	"net/netip"
	"runtime"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestDeletingTheDeviceEndsItsConnections(t *testing.T) {
	for _, order := range []stage.Order{stage.UverbsFirst, stage.CMFirst} {
		t.Run(string(order)+" first", func(t *testing.T) {
			other := rdmatest.Guest(t)
			if order == stage.CMFirst {
				stage.ReloadModules(t, order)
			}
			d, ctx := stage.SpareDevice(t), must.Context(t)
			bystander, itsPeer := connectTo(t, listenOn(t, anyPort(other.Addr), nil))
			l := listenOn(t, anyPort(d.Addr), nil)
			client, server := connectTo(t, l)
			caller, request := newSide(t, Params{}), newSide(t, Params{})
			dialled := caller.dial(ctx, l.Addr().String(), nil)
			must.OK(t, request.take(ctx, l))

			deleted := background(func() error { return stage.Delete(d) })
			// The first end to notice tells its peer, which may then see a disconnect.
			var causes error
			for _, s := range []*side{client, server, request} {
				wantEnd(t, s.Conn, nil)
				causes = errors.Join(causes, context.Cause(s.Context()))
				must.OK(t, s.close())
			}
			must.Explain(t, causes, uverbs.ErrDeviceRemoved)
			must.Explain(t, dialled(), nil)
			must.OK(t, errors.Join(caller.close(), deleted()))
			_, err := l.Accept(ctx)
			must.Explain(t, err, uverbs.ErrDeviceRemoved)
			wantDelivery(t, bystander, itsPeer)

			must.OK(t, stage.Add(d))
			client, server = connectTo(t, listenOn(t, anyPort(d.Addr), nil))
			wantDelivery(t, client, server)
		})
	}
}

func TestIdleListenerLetsTheDeviceGo(t *testing.T) {
	d := stage.SpareDevice(t)
	l := listenOn(t, ":0", nil)
	for range 2 {
		client, server := newSide(t, Params{}), newSide(t, Params{})
		join(t, client, server, l, netip.AddrPortFrom(d.Addr, l.Addr().Port()).String(), nil)
		must.OK(t, errors.Join(client.close(), server.close()))
		must.OK(t, errors.Join(stage.Delete(d), stage.Add(d)))
	}
}

func TestAddressWithoutADevice(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
		rdmatest.Guest(t)
		plain := &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: "plain0"}}
		address, err := netlink.ParseAddr("203.0.113.129/25")
		must.OK(t, errors.Join(err, netlink.LinkAdd(plain)))
		defer func() { must.OK(t, netlink.LinkDel(plain)) }()
		must.OK(t, errors.Join(netlink.AddrAdd(plain, address), netlink.LinkSetUp(plain)))

		ctx := must.Context(t)
		must.Explain(t, newSide(t, Params{}).dial(ctx, "203.0.113.130:7", nil)(), uverbs.ErrNoDevice, "from 203.0.113.129 on plain0", "rxe add plain0")
		must.Explain(t, newSide(t, Params{}).dial(ctx, "[2001:db8:ffff::1]:7", nil)(), ErrUnreachable, "no route")
		_, err = Listen(ctx, "203.0.113.129:0", nil)
		must.Explain(t, err, uverbs.ErrNoDevice, "local address 203.0.113.129")
	})
}

func TestSourcePicksTheDevice(t *testing.T) {
	near, far := rdmatest.Veth(t)
	l := listenOn(t, anyPort(far.Addr), nil)
	client, server := newSide(t, Params{}), newSide(t, Params{})
	join(t, client, server, l, l.Addr().String(), &Config{Source: near.Addr})
	if client.Path().Device != near.Name || server.Path().Device != far.Name {
		t.Errorf("the client is on %+v, and the server on %+v", client.Path(), server.Path())
	}
	wantDelivery(t, client, server)
}

func TestLoopbackListenerRefusesOtherPorts(t *testing.T) {
	near, far := rdmatest.Veth(t)
	l := listenOn(t, "127.0.0.1:0", nil)
	address := netip.AddrPortFrom(far.Addr, l.Addr().Port()).String()
	must.Explain(t, newSide(t, Params{}).dial(must.Context(t), address, &Config{Source: near.Addr})(), ErrRefused)
	join(t, newSide(t, Params{}), newSide(t, Params{}), l, address, &Config{Source: far.Addr})
}

func TestKernelRefusesChangedCredentials(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Guest(t)
		l := listenOn(t, anyPort(d.Addr), nil)
		ctx, client := must.Context(t), newSide(t, Params{})
		err := background(func() error {
			runtime.LockOSThread() // for good, so that the changed thread ends
			if err := unix.Setfsuid(rdmatest.Nobody); err != nil {
				return err
			}
			_, err := Dial(ctx, l.Addr().String(), nil, client.setup)
			return err
		})()
		must.Explain(t, err, unix.EACCES, "drop privileges before")
	})
}
