package rpcrdma_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

// bench is a client and a server on a simulated adapter that a test can upset.
type bench struct {
	*sim.Kernel
	program            *program
	server             *rpcrdma.Server
	client             *rpcrdma.Client
	arena              *frwr.Arena
	journal            journal
	clientQP, serverQP uint32
}

func newBench(t *testing.T, config rpcrdma.ClientConfig) *bench {
	kernel, d := simtest.Use(t, nil)
	b := &bench{Kernel: kernel, program: newProgram(t), arena: newArena(t)}
	b.server = serve(t, d, b.program, rpcrdma.ServerConfig{})
	config.Trace = func(event rpcrdma.Event) {
		// A call is handed back right after the event for its last key.
		if _, live := b.Key(event.Key); live && (event.Kind == rpcrdma.Revoked || event.Kind == rpcrdma.RemoteInvalidated) {
			t.Errorf("key %#x is taken for dead, and is live", event.Key)
		}
		b.journal.trace(event)
	}
	b.client = dial(t, b.server.Addr(), config)
	must.OK(t, b.client.Call(testContext(t), nullCall()))
	b.clientQP, b.serverQP = b.QPs()[0].Num, b.QPs()[0].Peer
	return b
}

func (b *bench) sealed(t *testing.T, m *mirrorCall) {
	t.Helper()
	for _, item := range m.Args.Items() {
		if b.Exposed(item.Data) {
			t.Fatal("an argument is still open after its call has ended")
		}
	}
	for _, buffer := range m.Buffers {
		if b.Exposed(buffer) {
			t.Fatal("a result's buffer is still open after its call has ended")
		}
	}
}

func (b *bench) neverBroke(t *testing.T, rules ...connectx.Rule) {
	t.Helper()
	for _, violation := range b.Violations() {
		for _, rule := range rules {
			if violation.Rule == rule {
				t.Fatal(violation)
			}
		}
	}
}

// Each call has two windows, so the client's queue holds, in order, the binds,
// the sends and the invalidations.
func TestAFaultAtEachStepEndsEachCallAndEachKeyOnce(t *testing.T) {
	const calls = 3
	for _, fault := range []connectx.Fault{connectx.Flush, connectx.FlushApplied, connectx.Fail, connectx.Duplicate} {
		for op, count := range map[connectx.Op]int{connectx.OpBind: 2 * calls, connectx.OpSend: calls, connectx.OpReceive: calls, connectx.OpLocalInvalidate: 2 * calls} {
			for position := range count {
				t.Run(fmt.Sprintf("%v/%v/%d", fault, op, position), func(t *testing.T) {
					b := newBench(t, rpcrdma.ClientConfig{})
					injected := b.Inject(fault, connectx.Match{Op: op, QP: b.clientQP, Skip: position})
					b.Inject(connectx.Duplicate, connectx.Match{QP: b.clientQP, Flushed: true})
					pipeline := b.client.Pipeline()
					// The second round would bind a window that was wrongly kept.
					for round := range 2 {
						var batch []*oncrpc.Call
						for i := range calls {
							m := newMirrorCall(b.arena.Alloc, round*calls+i, 0, 9000, 0)
							m.Idempotent = true
							batch = append(batch, &m.Call)
						}
						pipeline.Start(batch...)
						ended := drain(testContext(t), pipeline)
						equal(t, "the number of calls back", len(ended), calls)
						for _, call := range ended {
							call.Tag.(*mirrorCall).verify(t)
							b.sealed(t, call.Tag.(*mirrorCall))
						}
					}
					equal(t, "whether the fault happened", injected.Fired(), true)
					equal(t, "the number of calls ended", b.client.Stats().Calls, 1+2*calls)
					if reconnects := b.client.Stats().Reconnects; reconnects > 1 || fault == connectx.Duplicate && reconnects > 0 {
						t.Fatalf("the fault cost %d connections", reconnects)
					}
					b.neverBroke(t, connectx.BadBind, connectx.BadInvalidation, connectx.DoubleInvalidation, connectx.WindowOutlived, connectx.CQOverrun)
				})
			}
		}
	}
}

