package rpcrdma_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func knownUnsent(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, oncrpc.ErrOutcomeUnknown) {
		t.Fatalf("a call that was never sent failed with %v", err)
	}
}

func TestOnlyACallMarkedSafeIsResent(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		listener := listen(t, d)
		client, server := listener.connect(rpcrdma.ClientConfig{Strategy: strategy})
		server.warmUp(client, 8)
		unsafeEnded := start(server.ctx, client, nullCall())
		server.receive()
		safe := idempotent(readCall(make([]byte, 8192)))
		safeEnded := start(server.ctx, client, safe)
		first := server.receive()
		server.close()
		must.Match(t, receive(t, unsafeEnded), oncrpc.ErrOutcomeUnknown)

		server = listener.accept()
		again := server.receive()
		equal(t, "the XID of the call that was resent", again.XID, first.XID)
		must.OK(t, server.write(again.Writes[0][0], []byte("data")))
		server.send(replyPlacing(again, 4))
		must.OK(t, receive(t, safeEnded))
		equal(t, "the result", string(safe.Results.Bulk()), "data")
		stats := client.Stats()
		equal(t, "the resends and reconnects", [2]uint64{stats.Resends, stats.Reconnects}, [2]uint64{1, 1})
	})
}

func TestAfterAReconnectOneCallGoesFirstAndReceivesCoverTheRest(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		listener := listen(t, d)
		client, server := listener.connect(rpcrdma.ClientConfig{Callbacks: newProgram(t)})
		server.warmUp(client, 128)
		server.close()
		must.Eventually(t, "the client has noticed", func() bool { return client.Stats().Disconnects == 1 })
		pipeline := client.Pipeline()
		for range 100 {
			pipeline.Start(nullCall())
		}
		server = listener.accept()
		first := server.receive()
		server.exchange(wire.Header{XID: 0}, rpcCall(0, procNull, nil)) // a second call would come before its reply
		server.send(replyTo(first, 128))
		var rest []message
		for range 99 {
			rest = append(rest, server.receive())
		}
		for _, m := range rest {
			server.send(replyTo(m, 128))
		}
		for _, call := range drain(server.ctx, pipeline) {
			must.OK(t, call.Err)
		}
		equal(t, "the number of calls", client.Stats().Calls, 101)
	})
}

func TestCallsWaitForARestartedServer(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{})
		patient := dial(t, server.Addr(), rpcrdma.ClientConfig{})
		hasty := dial(t, server.Addr(), rpcrdma.ClientConfig{ReconnectTimeout: time.Second})
		once := dial(t, server.Addr(), rpcrdma.ClientConfig{ReconnectTimeout: rpcrdma.NoReconnect})
		must.OK(t, server.Close())
		for _, client := range []*rpcrdma.Client{patient, hasty, once} {
			must.Eventually(t, "the client has noticed", func() bool { return client.Stats().Disconnects == 1 })
		}
		ended := start(testContext(t), patient, nullCall())
		err := hasty.Call(context.Background(), nullCall())
		must.Match(t, err, rdmacm.ErrRefused)
		knownUnsent(t, err)

		serveAt(t, server.Addr().String(), newProgram(t), rpcrdma.ServerConfig{})
		must.OK(t, receive(t, ended))
		must.Eventually(t, "a later call has connected", func() bool { return hasty.Call(testContext(t), nullCall()) == nil })
		if err := once.Call(testContext(t), nullCall()); err == nil {
			t.Fatal("a client reconnected although it was told not to")
		}
	})
}

func TestCancellingACallInTheClientsOwnMemoryCostsNothing(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		p := newProgram(t)
		server := serve(t, d, p, rpcrdma.ServerConfig{})
		client := dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: frwr.Windows, CancelGrace: time.Hour})
		must.OK(t, client.Call(testContext(t), nullCall()))
		calls := []*mirrorCall{newMirrorCall(heap, 1, 8), newMirrorCall(heap, 2, 9000), newMirrorCall(heap, 3, 0, 9000, 0)}
		for _, m := range calls {
			ctx, cancel := context.WithCancelCause(testContext(t))
			ended := start(ctx, client, &m.gated().Call)
			receive(t, p.entered)
			reason := errors.New("the user left")
			cancel(reason)
			must.Match(t, receive(t, ended), context.Canceled, reason, oncrpc.ErrOutcomeUnknown)
		}
		p.open()
		must.Eventually(t, "the late replies have ended their keys", func() bool {
			stats := client.Stats()
			return stats.Revocations+stats.RemoteInvalidations == stats.Binds
		})
		equal(t, "a byte of the cancelled call's buffer", calls[2].Buffers[0][0], canaryByte)
		must.OK(t, client.Call(testContext(t), nullCall()))
		equal(t, "the number of disconnects", client.Stats().Disconnects, 0)
	})
}

