package rpcrdma_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// stubborn is a program whose gated calls ignore their contexts, and then fill their buffers.
type stubborn struct {
	*program
	contexts chan context.Context
}

func newStubborn(t testing.TB) stubborn {
	return stubborn{newProgram(t), make(chan context.Context, 4096)}
}

func (s stubborn) ServeRPC(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	if request.Procedure != procGated {
		return s.program.ServeRPC(ctx, request, reply)
	}
	s.contexts <- ctx
	<-s.gate
	mirror(request, reply)
	return nil
}

// cancelRunning makes a gated call, and cancels it once its handler runs.
func (s stubborn) cancelRunning(t *testing.T, client *rpcrdma.Client, m *mirrorCall) {
	t.Helper()
	ctx, cancel := context.WithCancel(testContext(t))
	ended := start(ctx, client, &m.gated().Call)
	handler := receive(t, s.contexts)
	cancel()
	must.Match(t, receive(t, ended), context.Canceled, oncrpc.ErrOutcomeUnknown)
	receive(t, handler.Done())
}

// With a grace of an hour, only the server's answer can end a cancelled call.
func TestACancelledCallEndsWithItsHandlersContextAndHarmsNoOther(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		s, arena := newStubborn(t), newArena(t)
		server := serve(t, d, s, rpcrdma.ServerConfig{Credits: 2})
		client := dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy, CancelGrace: time.Hour})
		long := newMirrorCall(arena.Alloc, 0, 0, 20000, 0).gated()
		longEnded := start(testContext(t), client, &long.Call)
		longContext := receive(t, s.contexts)
		var cancelled []*mirrorCall
		for i := range 30 { // far more than the credits
			m := newMirrorCall(arena.Alloc, i, 8, []int{8, 20000}[i%2], 0)
			s.cancelRunning(t, client, m)
			cancelled = append(cancelled, m)
			newMirrorCall(arena.Alloc, i, 0, 20000, 0).roundTrip(testContext(t), t, client)
		}
		must.OK(t, longContext.Err())
		s.open()
		must.OK(t, receive(t, longEnded))
		long.verify(t)
		must.Eventually(t, "the handlers have ended", func() bool { return server.Stats().InFlight == 0 })
		for _, m := range cancelled {
			equal(t, "a cancelled call's buffer", strings.Trim(string(m.Buffers[0]), string([]byte{canaryByte})), "")
		}
		stats := server.Stats()
		equal(t, "the disconnects, cancellations and handlers", [3]int{int(stats.Disconnects), int(stats.CancelledByPeer), stats.Handlers}, [3]int{0, 30, 0})
	})
}

func TestCancelWorksWithOneCredit(t *testing.T) {
	d := rdmatest.Simulated(t)
	s := newStubborn(t)
	client := dial(t, serve(t, d, s, rpcrdma.ServerConfig{Credits: 1}).Addr(), rpcrdma.ClientConfig{CancelGrace: time.Hour})
	for i := range 5 {
		s.cancelRunning(t, client, newMirrorCall(newArena(t).Alloc, i, 0, 9000, 0))
	}
	must.OK(t, client.Call(testContext(t), nullCall()))
	equal(t, "the number of reconnects", client.Stats().Reconnects, 0)
}

func TestAHandlerThatBlocksThePollingGoroutineIsCancelledToo(t *testing.T) {
	d := rdmatest.Simulated(t)
	var blocks atomic.Bool
	s := newStubborn(t)
	client := dial(t, serve(t, d, oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		if blocks.Load() {
			return s.ServeRPC(ctx, request, reply)
		}
		return nil
	}), rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{CancelGrace: time.Hour})
	for range 1000 {
		must.OK(t, client.Call(testContext(t), &newMirrorCall(heap, 0, 0).gated().Call))
	}
	blocks.Store(true)
	s.cancelRunning(t, client, newMirrorCall(heap, 1, 100))
	pipeline := client.Pipeline()
	for i := range 200 { // none may find its receive missing
		pipeline.Start(&newMirrorCall(heap, i, 100).Call)
	}
	for _, call := range drain(testContext(t), pipeline) {
		call.Tag.(*mirrorCall).verify(t)
	}
}

