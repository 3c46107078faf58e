package rpcrdma_test

import (
	"context"
	"math"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func TestOnlyTheReplyToACallGrantsCredits(t *testing.T) {
	client, server := listen(t, rdmatest.Simulated(t)).connect(rpcrdma.ClientConfig{Callbacks: newProgram(t)})
	pipeline := client.Pipeline()
	for range 100 {
		pipeline.Start(nullCall())
	}
	first := server.receive()
	server.send(replyTo(message{Header: wire.Header{XID: first.XID + 1}}, math.MaxUint32))
	// A second call would come before the reply to one of these.
	for range 2 {
		server.exchange(wire.Header{XID: first.XID, Credits: math.MaxUint32}, rpcCall(first.XID, procNull, nil))
	}
	equal(t, "the number of messages dropped", client.Stats().Dropped, 1)
	pipeline.Cancel(nil)
	for _, call := range drain(server.ctx, pipeline) {
		must.Match(t, call.Err, context.Canceled)
	}
}

func TestSaturatingBothDirectionsFindsAReceiveForEveryMessage(t *testing.T) {
	b := newBench(t, rpcrdma.ClientConfig{Callbacks: newProgram(t)})
	ctx := testContext(t)
	start(ctx, b.client, &newMirrorCall(heap, 0, 0).gated().Call)
	peer := receive(t, b.program.entered)
	var callers sync.WaitGroup
	call := func(to func(context.Context, *oncrpc.Call) error) {
		callers.Go(func() {
			for range 10 {
				if err := to(ctx, nullCall()); err != nil {
					t.Error(err)
				}
			}
		})
	}
	for i := range 300 {
		if call(b.client.Call); i%10 == 0 {
			call(peer.Call)
		}
	}
	callers.Wait()
	equal(t, "the number of disconnects", b.client.Stats().Disconnects, 0)
	b.neverBroke(t, connectx.ReceiverNotReady)
}
