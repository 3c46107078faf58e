package rpcrdma_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func TestTheTransportPicksEachForm(t *testing.T) {
	type forms struct{ read, long, write, reply uint64 }
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		if d.Simulated {
			d.LimitLockedMemory(t, rdmatest.Unlimited)
		}
		server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{})
		arena := newArena(t)
		for _, test := range []struct {
			sizes []int
			want  forms
		}{
			{[]int{0}, forms{}},
			{[]int{5, 100, 3}, forms{}},
			{[]int{5, 70001, 3}, forms{read: 1, write: 1}},
			{[]int{9001}, forms{long: 1, reply: 1}},
			{[]int{1, 5001, 2, 0, 3, 300001, 4}, forms{long: 1, write: 3}},
			{[]int{8000, 9003, 0}, forms{long: 1, write: 1, reply: 1}},
			{[]int{0, 7, 0, 9003, 0}, forms{read: 1, write: 2}},
			{[]int{0, 5<<20 + 1, 0}, forms{read: 1, write: 1}},
		} {
			for _, alloc := range []func(int) []byte{heap, arena.Alloc} {
				client := dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy})
				newMirrorCall(alloc, 1, test.sizes...).roundTrip(testContext(t), t, client)
				stats := client.Stats()
				equal(t, fmt.Sprint("the form of ", test.sizes), forms{stats.ReadChunks, stats.LongCalls, stats.WriteChunks, stats.ReplyChunks}, test.want)
				must.OK(t, client.Close())
			}
		}
	})
}

// Every size from below the smallest reply threshold to above a page.
func TestEverySizeAcrossTheThresholds(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{})
		step := 1
		if !d.Simulated {
			step = 13
		}
		for _, inline := range []int{1024, 4096} {
			client := dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy, InlineSize: inline})
			equal(t, "the call threshold", client.Terms().InlineCall, inline)
			for size := inline - 520; size <= inline+8; size += step {
				newMirrorCall(heap, size, 0, size, 0).roundTrip(testContext(t), t, client)
				newMirrorCall(heap, size, size).roundTrip(testContext(t), t, client)
			}
			equal(t, "the number of reconnects", client.Stats().Reconnects, 0)
		}
	})
}

func TestAnyShapeOfCallComesBackWhole(t *testing.T) {
	_, d := simtest.Use(t, nil) // with no limit on locked memory
	server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{InlineSize: 16 << 10})
	var clients []*rpcrdma.Client
	for _, inline := range []int{1 << 10, 4 << 10, 64 << 10} {
		for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
			clients = append(clients, dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy, InlineSize: inline}))
		}
	}
	arena, ctx := newArena(t), testContext(t)
	size := rapid.OneOf(rapid.IntRange(0, 9), rapid.IntRange(900, 1100), rapid.IntRange(3500, 4200), rapid.IntRange(0, 300_000))
	rapid.Check(t, func(t *rapid.T) {
		count := 2*rapid.IntRange(0, 16).Draw(t, "items") + 1
		alloc := rapid.SampledFrom([]func(int) []byte{heap, arena.Alloc}).Draw(t, "memory")
		client := clients[rapid.IntRange(0, len(clients)-1).Draw(t, "client")]
		newMirrorCall(alloc, 0, rapid.SliceOfN(size, count, count).Draw(t, "sizes")...).roundTrip(ctx, t, client)
	})
}

func TestManyCallersAndPipelinesShareAConnection(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{})
		client := dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy})
		ctx, arena := testContext(t), newArena(t)
		sizes := [][]int{{3}, {3000}, {0, 9000, 1}, {5000}}
		var callers sync.WaitGroup
		calls := make([]*mirrorCall, 400)
		for i := range calls {
			calls[i] = newMirrorCall(arena.Alloc, i, sizes[i%len(sizes)]...)
		}
		for _, m := range calls[:100] {
			callers.Go(func() { _ = client.Call(ctx, &m.Call) })
		}
		for _, share := range [][]*mirrorCall{calls[100:250], calls[250:]} {
			callers.Go(func() {
				pipeline := client.Pipeline()
				for _, m := range share {
					pipeline.Start(&m.Call)
				}
				if ended := drain(ctx, pipeline); len(ended) != len(share) {
					t.Errorf("%d of %d calls came back", len(ended), len(share))
				}
			})
		}
		callers.Wait()
		for _, m := range calls {
			m.verify(t)
		}
		// With no RNR retry, one missing receive would have cost the connection.
		equal(t, "the number of reconnects", client.Stats().Reconnects, 0)
		equal(t, "the number of calls served", server.Stats().Served, uint64(len(calls)))
	})
}

