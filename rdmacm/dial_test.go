package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/card"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/dnstest"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// dialEach is Dial for addresses in an order that no resolver has changed.
func (s *side) dialEach(ctx context.Context, port uint16, setups *int, ips ...netip.Addr) error {
	h, err := acquireHub()
	if err != nil {
		return err
	}
	d := &dialer{conn: newConn(h, Config{}), setup: func(c *Conn) (Params, error) {
		*setups++
		return s.setup(c)
	}}
	var peers []netip.AddrPort
	for _, ip := range ips {
		peers = append(peers, netip.AddrPortFrom(ip, port))
	}
	err = d.tryEach(ctx, peers)
	s.Conn = d.conn
	return err
}

func TestAnAddressThatRefusesIsPassedOver(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		if !d.Addr6.IsValid() {
			t.Skip("the device has one address")
		}
		ctx, l := must.Context(t), listenOn(t, anyPort(d.Addr), nil)
		client, server, setups := newSide(t, Params{}), newSide(t, Params{}), 0
		served := background(func() error { return server.serve(ctx, l) })
		must.OK(t, errors.Join(client.dialEach(ctx, l.Addr().Port(), &setups, d.Addr6, d.Addr), served()))
		if setups != 1 || client.RemoteAddr() != l.Addr() || client.Context().Err() != nil {
			t.Errorf("setup ran %d times, and the connection to %v has %v", setups, client.RemoteAddr(), client.Context().Err())
		}
		wantDelivery(t, server, client)
	})
}

func TestEachKindOfDeadAddressIsPassedOver(t *testing.T) {
	d := rdmatest.Simulated(t)
	plain, absent, silent := netip.MustParseAddr(sim.EthernetPeer), netip.MustParseAddr(sim.AbsentPeer), netip.MustParseAddr(sim.SilentPeer)
	l, client, server := listenOn(t, anyPort(d.Addr), nil), newSide(t, Params{}), newSide(t, Params{})
	// Each of so many gets the least share.
	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	defer cancel()
	ips := append([]netip.Addr{plain, absent, silent, d.Addr}, make([]netip.Addr, 20)...)
	served := background(func() error { return server.serve(ctx, l) })
	must.OK(t, errors.Join(client.dialEach(ctx, l.Addr().Port(), new(int), ips...), served()))
	wantDelivery(t, client, server)

	must.Explain(t, newSide(t, Params{}).dialEach(ctx, 7, new(int), absent, plain), ErrUnreachable, "next hop")
	must.Explain(t, newSide(t, Params{}).dialEach(ctx, 7, new(int), plain, d.Addr, absent), ErrRefused, "nothing listens")
}

func TestAnotherDeviceIsTriedOnlyWithUndo(t *testing.T) {
	_, d := simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{{}, {}}})
	dnstest.Resolve(t, func() []netip.Addr { return []netip.Addr{d.Addr, d.Addr.Next()} })
	l := listenOn(t, anyPort(d.Addr.Next()), nil)
	address := fmt.Sprintf("rails.test.:%d", l.Addr().Port())
	must.Explain(t, newSide(t, Params{}).dial(must.Context(t), address, nil)(), ErrRefused)

	client, server := newSide(t, Params{}), newSide(t, Params{})
	client.params.Undo = func() {
		client.Conn = nil // which stays open
		if err := client.close(); err != nil {
			t.Error(err)
		}
	}
	join(t, client, server, l, address, nil)
	if wantDelivery(t, client, server); client.Path().Device != "mlx5_1" {
		t.Errorf("the path is %+v", client.Path())
	}
}

func TestABusyPortIsNamedAlsoBesideAWildcard(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		for _, hosts := range [][2]string{{"", d.Addr.String()}, {d.Addr.String(), ""}, {"", ""}, {"0.0.0.0", "127.0.0.1"}} {
			first := listenOn(t, hosts[0]+":0", nil)
			_, err := Listen(must.Context(t), fmt.Sprintf("%s:%d", hosts[1], first.Addr().Port()), nil)
			must.Explain(t, err, syscall.EADDRINUSE, "stop the program")
			_, err = Listen(must.Context(t), fmt.Sprintf("203.0.113.9:%d", first.Addr().Port()), nil)
			must.Explain(t, err, syscall.EADDRNOTAVAIL, "not an address of this host")
		}
	})
}

