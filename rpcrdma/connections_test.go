package rpcrdma_test

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestCallsAndPipelinesSpreadOverTheConnections(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		program, seen := newProgram(t), new(journal)
		server := serve(t, d, program, rpcrdma.ServerConfig{Trace: seen.trace})
		client := dial(t, server.Addr(), rpcrdma.ClientConfig{Connections: 4})
		wantEven := func(each int) {
			t.Helper()
			calls := map[netip.AddrPort]int{}
			for _, event := range seen.of(rpcrdma.CallReceived) {
				calls[event.Peer]++
			}
			if got := slices.Collect(maps.Values(calls)); !slices.Equal(got, []int{each, each, each, each}) {
				t.Errorf("the connections had %v calls", got)
			}
		}
		var (
			calls []*mirrorCall
			ended []<-chan error
		)
		for i := range 8 {
			calls = append(calls, newMirrorCall(heap, i, 20_000).gated())
			ended = append(ended, start(testContext(t), client, &calls[i].Call))
			receive(t, program.entered)
		}
		equal(t, "the calls in flight", client.Stats().InFlight, 8)
		program.open()
		for i, call := range calls {
			must.OK(t, receive(t, ended[i]))
			call.verify(t)
		}
		wantEven(2)
		for range 4 {
			pipeline := client.Pipeline()
			pipeline.Start(nullCall())
			must.Value(pipeline.Wait(testContext(t), make([]*oncrpc.Call, 1)))
		}
		wantEven(3)
		equal(t, "the calls", client.Stats().Calls, 12)
	})
}

func TestALostConnectionFailsOnlyItsOwnUnmarkedCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		kernel, d := simtest.Use(t, nil)
		program := newProgram(t)
		var ran atomic.Int32
		counting := oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
			ran.Add(1)
			return program.ServeRPC(ctx, request, reply)
		})
		server := serve(t, d, oncrpc.CacheReplies(counting, nil), rpcrdma.ServerConfig{Polling: uverbs.Sleep})
		client := dial(t, server.Addr(), rpcrdma.ClientConfig{Polling: uverbs.Sleep, Connections: 4})
		var (
			calls []*mirrorCall
			ended []<-chan error
		)
		for i := range 8 {
			calls = append(calls, newMirrorCall(heap, i, 10_000).gated())
			calls[i].Idempotent = i < 4
			ended = append(ended, start(t.Context(), client, &calls[i].Call))
			receive(t, program.entered)
		}
		synctest.Wait()

		// The lost one cannot come back for now, as when its port of a bond is down.
		kernel.OnCMEvent(func(e sim.CMEvent) connectx.Fault {
			if e.Type == sim.ConnectRequest {
				return connectx.Drop
			}
			return connectx.NoFault
		})
		kernel.Break(kernel.QPs()[0].Num)
		kernel.FailQP(kernel.QPs()[0].Num)
		time.Sleep(time.Second)
		program.open()
		began, unknown, resent := time.Now(), 0, 0
		for i, call := range calls {
			if err := receive(t, ended[i]); !call.Idempotent && errors.Is(err, oncrpc.ErrOutcomeUnknown) {
				unknown++
			} else if call.verify(t); call.Resent {
				resent++
			}
		}
		must.OK(t, client.Call(t.Context(), nullCall()))
		if unknown != 1 || resent != 1 || ran.Load() != 9 || time.Since(began) > time.Second {
			t.Errorf("%d outcomes are unknown, %d calls were resent, %d ran, and it took %v", unknown, resent, ran.Load(), time.Since(began))
		}

		kernel.OnCMEvent(nil)
		must.Eventually(t, "the fourth is back", func() bool {
			must.OK(t, client.Call(t.Context(), nullCall()))
			time.Sleep(time.Second)
			return client.Stats().Reconnects == 1
		})
	})
}

func TestAllConnectionsOrNone(t *testing.T) {
	server := serve(t, rdmatest.Simulated(t), newProgram(t), rpcrdma.ServerConfig{MaxConnections: 2})
	_, err := rpcrdma.Dial(t.Context(), server.Addr().String(), &rpcrdma.ClientConfig{Connections: 3})
	must.Explain(t, err, rdmacm.ErrRefused, "connection 3 of 3")
	_, err = rpcrdma.Dial(t.Context(), server.Addr().String(), &rpcrdma.ClientConfig{Connections: 17})
	must.Explain(t, err, nil, "1 to 16 connections")
}
