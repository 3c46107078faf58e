package rpcrdma_test

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func TestHandlersRunConcurrently(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		p := newProgram(t)
		pipeline := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{}).Pipeline()
		const depth = 100
		for range depth {
			pipeline.Start(nullCall())
		}
		for i := range depth {
			pipeline.Start(&newMirrorCall(heap, i, 0, i*100, 0).gated().Call)
		}
		for range depth {
			receive(t, p.entered)
		}
		p.open()
		for _, call := range drain(testContext(t), pipeline) {
			must.OK(t, call.Err)
		}
	})
}

// A procedure that has been quick for long runs on the polling goroutine.
func TestAHandlerThatTurnsBadHarmsNoOtherCall(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.DiscardHandler))
	for name, test := range map[string]struct {
		misbehave func(release <-chan struct{})
		want      error
	}{
		"blocks": {func(release <-chan struct{}) { <-release }, nil},
		"panics": {func(<-chan struct{}) { panic("on purpose") }, oncrpc.ErrSystem},
		"exits":  {func(<-chan struct{}) { runtime.Goexit() }, oncrpc.ErrSystem},
	} {
		t.Run(name, func(t *testing.T) {
			rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
				entered, release := make(chan struct{}, 1), make(chan struct{})
				server := serve(t, d, oncrpc.HandlerFunc(func(_ context.Context, request *oncrpc.Request, _ *oncrpc.Reply) error {
					if len(request.Args.Rest()) > 0 {
						entered <- struct{}{}
						test.misbehave(release)
					}
					return nil
				}), rpcrdma.ServerConfig{})
				ctx := testContext(t)
				for _, quickCalls := range []int{1, 200} {
					client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
					for range quickCalls {
						must.OK(t, client.Call(ctx, nullCall()))
					}
					bad := nullCall()
					bad.Args.Uint32(1)
					ended := start(ctx, client, bad)
					receive(t, entered)
					for range 20 {
						must.OK(t, client.Call(ctx, nullCall()))
					}
					if test.want == nil {
						release <- struct{}{}
					}
					must.Match(t, receive(t, ended), test.want)
				}
			})
		})
	}
}

func TestShutdownLetsCallsFinish(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		p := newProgram(t)
		server := serve(t, d, p, rpcrdma.ServerConfig{})
		busy, idle := dial(t, server.Addr(), rpcrdma.ClientConfig{}), dial(t, server.Addr(), rpcrdma.ClientConfig{})
		m := newMirrorCall(heap, 1, 0, 300_000, 0).gated()
		ended := start(testContext(t), busy, &m.Call)
		receive(t, p.entered)

		hasty, cancel := context.WithCancel(context.Background())
		cancel()
		must.Match(t, server.Shutdown(hasty), context.Canceled)
		must.Eventually(t, "the idle connection is closed", func() bool { return idle.Stats().Disconnects == 1 })
		_, err := rpcrdma.Dial(testContext(t), server.Addr().String(), nil)
		must.Match(t, err, rdmacm.ErrRefused)
		p.open()
		must.OK(t, server.Shutdown(testContext(t)))
		must.OK(t, receive(t, ended))
		m.verify(t)
	})
}

func TestShutdownEndsUnderLoadAndLosesNoReply(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		p := newProgram(t)
		server := serve(t, d, p, rpcrdma.ServerConfig{})
		client := dial(t, server.Addr(), rpcrdma.ClientConfig{ReconnectTimeout: rpcrdma.NoReconnect})
		var succeeded atomic.Int64
		var callers sync.WaitGroup
		ctx := testContext(t)
		for range 16 {
			callers.Go(func() {
				for call := nullCall(); client.Call(ctx, call) == nil; {
					succeeded.Add(1)
				}
			})
		}
		must.Eventually(t, "calls flow", func() bool { return succeeded.Load() > 100 })
		must.OK(t, server.Shutdown(ctx))
		callers.Wait()
		equal(t, "the number of calls that succeeded", succeeded.Load(), p.runs.Load())
	})
}