func TestCancellingACallSparesItsNeighbours(t *testing.T) {
	for name, grace := range map[string]time.Duration{"they end within the grace": time.Hour, "they outlast it": time.Millisecond} {
		t.Run(name, func(t *testing.T) {
			eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
				listener := listen(t, d)
				client, server := listener.connect(rpcrdma.ClientConfig{Strategy: strategy, CancelGrace: grace})
				server.warmUp(client, 8)
				arena := newArena(t)
				ctx, cancel := context.WithCancel(server.ctx)
				cancelled := start(ctx, client, idempotent(readCall(arena.Alloc(8192))))
				server.receive()
				call := idempotent(readCall(arena.Alloc(8192)))
				neighbour := start(server.ctx, client, call)
				m := server.receive()
				cancel()
				must.Eventually(t, "the call is cancelled", func() bool { return client.Stats().Cancellations == 1 })
				expect := func() {
					must.Match(t, receive(t, cancelled), context.Canceled, oncrpc.ErrOutcomeUnknown)
					later := start(server.ctx, client, nullCall())
					next := listener.accept()
					next.send(replyTo(next.receive(), 8))
					must.OK(t, receive(t, later))
				}
				if grace < time.Hour {
					expect()
				}
				must.OK(t, server.write(m.Writes[0][0], []byte("data")))
				// The client may close the connection before it acknowledges this.
				_ = server.trySend(replyPlacing(m, 4))
				must.OK(t, receive(t, neighbour))
				equal(t, "the neighbour's result", string(call.Results.Bulk()), "data")
				if grace == time.Hour {
					expect()
				}
			})
		})
	}
}

func TestAReplyWithinTheGraceKeepsTheConnection(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		client, server := listen(t, d).connect(rpcrdma.ClientConfig{Strategy: strategy, CancelGrace: time.Hour})
		server.warmUp(client, 8)
		neighbour := start(server.ctx, client, idempotent(nullCall()))
		slow := server.receive()
		ctx, cancel := context.WithCancel(server.ctx)
		cancelled := start(ctx, client, idempotent(readCall(newArena(t).Alloc(8192))))
		m := server.receive()
		cancel()
		must.Eventually(t, "the call is cancelled", func() bool { return client.Stats().Cancellations == 1 })
		other := start(server.ctx, client, idempotent(nullCall())) // it does not wait for the cancelled one
		server.send(replyTo(server.receive(), 8))
		must.OK(t, receive(t, other))
		server.send(replyPlacing(m, 0))
		must.OK(t, receive(t, cancelled)) // the outcome is known, so it is told
		server.warmUp(client, 8)
		server.send(replyTo(slow, 8))
		must.OK(t, receive(t, neighbour))
	})
}

func TestCreditsHeldByCancelledCallsComeBackWithANewConnection(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		listener := listen(t, d)
		client, server := listener.connect(rpcrdma.ClientConfig{CancelGrace: time.Millisecond})
		server.warmUp(client, 2)
		long := start(server.ctx, client, nullCall())
		poll := server.receive()
		pipeline, sent, queued := client.Pipeline(), nullCall(), nullCall()
		pipeline.Start(sent)
		server.receive()
		reason := errors.New("enough")
		pipeline.Start(queued)
		pipeline.Cancel(reason)
		equal(t, "the number of calls back", len(drain(testContext(t), pipeline)), 2)
		must.Match(t, sent.Err, reason, oncrpc.ErrOutcomeUnknown)
		must.Match(t, queued.Err, reason)
		knownUnsent(t, queued.Err)
		later := start(server.ctx, client, nullCall())
		next := listener.accept()
		next.send(replyTo(next.receive(), 8))
		must.OK(t, receive(t, later))
		_ = server.trySend(replyTo(poll, 2)) // the client may close the connection before it acknowledges this
		must.OK(t, receive(t, long))
		equal(t, "the number of reconnects", client.Stats().Reconnects, 1)
	})
}

func TestCloseEndsCallsInFlightAndThoseThatWait(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		p := newProgram(t)
		server := serve(t, d, p, rpcrdma.ServerConfig{Credits: 4})
		arena := newArena(t)
		for range 5 {
			client := dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy, CancelGrace: time.Microsecond})
			must.OK(t, client.Call(testContext(t), nullCall()))
			ctx, cancel := context.WithCancel(testContext(t))
			var ended []<-chan error
			for i := range 12 {
				own := []context.Context{ctx, context.Background()}[i%2]
				ended = append(ended, start(own, client, &newMirrorCall(arena.Alloc, i, 0, 5000, 0).gated().Call))
			}
			for range 4 {
				receive(t, p.entered)
			}
			go cancel()
			must.OK(t, client.Close())
			for _, each := range ended {
				if err := receive(t, each); err == nil {
					t.Fatal("a call succeeded with no reply")
				}
			}
		}
	})
}
