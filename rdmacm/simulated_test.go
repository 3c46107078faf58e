package rdmacm

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestInfiniBand(t *testing.T) {
	simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{{InfiniBand: true}}})
	client, server := connectTo(t, listenOn(t, "192.0.2.1:0", nil))
	if path := client.attr(t).Path; path.LID == 0 || !client.Path().GID.Is6() {
		t.Errorf("the queue pair has %+v, and the connection %+v", path, client.Path())
	}
	wantDelivery(t, client, server)
}

func TestDeviceThatWillNotOpenFailsOnlyItsRequests(t *testing.T) {
	simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{{}, {OpenError: syscall.EPERM}}})
	ctx, l := must.Context(t), listenOn(t, ":0", nil)
	given, withheld := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	dialled := newSide(t, Params{}).dial(ctx, netip.AddrPortFrom(withheld, l.Addr().Port()).String(), &Config{Source: given})
	_, err := l.Accept(ctx)
	must.Explain(t, err, ErrRequestFailed, "mlx5_1", "device plugin")
	must.Explain(t, dialled(), ErrRefused)
	join(t, newSide(t, Params{}), newSide(t, Params{}), l, netip.AddrPortFrom(given, l.Addr().Port()).String(), nil)
}

func TestEveryWayOfLosingTheDevice(t *testing.T) {
	for name, lose := range map[string]func(*sim.Kernel, string){
		"unplugged": (*sim.Kernel).RemoveDevice,
		"silent":    (*sim.Kernel).HideDevice,
		"failed":    func(k *sim.Kernel, name string) { k.RaisePortEvent(name, sim.EventDeviceFatal) },
	} {
		t.Run(name, func(t *testing.T) {
			kernel, d := simtest.Use(t, nil)
			client, server := connectTo(t, listenOn(t, anyPort(d.Addr), nil))
			lose(kernel, d.Name)
			wantEnd(t, client.Conn, nil)
			wantEnd(t, server.Conn, nil)
			must.Explain(t, errors.Join(context.Cause(client.Context()), context.Cause(server.Context())), uverbs.ErrDeviceRemoved)
		})
	}
}