func TestACallThatWaitsOnTheServerIsCancelledUnrun(t *testing.T) {
	d := rdmatest.Simulated(t)
	s := newStubborn(t)
	server := serve(t, d, s, rpcrdma.ServerConfig{MaxHandlers: 1})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{CancelGrace: time.Hour})
	s.cancelRunning(t, client, newMirrorCall(heap, 0, 0))
	ctx, cancel := context.WithCancel(testContext(t))
	ended := start(ctx, client, readCall(newArena(t).Alloc(8192)))
	must.Eventually(t, "the call has come", func() bool { return server.Stats().Served == 2 })
	cancel()
	err := receive(t, ended)
	must.Match(t, err, context.Canceled)
	knownUnsent(t, err)
	s.open()
	must.OK(t, client.Call(testContext(t), nullCall()))
	equal(t, "the number of other calls that ran", s.runs.Load(), 1)
}

func TestCancellingInALoopStaysWithinTheServersLimits(t *testing.T) {
	const size, handlers, buffered = 100_000, 24, 1 << 20
	_, d := simtest.Use(t, nil)
	for _, sizes := range [][]int{{8}, {0, size, 0}} {
		s := newStubborn(t)
		server := serve(t, d, s, rpcrdma.ServerConfig{MaxHandlers: handlers, MaxBuffered: buffered, Credits: 4})
		for range 12 {
			client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
			for range 10 {
				ctx, cancel := context.WithTimeout(testContext(t), 3*time.Millisecond)
				must.Match(t, client.Call(ctx, &newMirrorCall(heap, 0, sizes...).gated().Call), context.DeadlineExceeded)
				cancel()
			}
			must.OK(t, client.Close())
		}
		stats, running := server.Stats(), len(s.contexts)
		if running == 0 || running > handlers || stats.Handlers > handlers || stats.Buffered > buffered || len(sizes) > 1 && running*size > buffered {
			t.Errorf("%d handlers run: %+v", running, stats)
		}
		s.open()
		must.Eventually(t, "all is given back", func() bool { stats := server.Stats(); return stats.Handlers == 0 && stats.Buffered == 0 })
	}
}

func TestACancelledCallbackEndsItsHandlersContext(t *testing.T) {
	d := rdmatest.Simulated(t)
	p, s := newProgram(t), newStubborn(t)
	client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{Callbacks: s})
	start(testContext(t), client, &newMirrorCall(heap, 0, 0).gated().Call)
	peer := receive(t, p.entered)
	for range 20 {
		ctx, cancel := context.WithCancel(testContext(t))
		ended := make(chan error)
		go func() { ended <- peer.Call(ctx, &newMirrorCall(heap, 0, 0).gated().Call) }()
		handler := receive(t, s.contexts)
		cancel()
		must.Match(t, receive(t, ended), context.Canceled)
		receive(t, handler.Done())
	}
}

func TestACachedCallRunsToItsEndWhenItIsCancelled(t *testing.T) {
	d := rdmatest.Simulated(t)
	s := newStubborn(t)
	server := serve(t, d, oncrpc.CacheReplies(s, nil), rpcrdma.ServerConfig{})
	ctx, cancel := context.WithCancel(testContext(t))
	ended := start(ctx, dial(t, server.Addr(), rpcrdma.ClientConfig{CancelGrace: time.Hour}), &newMirrorCall(newArena(t).Alloc, 0, 0, 9000, 0).gated().Call)
	handler := receive(t, s.contexts)
	cancel()
	must.Match(t, receive(t, ended), context.Canceled)
	time.Sleep(20 * time.Millisecond)
	must.OK(t, handler.Err())
}

