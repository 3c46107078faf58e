package rpcrdma_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
)

// The simulated adapter pins its rings, as a card does and rxe does not.
func TestAnIdleServerWith256ConnectionsPinsUnder64MiB(t *testing.T) {
	if testing.Short() {
		t.Skip("it makes 100,000 calls")
	}
	kernel, d := simtest.Use(t, nil)
	server := serveExactly(t, anyPort(d), newProgram(t), nil)
	ctx := testContext(t)
	for i := range 256 {
		client := dialExactly(t, server.Addr(), nil)
		newMirrorCall(heap, i, 0, 100_000, 0).roundTrip(ctx, t, client)
		pipeline := client.Pipeline()
		for range 400 {
			pipeline.Start(nullCall())
		}
		for _, call := range drain(ctx, pipeline) {
			must.OK(t, call.Err)
		}
	}
	equal(t, "the number of calls", server.Stats().Served, 256*401)

	// What the server pins is what closing it frees, if the clients hear nothing.
	kernel.OnCMEvent(func(sim.CMEvent) connectx.Fault { return connectx.Drop })
	defer kernel.OnCMEvent(nil)
	before := kernel.Usage()
	must.OK(t, server.Close())
	after := kernel.Usage()
	equal(t, "the number of queue pairs that closed", before.QPs-after.QPs, 256)
	pinned := before.PinnedBytes - after.PinnedBytes
	if t.Logf("the server pinned %.1f MiB", float64(pinned)/(1<<20)); pinned >= 64<<20 {
		t.Fail()
	}
}
