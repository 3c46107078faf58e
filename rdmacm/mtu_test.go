package rdmacm

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// wantMTU also moves several packets each way.
func wantMTU(t *testing.T, client, server *side, mtu int) {
	t.Helper()
	if client.Path().MTU != mtu || server.Path().MTU != mtu || client.attr(t).PathMTU != mtu || server.attr(t).PathMTU != mtu {
		t.Errorf("the paths are %+v and %+v; want an MTU of %d", client.Path(), server.Path(), mtu)
	}
	const size = 10_000
	near, err := client.pd.Register(make([]byte, 2*size), uverbs.LocalWrite)
	must.OK(t, err)
	far, err := server.pd.Register(make([]byte, size), uverbs.RemoteRead|uverbs.RemoteWrite)
	must.OK(t, err)
	defer func() { must.OK(t, errors.Join(near.Close(), far.Close())) }()
	_, _ = rand.Read(near.Bytes()[:size])
	for i, op := range []uverbs.Opcode{uverbs.OpWrite, uverbs.OpRead} {
		client.post(t, uverbs.SendWR{Op: op, SGEs: []uverbs.SGE{near.SGEAt(uint64(i*size), size)}, RemoteAddr: far.Addr(), RKey: far.RKey()})
		client.succeeds(t)
	}
	if !bytes.Equal(near.Bytes()[:size], near.Bytes()[size:]) {
		t.Error("other bytes came back")
	}
}

func joinUnequal(t *testing.T, jumbo, plain *rdmatest.Device) {
	ctx, l := must.Context(t), listenOn(t, anyPort(plain.Addr), nil)
	client, server := newSide(t, Params{}), newSide(t, Params{})
	dialled := client.dial(ctx, l.Addr().String(), &Config{Source: jumbo.Addr, TOS: 104})
	_, err := l.Accept(ctx)
	must.Explain(t, err, ErrRequestFailed, "MTU of 4096", "has 1024")
	must.OK(t, errors.Join(server.serve(ctx, l), dialled()))
	wantMTU(t, client, server, 1024)
	if class := server.attr(t).Path.TrafficClass; class != 104 {
		t.Errorf("the traffic class has become %d", class)
	}

	l, client, server = listenOn(t, anyPort(jumbo.Addr), nil), newSide(t, Params{}), newSide(t, Params{})
	join(t, client, server, l, l.Addr().String(), &Config{Source: plain.Addr})
	wantMTU(t, client, server, 1024)
}

func TestEndsWithDifferentMTUsTakeTheSmaller(t *testing.T) {
	t.Run("sim", func(t *testing.T) {
		_, jumbo := simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{{MTU: 4096}, {MTU: 1024}}})
		joinUnequal(t, jumbo, &rdmatest.Device{Addr: jumbo.Addr.Next()})
	})
	t.Run("rxe", func(t *testing.T) {
		jumbo, plain := rdmatest.Veth(t)
		stage.IP(t, "link", "set", jumbo.Netdev, "mtu", "9000")
		stage.IP(t, "link", "set", plain.Netdev, "mtu", "1500")
		joinUnequal(t, jumbo, plain)
	})
}

func TestADialCanLowerTheMTU(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		for _, ip := range []netip.Addr{d.Addr, cmp.Or(d.Addr6, d.Addr)} {
			l, client, server := listenOn(t, anyPort(ip), nil), newSide(t, Params{}), newSide(t, Params{})
			join(t, client, server, l, l.Addr().String(), &Config{MTU: 512})
			wantMTU(t, client, server, 512)
		}
		must.Explain(t, newSide(t, Params{}).dial(must.Context(t), "192.0.2.1:7", &Config{MTU: 1500})(), nil, "1500 bytes hold 1024")
	})
}