func TestASlowFirstCallDelaysNoOther(t *testing.T) {
	d := rdmatest.Simulated(t)
	p := newProgram(t)
	client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{})
	start(testContext(t), client, &newMirrorCall(heap, 0, 0).gated().Call)
	receive(t, p.entered)
	must.OK(t, client.Call(testContext(t), nullCall()))
}

// No reply comes that could carry a larger grant.
func TestSlowCallsDelayNoOtherUntilTheyHoldAllCredits(t *testing.T) {
	const credits = 100
	d, p := rdmatest.Simulated(t), newProgram(t)
	client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{Credits: credits}).Addr(), rpcrdma.ClientConfig{})
	for range credits - 1 {
		start(testContext(t), client, &newMirrorCall(heap, 0, 0).gated().Call)
		receive(t, p.entered)
	}
	must.OK(t, client.Call(testContext(t), nullCall()))
}

func TestAnotherServersGrantCountsBeforeTheNextReply(t *testing.T) {
	client, server := listen(t, rdmatest.Simulated(t)).connect(rpcrdma.ClientConfig{})
	server.warmUp(client, 32)
	for range 32 {
		start(server.ctx, client, nullCall())
		server.receive()
	}
}

func TestOfferedRoomCostsTheServerNothing(t *testing.T) {
	_, d := simtest.Use(t, nil)
	p := newProgram(t)
	server := serve(t, d, p, rpcrdma.ServerConfig{MaxBuffered: 1 << 20})
	for range 4 {
		poll := newMirrorCall(heap, 0, 0).gated()
		poll.MaxResults = 4 << 20
		start(testContext(t), dial(t, server.Addr(), rpcrdma.ClientConfig{}), &poll.Call)
		receive(t, p.entered)
	}
	newMirrorCall(heap, 0, 0, 8192, 0).roundTrip(testContext(t), t, dial(t, server.Addr(), rpcrdma.ClientConfig{}))
	equal(t, "the number of stalls", server.Stats().MemoryStalls, 0)
}

func TestBuffersOfHandlersWaitForRoom(t *testing.T) {
	const size = 100_000
	_, d := simtest.Use(t, nil)
	var holding atomic.Int32
	p := newProgram(t)
	server := serve(t, d, oncrpc.HandlerFunc(func(_ context.Context, _ *oncrpc.Request, reply *oncrpc.Reply) error {
		buffer := reply.Buffer(size)
		holding.Add(1)
		<-p.gate
		reply.Bulk(buffer)
		return nil
	}), rpcrdma.ServerConfig{MaxBuffered: 8 * 2 * size})
	pipeline := dial(t, server.Addr(), rpcrdma.ClientConfig{}).Pipeline()
	for range 8 {
		pipeline.Start(readCall(make([]byte, size)))
	}
	must.Eventually(t, "five wait", func() bool { return server.Stats().MemoryStalls == 5 && holding.Load() == 3 })
	p.open()
	for _, call := range drain(testContext(t), pipeline) {
		must.OK(t, call.Err)
	}
}

func TestAQuietConnectionGivesItsReceivesBack(t *testing.T) {
	_, d := simtest.Use(t, &sim.Config{LockLimit: usualLockLimit})
	server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
	pinned := func() [2]int64 { return [2]int64{client.Stats().Pinned, server.Stats().Pinned} }
	must.OK(t, client.Call(testContext(t), nullCall()))
	first := pinned()
	for range 2 {
		pipeline := client.Pipeline()
		for range 1000 {
			pipeline.Start(nullCall())
		}
		for _, call := range drain(testContext(t), pipeline) {
			must.OK(t, call.Err)
		}
		if busy := pinned(); min(busy[0]-first[0], busy[1]-first[1]) < 200<<10 {
			t.Fatalf("client and server went only from %d to %d bytes", first, busy)
		}
		must.Eventually(t, "both have given it back", func() bool { return pinned() == first })
	}
	equal(t, "the number of reconnects", client.Stats().Reconnects, 0)
}

