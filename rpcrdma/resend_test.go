package rpcrdma_test

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/dnstest"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func TestAReconnectStaysWithItsServer(t *testing.T) {
	_, d := simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{{}, {}}})
	// The name stands for each server in turn, as that of a cluster does.
	var asked atomic.Uint32
	dnstest.Resolve(t, func() []netip.Addr { return []netip.Addr{d.Addr, d.Addr.Next()}[1-asked.Add(1)%2:][:1] })
	first := serveAt(t, d.Addr.String(), newProgram(t), rpcrdma.ServerConfig{IdleTimeout: 50 * time.Millisecond})
	second := serveAt(t, d.Addr.Next().String(), newProgram(t), rpcrdma.ServerConfig{})
	client, err := rpcrdma.Dial(testContext(t), "cluster.test.", nil)
	must.OK(t, err)
	defer client.Close()
	call := nullCall()
	call.Idempotent = true
	must.OK(t, client.Call(testContext(t), call))
	must.Eventually(t, "the connection has ended", func() bool { return client.Stats().Disconnects > 0 })
	must.OK(t, client.Call(testContext(t), call))
	if first.Stats().Connections < 2 || second.Stats().Connections > 0 {
		t.Errorf("the servers had %d and %d connections", first.Stats().Connections, second.Stats().Connections)
	}
}

func TestADialGoesOnToAnAddressOnAnotherDevice(t *testing.T) {
	_, d := simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{{}, {}}})
	dnstest.Resolve(t, func() []netip.Addr { return []netip.Addr{d.Addr, d.Addr.Next()} })
	serveAt(t, d.Addr.Next().String(), newProgram(t), rpcrdma.ServerConfig{})
	client, err := rpcrdma.Dial(testContext(t), "cluster.test.", nil)
	must.OK(t, err)
	defer client.Close()
	newMirrorCall(heap, 1, 0, 100_000, 0).roundTrip(testContext(t), t, client)
	equal(t, "the device", client.Terms().Path.Device, "mlx5_1")
}

func TestACachedCallOutlivesItsConnectionButNotItsServer(t *testing.T) {
	d, events := rdmatest.Simulated(t), new(journal)
	entered, release, ended := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	server := serve(t, d, oncrpc.CacheReplies(oncrpc.HandlerFunc(func(ctx context.Context, _ *oncrpc.Request, _ *oncrpc.Reply) error {
		entered <- struct{}{}
		select {
		case <-release:
		case <-ctx.Done():
		}
		ended <- ctx.Err()
		return ctx.Err()
	}), nil), rpcrdma.ServerConfig{Trace: events.trace})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
	call := &oncrpc.Call{Idempotent: true}
	answered := start(testContext(t), client, call)
	receive(t, entered)
	d.BreakConnections(t)
	must.Eventually(t, "the call has come again", func() bool { return len(events.of(rpcrdma.CallReceived)) == 2 })
	release <- struct{}{}
	must.OK(t, receive(t, ended))
	must.OK(t, receive(t, answered))
	equal(t, "whether it was resent", call.Resent, true)

	call.Idempotent = false
	answered = start(testContext(t), client, call)
	receive(t, entered)
	d.BreakConnections(t)
	must.Match(t, receive(t, answered), oncrpc.ErrOutcomeUnknown)
	equal(t, "whether it was resent", call.Resent, false)
	must.OK(t, server.Close())
	must.Match(t, receive(t, ended), context.Canceled)
}
