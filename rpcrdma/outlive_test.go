package rpcrdma_test

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"weak"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func TestACallThatFindsTheDeviceGoneWaitsForTheNextConnection(t *testing.T) {
	for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
		t.Run(strategy.String(), func(t *testing.T) {
			kernel, d := simtest.Use(t, nil)
			server := serveAt(t, ":0", newProgram(t), rpcrdma.ServerConfig{})
			client, err := rpcrdma.Dial(testContext(t), fmt.Sprint(d.Addr, ":", server.Addr().Port()), &rpcrdma.ClientConfig{Strategy: strategy})
			must.OK(t, err)
			defer func() { must.OK(t, client.Close()) }()

			// With the event held back, exposing the call's buffer is what notices.
			kernel.OnCMEvent(func(sim.CMEvent) connectx.Fault { return connectx.Hold })
			kernel.RemoveDevice(d.Name)
			kernel.OnCMEvent(nil)
			kernel.RestoreDevice(d.Name)
			must.OK(t, client.Call(testContext(t), &newMirrorCall(heap, 0, 0, 90_000, 0).Call))
			kernel.Release()
		})
	}
}

func TestAClientKeepsNoMemoryOfItsLostConnections(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	client := dial(t, serve(t, d, newProgram(t), rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{InlineSize: 64 << 10})
	// Each connection carries one call less, and so leaves a request unused from then on.
	const most, connectionBytes = 16, 1 << 20
	var inUse [most + 1]uint64
	for n := most; n > 0; n-- {
		calls := make([]*oncrpc.Call, n)
		for i := range calls {
			calls[i] = &newMirrorCall(heap, 0, 0, 9000, 0).Call
		}
		pipeline := client.Pipeline()
		pipeline.Start(calls...)
		for left := n; left > 0; left-- {
			_, err := pipeline.Wait(testContext(t), calls[:1])
			must.OK(t, err)
			must.OK(t, calls[0].Err)
		}
		for _, id := range kernel.Connections() {
			if id.Established {
				kernel.InjectCMEvent(sim.CMEvent{ID: id.ID, Type: sim.Disconnected})
			}
		}
		must.Eventually(t, "the connection is gone", func() bool { return kernel.Usage().CMIDs == 1 })
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		inUse[n] = stats.HeapAlloc
	}
	if grown := int64(inUse[1] - inUse[most]); grown > most/4*connectionBytes {
		t.Errorf("the heap grew by %d bytes over %d connections", grown, most)
	}
}

func TestAServerKeepsNoBulkItemOfAReplyThatItRefused(t *testing.T) {
	items := make(chan weak.Pointer[byte], 1)
	server := serve(t, rdmatest.Simulated(t), oncrpc.HandlerFunc(func(_ context.Context, _ *oncrpc.Request, reply *oncrpc.Reply) error {
		data := make([]byte, 1<<20)
		items <- weak.Make(&data[0])
		reply.Bulk(data)
		return nil
	}), rpcrdma.ServerConfig{})
	must.Match(t, dial(t, server.Addr(), rpcrdma.ClientConfig{}).Call(testContext(t), nullCall()), rpcrdma.ErrChunk)
	item := receive(t, items)
	must.Eventually(t, "the item is collected", func() bool {
		runtime.GC()
		return item.Value() == nil
	})
}

// refusing is firmware that lives on, and fails some commands.
func refusing(calls ...sim.Syscall) func(sim.Syscall) error {
	return func(call sim.Syscall) error {
		if slices.Contains(calls, call) {
			return syscall.EIO
		}
		return nil
	}
}

func TestABufferStaysWithTheCallWhileFirmwareWillNotEndItsKey(t *testing.T) {
	for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
		t.Run(strategy.String(), func(t *testing.T) {
			kernel, d := simtest.Use(t, nil)
			p := newProgram(t)
			client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{Strategy: strategy})
			ctx, cancel := context.WithCancel(testContext(t))
			call := newMirrorCall(heap, 1, 0, 1<<20, 0).gated()
			ended := start(ctx, client, &call.Call)
			receive(t, p.entered)

			var tries atomic.Int32
			refuse := refusing(sim.ModifyQP, sim.DestroyQP, sim.DestroyMW, sim.DestroyMR, sim.CMDisconnect)
			kernel.OnSyscall(func(made sim.Syscall) error {
				if made == sim.ModifyQP {
					tries.Add(1)
				}
				return refuse(made)
			})
			cancel()
			must.Eventually(t, "the client has tried several times", func() bool { return tries.Load() > 6 || len(ended) > 0 })
			equal(t, "whether the call came back early", len(ended) > 0, false)
			kernel.OnSyscall(nil)
			must.Match(t, receive(t, ended), context.Canceled)
			equal(t, "whether the buffer is exposed", kernel.Exposed(call.Buffers[0]), false)
		})
	}
}