func TestARepeatedCompletionDoesNotRunACallTwice(t *testing.T) {
	b := newBench(t, rpcrdma.ClientConfig{})
	b.OnWork(func(connectx.Work) connectx.Fault { return connectx.Duplicate })
	for i := range 100 {
		newMirrorCall(b.arena.Alloc, i, 0, i*100, 0).roundTrip(testContext(t), t, b.client)
	}
	equal(t, "the number of runs", b.program.runs.Load(), 101)
	equal(t, "the number of replies seen twice", b.client.Stats().Dropped, 0)
}

func TestACallDoesNotEndBeforeItsInvalidationIsConfirmed(t *testing.T) {
	b := newBench(t, rpcrdma.ClientConfig{})
	held := b.Inject(connectx.Hold, connectx.Match{Op: connectx.OpLocalInvalidate, Skip: 1})
	m := newMirrorCall(b.arena.Alloc, 0, 0, 9000, 0)
	ended := start(testContext(t), b.client, &m.Call)
	must.Eventually(t, "one key is dead", func() bool { return held.Fired() && b.client.Stats().Revocations == 1 })
	equal(t, "the number of calls ended", b.client.Stats().Calls, 1)
	b.Release()
	must.OK(t, receive(t, ended))
	b.sealed(t, m)
}

func TestAMessageStaysInPlaceUntilItsSendCompletes(t *testing.T) {
	b := newBench(t, rpcrdma.ClientConfig{})
	b.Inject(connectx.HoldCompletion, connectx.Match{Op: connectx.OpSend, QP: b.clientQP})
	pipeline := b.client.Pipeline()
	const calls, size = 40, 3000
	for i := range calls {
		pipeline.Start(&newMirrorCall(heap, i, size).Call)
	}
	// Replies come, but free no room: the ring holds ten such messages.
	must.Eventually(t, "all calls that were sent are answered", func() bool {
		return b.client.Stats().Calls == uint64(len(b.journal.of(rpcrdma.CallSent)))
	})
	if sent := len(b.journal.of(rpcrdma.CallSent)); sent*size > 32<<10+size {
		t.Fatalf("%d messages were built with no send completed", sent)
	}
	b.Release()
	for _, call := range drain(testContext(t), pipeline) {
		call.Tag.(*mirrorCall).verify(t)
	}
}

func TestCloseEndsCallsThatWaitForRoomInTheSendQueue(t *testing.T) {
	b := newBench(t, rpcrdma.ClientConfig{})
	held := b.Inject(connectx.Hold, connectx.Match{QP: b.clientQP})
	var ended []<-chan error
	for i := range 64 {
		ended = append(ended, start(context.Background(), b.client, &newMirrorCall(heap, i, 3900).Call))
	}
	must.Eventually(t, "the queue is stuck", func() bool { return held.Fired() && b.client.Stats().CreditStalls > 0 })
	must.OK(t, b.client.Close())
	for _, each := range ended {
		must.Match(t, receive(t, each), oncrpc.ErrClosed)
	}
}

func TestAFullSendQueueOnlyDelaysCalls(t *testing.T) {
	b := newBench(t, rpcrdma.ClientConfig{})
	pipeline := b.client.Pipeline()
	for range 2 { // the first round raises the grant
		b.Inject(connectx.Hold, connectx.Match{QP: b.clientQP})
		for i := range 100 {
			pipeline.Start(&newMirrorCall(b.arena.Alloc, i, 0, 5000, 0, 5000, 0, 5000, 0).Call)
		}
		b.Release()
		for _, call := range drain(testContext(t), pipeline) {
			call.Tag.(*mirrorCall).verify(t)
		}
	}
	equal(t, "the number of disconnects", b.client.Stats().Disconnects, 0)
}