// drain waits for all of a pipeline's calls.
func drain(ctx context.Context, pipeline oncrpc.Pipeline) (ended []*oncrpc.Call) {
	done := make([]*oncrpc.Call, 16)
	for {
		n, err := pipeline.Wait(ctx, done)
		if n == 0 || err != nil {
			return ended
		}
		ended = append(ended, done[:n]...)
	}
}

func TestAPipelineRunsWhileNobodyWaits(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		p := newProgram(t)
		pipeline := dial(t, serve(t, d, p, rpcrdma.ServerConfig{Credits: 2}).Addr(), rpcrdma.ClientConfig{}).Pipeline()
		for range 20 {
			pipeline.Start(nullCall())
		}
		must.Eventually(t, "all calls have run", func() bool { return p.runs.Load() == 20 })
		equal(t, "the number of calls back", len(drain(testContext(t), pipeline)), 20)
	})
}

func TestBadCallsAreRefusedUnsent(t *testing.T) {
	d := rdmatest.Simulated(t)
	p := newProgram(t)
	client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{})
	ragged, huge, many := nullCall(), nullCall(), nullCall()
	_, _ = ragged.Args.Write([]byte{1})
	huge.MaxResults = 1 << 40
	for range 17 {
		many.Buffers = append(many.Buffers, make([]byte, 1024))
	}
	must.Match(t, client.Call(testContext(t), ragged), oncrpc.ErrBadXDR)
	must.Match(t, client.Call(testContext(t), huge), oncrpc.ErrTooLarge)
	must.Match(t, client.Call(testContext(t), many), oncrpc.ErrTooLarge)
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	must.Match(t, client.Call(ended, nullCall()), context.Canceled)
	must.OK(t, client.Call(testContext(t), nullCall()))
	must.OK(t, client.Close())
	must.Match(t, client.Call(testContext(t), nullCall()), oncrpc.ErrClosed)
	must.Match(t, client.Close(), oncrpc.ErrClosed)
	equal(t, "the number of calls that ran", p.runs.Load(), 1)
}

func TestBadSettingsAreRefused(t *testing.T) {
	for _, config := range []rpcrdma.ClientConfig{{Credits: -1}, {Credits: 1025}, {InlineSize: 1000}, {InlineSize: 128 << 10}, {CancelGrace: -1}} {
		if _, err := rpcrdma.Dial(testContext(t), "127.0.0.1", &config); err == nil || !strings.HasPrefix(err.Error(), "rpcrdma: ") {
			t.Errorf("%+v gave %v", config, err)
		}
	}
	for _, config := range []rpcrdma.ServerConfig{{Credits: -1}, {MaxMessage: 1}, {MaxMessage: 1<<30 + 1}, {MaxConnections: -1}} {
		if _, err := rpcrdma.Listen(testContext(t), "127.0.0.1", newProgram(t), &config); err == nil || !strings.HasPrefix(err.Error(), "rpcrdma: ") {
			t.Errorf("%+v gave %v", config, err)
		}
	}
}

func TestCallsGoBothWays(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		p, callbacks := newProgram(t), newProgram(t)
		client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{Callbacks: callbacks})
		ctx := testContext(t)
		forward := newMirrorCall(heap, 0, 10).gated()
		ended := start(ctx, client, &forward.Call)
		peer := receive(t, p.entered)
		callBack := func() {
			var callers sync.WaitGroup
			calls := make([]*mirrorCall, 40)
			for i := range calls {
				calls[i] = newMirrorCall(heap, i, i, 1000, 1)
				callers.Go(func() { _ = peer.Call(ctx, &calls[i].Call) })
			}
			callers.Wait()
			for _, m := range calls {
				m.verify(t)
			}
		}
		callBack()
		p.open()
		must.OK(t, receive(t, ended))
		callBack() // now with nobody waiting on the client
		must.OK(t, client.Call(ctx, nullCall()))

		must.Match(t, peer.Call(ctx, &newMirrorCall(heap, 0, 5000).Call), oncrpc.ErrTooLarge)
		must.OK(t, client.Close())
		if peer.Call(ctx, nullCall()) == nil {
			t.Fatal("a callback to a closed client succeeded")
		}
	})
}
