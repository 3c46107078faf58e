package main

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithMLX5()) }

// start returns a client, and a server at an address.
func start(t *testing.T, d *rdmatest.Device, size int) (ctx context.Context, client, server *engine, address string) {
	open := func() *engine {
		device, err := uverbs.Open(d.Name)
		must.OK(t, err)
		t.Cleanup(func() { must.OK(t, device.Close()) })
		e, err := newEngine(device, make([]byte, size))
		must.OK(t, err)
		return e
	}
	client, server = open(), open()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	listener, err := rdmacm.Listen(ctx, netip.AddrPortFrom(d.Addr, 0).String(), &server.cm)
	must.OK(t, err)
	served := make(chan error)
	go func() { served <- server.serve(ctx, listener) }()
	t.Cleanup(func() {
		cancel()
		if err := <-served; !errors.Is(err, context.Canceled) {
			t.Error(err)
		}
		must.OK(t, listener.Close())
	})
	return ctx, client, server, listener.Addr().String()
}

func TestAPoolIsStripedOverTheLanes(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		ctx, client, server, address := start(t, d, 3<<20+2)
		for range 3 {
			must.OK(t, client.visit(ctx, address))
		}
		if half := client.pool.Len() / 2; !bytes.Equal(client.pool.Bytes()[:half], server.pool.Bytes()[:half]) {
			t.Error("the server's pool holds other bytes")
		}
	})
}

func TestABatchMayBeDeeperThanTheQueuesAndMustLieInThePools(t *testing.T) {
	ctx, client, server, address := start(t, rdmatest.Simulated(t), 1000)
	p, err := client.dial(ctx, address)
	must.OK(t, err)
	defer func() { must.OK(t, p.close()) }()
	var batch []transfer
	for i := range uint64(1000) {
		client.pool.Bytes()[i], batch = byte(i), append(batch, transfer{uverbs.OpWrite, i, i, 1})
	}
	if must.OK(t, p.run(ctx, batch...)); !bytes.Equal(client.pool.Bytes(), server.pool.Bytes()) {
		t.Error("the pools differ")
	}
	if err := p.run(ctx, transfer{uverbs.OpRead, 0, 1 << 63, 10}); err == nil || !strings.Contains(err.Error(), "outside") {
		t.Errorf("a transfer beyond the pool gave %v", err)
	}
}

func TestAHundredReconnectsRegisterNothing(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	ctx, client, _, address := start(t, d, 64<<10)
	again := kernel.FailSyscall(sim.RegisterMR, 1, errors.New("the pool was registered again"))
	opened := kernel.FailSyscall(sim.GetContext, 1, errors.New("a device was opened again"))
	for range 100 {
		must.OK(t, client.visit(ctx, address))
	}
	if again.Fired() || opened.Fired() {
		t.Error("a reconnect registered memory or opened a device")
	}
}