func TestAFailureToAddReceivesOnlyNarrowsTheWindow(t *testing.T) {
	for step := 1; step <= 8; step++ {
		t.Run(fmt.Sprint(step), func(t *testing.T) {
			b := newBench(t, rpcrdma.ClientConfig{})
			failure := b.FailSyscall(sim.RegisterMR, step, syscall.ENOMEM)
			pipeline := b.client.Pipeline()
			for range 1000 {
				pipeline.Start(nullCall())
			}
			for _, call := range drain(testContext(t), pipeline) {
				must.OK(t, call.Err)
			}
			equal(t, "whether the registration failed", failure.Fired(), true)
			b.neverBroke(t, connectx.ReceiverNotReady)
		})
	}
}

// Ending a key twice crashes rxe, so this runs only here.
func TestCancellingAgainstALateReplyInvalidatesAtMostOnce(t *testing.T) {
	for _, replyFirst := range []bool{true, false} {
		t.Run(fmt.Sprint("reply first ", replyFirst), func(t *testing.T) {
			b := newBench(t, rpcrdma.ClientConfig{CancelGrace: time.Millisecond})
			neighbour := start(testContext(t), b.client, &newMirrorCall(heap, 0, 0).gated().Call) // keeps the connection up
			receive(t, b.program.entered)
			var localInvalidations atomic.Int64
			var arrived atomic.Bool
			b.OnWork(func(work connectx.Work) connectx.Fault {
				switch {
				case work.Op == connectx.OpLocalInvalidate:
					localInvalidations.Add(1)
				case !replyFirst && work.Op == connectx.OpSendInvalidate:
					arrived.Store(true)
					return connectx.Hold
				case replyFirst && work.Op == connectx.OpReceive && work.QP == b.clientQP:
					arrived.Store(true)
					return connectx.HoldCompletion
				}
				return connectx.NoFault
			})
			ctx, cancel := context.WithCancel(testContext(t))
			buffer := b.arena.Alloc(8192)
			ended := start(ctx, b.client, readCall(buffer))
			must.Eventually(t, "the reply is on its way", arrived.Load)
			cancel()
			must.Match(t, receive(t, ended), context.Canceled)
			equal(t, "whether the buffer is open", b.Exposed(buffer), false)
			b.OnWork(nil)
			b.Release()
			must.OK(t, b.client.Call(testContext(t), nullCall()))
			equal(t, "the number of local invalidations", localInvalidations.Load(), 0)
			b.neverBroke(t, connectx.DoubleInvalidation)
			if b.program.open(); replyFirst {
				must.OK(t, receive(t, neighbour)) // the server used no dead key
			}
		})
	}
}

func TestRemovingTheDeviceEndsCallsAndFreesIt(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	p := newProgram(t)
	server := serveAt(t, ":0", p, rpcrdma.ServerConfig{})
	client, err := rpcrdma.Dial(testContext(t), fmt.Sprint(d.Addr, ":", server.Addr().Port()), nil)
	must.OK(t, err)
	defer func() { must.OK(t, client.Close()) }()
	ended := start(testContext(t), client, &newMirrorCall(newArena(t).Alloc, 0, 0, 9000, 0).gated().Call)
	receive(t, p.entered)
	kernel.RemoveDevice(d.Name)
	must.Match(t, receive(t, ended), uverbs.ErrDeviceRemoved, oncrpc.ErrOutcomeUnknown)
	must.Eventually(t, "the device is let go", func() bool { return kernel.Usage().Contexts == 0 })
	kernel.RestoreDevice(d.Name)
	must.OK(t, client.Call(testContext(t), nullCall()))
}