func TestAConnectionBeyondTheLimitIsRefusedAndTheOthersAreServed(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{MaxConnections: 2})
		first, second := dial(t, server.Addr(), rpcrdma.ClientConfig{}), dial(t, server.Addr(), rpcrdma.ClientConfig{})
		_, err := rpcrdma.Dial(testContext(t), server.Addr().String(), nil)
		if _, rejected := errors.AsType[*rdmacm.RejectError](err); !rejected {
			t.Fatalf("the third connection gave %v", err)
		}
		must.OK(t, first.Call(testContext(t), nullCall()))
		must.OK(t, second.Close())
		must.Eventually(t, "there is room again", func() bool {
			third, err := rpcrdma.Dial(testContext(t), server.Addr().String(), nil)
			return err == nil && third.Close() == nil
		})
	})
}

func TestASilentPeerIsDisconnected(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		// The stall timeout bounds the handshake too, so it leaves time for that.
		mute := usualClient.dial(t, serve(t, d, newProgram(t), rpcrdma.ServerConfig{StallTimeout: time.Second}).Addr())
		p := newProgram(t)
		client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{IdleTimeout: 200 * time.Millisecond}).Addr(), rpcrdma.ClientConfig{})
		call := newMirrorCall(heap, 0, 0).gated()
		call.Idempotent = true
		ended := start(testContext(t), client, &call.Call)
		receive(t, p.entered)
		before := client.Stats().Disconnects
		receive(t, mute.cm.Context().Done())
		equal(t, "the disconnects during a slow call", client.Stats().Disconnects, before)
		p.open()
		must.OK(t, receive(t, ended))
		must.Eventually(t, "the idle client is disconnected", func() bool { return client.Stats().Disconnects > before })
	})
}

func TestAPeerThatTakesNoReplyIsDisconnected(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	client := usualClient.dial(t, serve(t, d, produce, rpcrdma.ServerConfig{StallTimeout: time.Second}).Addr())
	kernel.Inject(connectx.Hold, connectx.Match{Op: connectx.OpWrite})
	h := wire.Header{XID: 1, Version: 1, Writes: []wire.Chunk{{client.offer(make([]byte, 64))}}}
	client.send(append(h.Append(nil), rpcCall(1, 1, words(nil, 64))...))
	receive(t, client.cm.Context().Done())
}

func TestBufferedCallsWaitTheirTurn(t *testing.T) {
	_, d := simtest.Use(t, nil) // with no limit on locked memory
	var running, most atomic.Int64
	p := newProgram(t)
	const size, perConnection = 100_000, 2
	server := serve(t, d, oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		if request.Procedure == procGated {
			most.Store(max(most.Load(), running.Add(1)))
			defer running.Add(-1)
		}
		return p.ServeRPC(ctx, request, reply)
	}), rpcrdma.ServerConfig{MaxBuffered: 8 * perConnection * (size + 100)})
	var calls []*mirrorCall
	var pipelines []oncrpc.Pipeline
	for i := range 12 {
		client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
		must.OK(t, client.Call(testContext(t), nullCall()))
		pipelines = append(pipelines, client.Pipeline())
		for range 4 {
			calls = append(calls, newMirrorCall(heap, len(calls), 0, size, 0).gated())
			pipelines[i].Start(&calls[len(calls)-1].Call)
		}
		// A call with no chunks needs no turn, and shows that the others have arrived.
		must.OK(t, client.Call(testContext(t), nullCall()))
		must.Eventually(t, "the admitted calls run", func() bool { return running.Load() == int64(min(i+1, 8)*perConnection) })
	}
	p.open()
	for _, pipeline := range pipelines {
		drain(testContext(t), pipeline)
	}
	for _, m := range calls {
		m.verify(t)
	}
	equal(t, "the most calls buffered at once", most.Load(), 8*perConnection)
}
