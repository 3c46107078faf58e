package rpcrdma_test

import (
	"context"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func TestLockedMemoryThatComesWhileTheRingIsFullIsNotMissed(t *testing.T) {
	kernel, d := simtest.Use(t, &sim.Config{LockLimit: usualLockLimit})
	client, server := listen(t, d).connect(rpcrdma.ClientConfig{Strategy: frwr.PerCall, Callbacks: newProgram(t)})
	server.warmUp(client, 8)
	first := start(server.ctx, client, readCall(make([]byte, 4<<20)))
	holding := server.receive()
	second := start(server.ctx, client, readCall(make([]byte, 4<<20)))
	must.Eventually(t, "the second call waits for memory", func() bool { return client.Stats().MemoryStalls == 1 })

	// Replies to callbacks fill the client's ring.
	kernel.Inject(connectx.HoldCompletion, connectx.Match{Op: connectx.OpSend, QP: kernel.QPs()[0].Num})
	for xid := range uint32(8) {
		server.exchange(wire.Header{XID: xid}, rpcCall(xid, procRaw, make([]byte, 3600)))
	}
	server.send(replyPlacing(holding, 0))
	must.OK(t, receive(t, first))
	equal(t, "the number of keys made while the ring is full", client.Stats().Registrations, 1)
	kernel.Release()
	server.send(replyPlacing(server.receive(), 0))
	must.OK(t, receive(t, second))
}

func TestAnXIDThatComesRoundSkipsTheCallsInFlight(t *testing.T) {
	client, server := listen(t, rdmatest.Simulated(t)).connect(rpcrdma.ClientConfig{})
	server.warmUp(client, 8)
	slow, fresh := nullCall(), nullCall()
	slowEnded := start(server.ctx, client, slow)
	old := server.receive()
	client.SetNextXID(old.XID)
	freshEnded := start(server.ctx, client, fresh)
	next := server.receive()
	server.send(replyTo(old, 8, 1))
	server.send(replyTo(next, 8, 2))
	must.OK(t, receive(t, slowEnded))
	must.OK(t, receive(t, freshEnded))
	equal(t, "the results", [2]uint32{slow.Results.Uint32(), fresh.Results.Uint32()}, [2]uint32{1, 2})
}

func TestACallbackThatWasGivenUpDoesNotKeepAnIdleConnection(t *testing.T) {
	p := newProgram(t)
	server := serve(t, rdmatest.Simulated(t), p, rpcrdma.ServerConfig{IdleTimeout: 200 * time.Millisecond})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{}) // it drops callbacks
	call := newMirrorCall(heap, 0, 0).gated()
	call.Idempotent = true
	ended := start(testContext(t), client, &call.Call)
	ctx, cancel := context.WithCancel(testContext(t))
	peer, callback := receive(t, p.entered), make(chan error, 1)
	go func() { callback <- peer.Call(ctx, nullCall()) }()
	must.Eventually(t, "the callback is dropped", func() bool { return client.Stats().Dropped == 1 })
	cancel()
	must.Match(t, receive(t, callback), oncrpc.ErrOutcomeUnknown)
	before := client.Stats().Disconnects
	p.open()
	must.OK(t, receive(t, ended))
	must.Eventually(t, "the idle client is disconnected", func() bool { return client.Stats().Disconnects > before })
}