func TestASenderOutlastsAPauseOfASecond(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := connectTo(t, listenOn(t, anyPort(d.Addr), nil))
		wantDelivery(t, client, server) // which uses up the receive
		client.post(t, uverbs.SendWR{Op: uverbs.OpSend, SGEs: client.message(1)})
		time.Sleep(time.Second)
		_, err := server.qp.PostRecv([]uverbs.RecvWR{{SGEs: server.message(0)}})
		must.OK(t, err)
		client.succeeds(t)
		server.succeeds(t)
	})
}

func TestConnectionsUseTheProgramsOwnDevice(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		device, err := uverbs.Open(d.Name)
		must.OK(t, err)
		t.Cleanup(func() { must.OK(t, device.Close()) })
		pd, err := device.AllocPD()
		must.OK(t, err)
		config := &Config{Device: device}
		for range 2 {
			l, client, server := listenOn(t, anyPort(d.Addr), config), newSide(t, Params{}), newSide(t, Params{})
			join(t, client, server, l, l.Addr().String(), config)
			if client.Device() != device || server.Device() != device {
				t.Error("a connection has opened the device again")
			}
			wantDelivery(t, client, server)
			must.OK(t, errors.Join(client.close(), server.close(), l.Close()))
		}
		_, err = pd.Register(make([]byte, 1), 0)
		must.OK(t, err)
	})
}

func TestAChosenDeviceIsTheOnlyOne(t *testing.T) {
	_, first := simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{{}, {}}})
	second, err := uverbs.Open("mlx5_1")
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, second.Close()) })
	ctx, config := must.Context(t), &Config{Device: second}

	// The route to this address leads over the first device.
	l, client, server := listenOn(t, anyPort(first.Addr), nil), newSide(t, Params{}), newSide(t, Params{})
	join(t, client, server, l, l.Addr().String(), config)
	if wantDelivery(t, client, server); client.Device() != second {
		t.Errorf("the path is %+v", client.Path())
	}
	must.Explain(t, newSide(t, Params{}).dial(ctx, l.Addr().String(), &Config{Device: second, Source: first.Addr})(), nil, "mlx5_0", "Config.Device is mlx5_1")
	_, err = Listen(ctx, anyPort(first.Addr), config)
	must.Explain(t, err, nil, "not an address of mlx5_1")

	l = listenOn(t, ":0", config)
	dialled := newSide(t, Params{}).dial(ctx, netip.AddrPortFrom(first.Addr, l.Addr().Port()).String(), nil)
	_, err = l.Accept(ctx)
	must.Explain(t, err, ErrRequestFailed, "mlx5_0")
	must.Explain(t, dialled(), ErrRefused)
}

func TestBothEndsAgreeOnECE(t *testing.T) {
	for name, c := range map[string]struct {
		dialler, listener sim.DeviceConfig
		want              uint32
	}{
		"alike":                {want: sim.ECE},
		"each lacks an option": {sim.DeviceConfig{LacksECE: 1}, sim.DeviceConfig{LacksECE: 4}, sim.ECE &^ 5},
		"the dialler has none": {dialler: sim.DeviceConfig{NoECE: true}},
		"the other has none":   {listener: sim.DeviceConfig{NoECE: true}},
	} {
		t.Run(name, func(t *testing.T) {
			kernel, d := simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{c.dialler, c.listener}})
			l, client, server := listenOn(t, anyPort(d.Addr.Next()), nil), newSide(t, Params{}), newSide(t, Params{})
			join(t, client, server, l, l.Addr().String(), &Config{Source: d.Addr})
			wantDelivery(t, client, server)
			if on := kernel.QPs(); on[0].ECE != c.want || on[1].ECE != c.want || client.qp.ECE().Options != c.want || server.qp.ECE().Options != c.want {
				t.Errorf("the adapters have %+v, and the ends say %x and %x; want %#x", on, client.qp.ECE(), server.qp.ECE(), c.want)
			}
		})
	}
	t.Run("real", func(t *testing.T) {
		rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
			rdmatest.Guest(t)
			client, server := connectTo(t, listenOn(t, anyPort(d.Addr), nil))
			wantDelivery(t, client, server)
			var want uverbs.ECE
			if client.Device().Driver() == "mlx5" {
				want = uverbs.ECE{Vendor: 0x15b3, Options: card.ECE}
				for _, qp := range stage.CardReport(t).QPs {
					if ours := qp.Num == client.qp.Num() || qp.Num == server.qp.Num(); ours != (qp.ECE == card.ECE) {
						t.Errorf("the card has %+v", qp)
					}
				}
			}
			if client.qp.ECE() != want || server.qp.ECE() != want {
				t.Errorf("the ends say %x and %x; want %x", client.qp.ECE(), server.qp.ECE(), want)
			}
		})
	})
}