// The adapter completes a request inside its post, and the callers overwrite
// their calls at once. The race detector sees any look at a call after that.
func TestTracingLooksAtNoCallThatHasEnded(t *testing.T) {
	b := newBench(t, rpcrdma.ClientConfig{})
	var callers sync.WaitGroup
	ctx := testContext(t)
	for range 4 {
		callers.Go(func() {
			call := new(oncrpc.Call)
			for i := range 200 {
				*call = oncrpc.Call{Program: testProgram, Version: 1, Procedure: uint32(i % 2 * 99)}
				call.Args.Opaque(make([]byte, i%3*3000))
				_ = b.client.Call(ctx, call)
			}
		})
	}
	callers.Wait()
	sent := map[uint32]bool{}
	for _, event := range b.journal.of(rpcrdma.CallSent) {
		sent[event.XID] = true
	}
	refused := 0
	for _, event := range b.journal.of(rpcrdma.CallEnded) {
		if errors.Is(event.Err, oncrpc.ErrProcedureUnavailable) {
			refused++
		}
		delete(sent, event.XID)
	}
	equal(t, "the calls with no event for their end, and those refused", [2]int{len(sent), refused}, [2]int{0, 400})
}

func TestEveryKindOfEventFires(t *testing.T) {
	kernel, d := simtest.Use(t, &sim.Config{LockLimit: usualLockLimit})
	var events journal
	var log bytes.Buffer
	toLog := rpcrdma.SlogTrace(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug})))
	trace := func(event rpcrdma.Event) {
		events.trace(event)
		toLog(event)
	}
	p, ctx := newProgram(t), testContext(t)
	server := serve(t, d, oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		if request.Program != testProgram {
			return errors.New("on purpose")
		}
		return p.ServeRPC(ctx, request, reply)
	}), rpcrdma.ServerConfig{Trace: trace, MaxConnections: 2})
	windows := dial(t, server.Addr(), rpcrdma.ClientConfig{Trace: trace})
	perCall := dial(t, server.Addr(), rpcrdma.ClientConfig{Trace: trace, Strategy: frwr.PerCall})
	if _, err := rpcrdma.Dial(ctx, server.Addr().String(), nil); err == nil {
		t.Fatal("a third client got in")
	}
	pipeline := perCall.Pipeline()
	var large []*oncrpc.Call
	for i := range 4 {
		large = append(large, &newMirrorCall(heap, i, 0, 1<<20, 0).Call)
	}
	for range 300 {
		large = append(large, nullCall())
	}
	pipeline.Start(large...)
	drain(ctx, pipeline)
	must.OK(t, perCall.Close())
	newMirrorCall(heap, 0, 9000).roundTrip(ctx, t, windows)
	must.OK(t, windows.Call(ctx, readCall(make([]byte, 8192))))
	understated := newMirrorCall(heap, 0, 9000)
	understated.MaxResults = 1
	must.Match(t, windows.Call(ctx, &understated.Call), rpcrdma.ErrChunk)

	must.Match(t, windows.Call(ctx, new(oncrpc.Call)), oncrpc.ErrSystem)
	pipeline = windows.Pipeline()
	pipeline.Start(&newMirrorCall(heap, 0, 0).gated().Call)
	receive(t, p.entered)
	pipeline.Cancel(nil)
	drain(ctx, pipeline)

	resent := newMirrorCall(heap, 0, 0).gated()
	resent.Idempotent = true
	pipeline.Start(&resent.Call)
	brief, cancel := context.WithCancel(ctx)
	callback := make(chan error)
	peer := receive(t, p.entered)
	go func() { callback <- peer.Call(brief, nullCall()) }()
	must.Eventually(t, "the callback is dropped", func() bool { return windows.Stats().Dropped == 1 })
	cancel()
	must.Match(t, receive(t, callback), context.Canceled)
	must.Eventually(t, "one connection is left", func() bool { return len(kernel.QPs()) == 2 })
	kernel.FailQP(kernel.QPs()[0].Num)
	p.open()
	drain(ctx, pipeline)
	must.OK(t, server.Shutdown(ctx))
	must.OK(t, windows.Close())

	for kind := rpcrdma.Connected; !strings.HasPrefix(kind.String(), "EventKind("); kind++ {
		if len(events.of(kind)) == 0 || !strings.Contains(strings.ReplaceAll(log.String(), `"`, ""), "msg="+kind.String()+" peer=") {
			t.Errorf("the event %q never fired, or was not logged", kind)
		}
	}
}