func TestGracefulRestartsFailNoCallAndRunNoneTwice(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		restarts := 100
		if !d.Simulated || testing.Short() {
			restarts = 5
		}
		var (
			runs         sync.Map
			next, served atomic.Uint32
			writers      sync.WaitGroup
			stop         atomic.Bool
		)
		handler := oncrpc.HandlerFunc(func(_ context.Context, request *oncrpc.Request, _ *oncrpc.Reply) error {
			if _, again := runs.LoadOrStore(request.Args.Uint32(), true); again {
				t.Error("a call ran twice")
			}
			served.Add(1)
			return nil
		})
		server := serve(t, d, handler, rpcrdma.ServerConfig{})
		client, arena := dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy}), newArena(t)
		defer writers.Wait()
		defer stop.Store(true)
		for i := range 8 {
			writers.Go(func() {
				for data := arena.Alloc(1 + i%2*9000); !stop.Load(); {
					call := &oncrpc.Call{Procedure: 1}
					call.Args.Uint32(next.Add(1))
					call.Args.Bulk(data)
					if err := client.Call(testContext(t), call); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		for i := range restarts {
			if before := served.Load(); i%4 != 3 { // some meet the handshake
				must.Eventually(t, "the server is busy", func() bool { return served.Load() > before+20 || t.Failed() })
			}
			must.OK(t, server.Shutdown(testContext(t)))
			server = serveAt(t, server.Addr().String(), handler, rpcrdma.ServerConfig{})
		}
	})
}

func TestACallThatCrossesAnIdleCloseIsSentAgain(t *testing.T) {
	server := serve(t, rdmatest.Simulated(t), newProgram(t), rpcrdma.ServerConfig{IdleTimeout: time.Millisecond})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
	for i := 0; client.Stats().Reconnects < 50; i++ {
		must.OK(t, client.Call(testContext(t), nullCall()))
		time.Sleep(time.Duration(i%30) * 100 * time.Microsecond)
	}
}

// The scripted server is not Verbena, and writes to each chunk however late.
func TestAnotherServersLateWriteFailsNoCallThatCannotBeResent(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		client, server := listen(t, d).connect(rpcrdma.ClientConfig{Strategy: strategy, CancelGrace: time.Hour})
		server.warmUp(client, 8)
		fragile := start(server.ctx, client, nullCall())
		slow := server.receive()
		for _, safe := range []bool{false, true} {
			ctx, cancel := context.WithCancel(server.ctx)
			call := readCall(newArena(t).Alloc(8192))
			call.Idempotent = safe
			ended := start(ctx, client, call)
			m := server.receive()
			cancel()
			must.Match(t, receive(t, ended), context.Canceled)
			must.OK(t, server.write(m.Writes[0][0], []byte("late")))
			server.send(replyPlacing(m, 4))
			server.warmUp(client, 8)
			untouched(t, call.Buffers[0])
		}
		server.send(replyTo(slow, 8))
		must.OK(t, receive(t, fragile))
	})
}

func TestACallThatCannotBeResentAvoidsAConnectionThatLends(t *testing.T) {
	listener := listen(t, rdmatest.Simulated(t))
	client, first := listener.connect(rpcrdma.ClientConfig{})
	first.warmUp(client, 8)
	lent := start(first.ctx, client, idempotent(readCall(newArena(t).Alloc(8192))))
	m := first.receive()
	fragile := start(first.ctx, client, nullCall())
	second := listener.accept()
	second.send(replyTo(second.receive(), 8))
	must.OK(t, receive(t, fragile))
	_ = first.trySend(replyPlacing(m, 0)) // the client may close the connection before it acknowledges this
	must.OK(t, receive(t, lent))
}

func TestALossThatACancellationCausesIsNamed(t *testing.T) {
	listener := listen(t, rdmatest.Simulated(t))
	hello := peerHello
	hello.Control, hello.Grant = true, 8
	listener.hello = hello.Bytes() // it claims to take Cancel, and stays silent
	client, server := listener.connect(rpcrdma.ClientConfig{CancelGrace: time.Millisecond})
	neighbour := start(server.ctx, client, nullCall())
	server.receive()
	ctx, cancel := context.WithCancel(server.ctx)
	cancelled := start(ctx, client, readCall(newArena(t).Alloc(8192)))
	m := server.receive()
	cancel()
	must.Match(t, receive(t, cancelled), context.Canceled)
	if server.write(m.Writes[0][0], []byte("late")) == nil {
		t.Fatal("the key still works")
	}
	server.close()
	if err := receive(t, neighbour); !errors.Is(err, oncrpc.ErrOutcomeUnknown) || !strings.Contains(err.Error(), "cancelled call's buffers") {
		t.Errorf("got %v", err)
	}
}

func TestNoOtherPeerSeesAControlMessage(t *testing.T) {
	d := rdmatest.Simulated(t)
	p := newProgram(t)
	server := serve(t, d, p, rpcrdma.ServerConfig{})
	client := usualClient.dial(t, server.Addr())
	equal(t, "whether the server offers them", wire.ParseHello(client.cm.Peer().PrivateData).Control, false)
	client.exchange(wire.Header{XID: 1}, rpcCall(1, procNull, nil))
	must.OK(t, server.Shutdown(testContext(t)))
	client.wantSilentEnd()
}

func TestStatsCountBytesAndFailedHandlers(t *testing.T) {
	d := rdmatest.Simulated(t)
	const size = 50_000
	p := newProgram(t)
	server := serve(t, d, oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		if request.Procedure == procRaw {
			return errors.New("the disk is on fire")
		}
		return p.ServeRPC(ctx, request, reply)
	}), rpcrdma.ServerConfig{})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
	m := newMirrorCall(heap, 0, 0, size, 0).gated()
	ended := start(testContext(t), client, &m.Call)
	receive(t, p.entered)
	if ours, theirs := client.Stats(), server.Stats(); ours.InFlight != 1 || theirs.InFlight != 1 || theirs.Buffered < size || ours.Pinned < 2*size {
		t.Errorf("the client has %+v, and the server %+v", ours, theirs)
	}
	p.open()
	must.OK(t, receive(t, ended))
	must.Match(t, client.Call(testContext(t), &oncrpc.Call{Procedure: procRaw}), oncrpc.ErrSystem)
	must.Match(t, client.Call(testContext(t), &oncrpc.Call{Procedure: 99}), oncrpc.ErrProcedureUnavailable)
	ours, theirs := client.Stats(), server.Stats()
	equal(t, "the failed handlers", theirs.FailedHandlers, 1)
	equal(t, "the bytes in each direction", [2]uint64{ours.BytesSent, ours.BytesReceived}, [2]uint64{theirs.BytesReceived, theirs.BytesSent})
	if min(ours.BytesSent, ours.BytesReceived) < size || max(ours.BytesSent, ours.BytesReceived) > size+1000 {
		t.Errorf("%d bytes were sent, and %d received", ours.BytesSent, ours.BytesReceived)
	}
}

// Each of n callers waits for a credit, and all give up at once.
func BenchmarkCancelQueuedCalls(b *testing.B) {
	for name, n := range map[string]int{"10k": 10_000, "100k": 100_000} {
		b.Run(name, func(b *testing.B) {
			client := dial(b, serve(b, rdmatest.Simulated(b), newProgram(b), rpcrdma.ServerConfig{Credits: 1}).Addr(), rpcrdma.ClientConfig{})
			for b.Loop() {
				b.StopTimer()
				ctx, cancel := context.WithCancel(b.Context())
				var callers sync.WaitGroup
				for range n {
					callers.Go(func() { _ = client.Call(ctx, &oncrpc.Call{Procedure: procGated}) })
				}
				must.Eventually(b, "all wait", func() bool { return client.Stats().InFlight == n })
				b.StartTimer()
				cancel()
				callers.Wait()
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*n), "ns/call")
		})
	}
}
