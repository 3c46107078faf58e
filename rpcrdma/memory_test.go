package rpcrdma_test

import (
	"context"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

const usualLockLimit = 8 << 20

// limited runs a test on each device with 8 MiB of locked memory.
func limited(t *testing.T, test func(t *testing.T, d *rdmatest.Device)) {
	t.Run("sim", func(t *testing.T) {
		_, d := simtest.Use(t, &sim.Config{LockLimit: usualLockLimit})
		test(t, d)
	})
	rdmatest.Unprivileged(t, usualLockLimit, test)
}

func TestLargeCallsShareALimitOf8MiB(t *testing.T) {
	limited(t, func(t *testing.T, d *rdmatest.Device) {
		server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{})
		ctx, arena := testContext(t), newArena(t)
		depth := 16
		if !d.Simulated {
			depth = 3
		}
		var callers sync.WaitGroup
		var calls []*mirrorCall
		for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
			for _, alloc := range []func(int) []byte{heap, arena.Alloc} {
				pipeline := dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy}).Pipeline()
				for range depth {
					calls = append(calls, newMirrorCall(alloc, len(calls), 0, 1<<20, 0))
					pipeline.Start(&calls[len(calls)-1].Call)
				}
				callers.Go(func() { drain(ctx, pipeline) })
			}
		}
		callers.Wait()
		for _, m := range calls {
			m.verify(t)
		}
	})
}

func TestACallThatCanNeverFitFailsAtOnceAndNamesTheLimit(t *testing.T) {
	limited(t, func(t *testing.T, d *rdmatest.Device) {
		p := newProgram(t)
		client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{})
		err := client.Call(context.Background(), readCall(make([]byte, usualLockLimit)))
		must.Match(t, err, uverbs.ErrLockedMemory)
		knownUnsent(t, err)
		if !strings.Contains(err.Error(), "8388608") || !strings.Contains(err.Error(), "ulimit -l") {
			t.Fatalf("the error names no limit or cure: %v", err)
		}
		must.OK(t, client.Call(testContext(t), readCall(make([]byte, 2<<20))))
		equal(t, "the number of calls that ran", p.runs.Load(), 1)
	})
}

func TestAServerThatCanPinNoBulkMemoryStillMovesIt(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		for _, maxPinned := range []int64{1, 300 << 10} { // through its ring, and through staging buffers
			client := dial(t, serve(t, d, newProgram(t), rpcrdma.ServerConfig{MaxPinned: maxPinned}).Addr(), rpcrdma.ClientConfig{})
			pipeline := client.Pipeline()
			for i, sizes := range [][]int{{0}, {0, 700_001, 0}, {300_002}, {5, 200_003, 7, 8193, 0}, {3000}} {
				pipeline.Start(&newMirrorCall(heap, i, sizes...).Call)
			}
			for _, call := range drain(testContext(t), pipeline) {
				call.Tag.(*mirrorCall).verify(t)
			}
		}
	})
}

func TestWith8MiBAServerServes32Connections(t *testing.T) {
	_, d := simtest.Use(t, &sim.Config{LockLimit: usualLockLimit})
	server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{})
	// The clients' own memory counts too, as they are in the same process.
	var clients []*rpcrdma.Client
	for range 24 {
		clients = append(clients, dial(t, server.Addr(), rpcrdma.ClientConfig{}))
	}
	if each := sys.Current().Ledger().Pinned() / int64(2*len(clients)); 32*each > usualLockLimit*5/8 {
		t.Fatalf("a connection pins %d bytes, so 32 leave no room for the server's share", each)
	}
	for _, client := range clients {
		must.OK(t, client.Call(testContext(t), nullCall()))
	}
}

func TestCallsAllocateNothing(t *testing.T) {
	if sys.RaceEnabled {
		t.Skip("the race detector's build allocates where the normal one does not")
	}
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		server := serveExactly(t, anyPort(d), newProgram(t), nil)
		client := dialExactly(t, server.Addr(), &rpcrdma.ClientConfig{Strategy: frwr.Windows})
		ctx, arena, pipeline := testContext(t), newArena(t), client.Pipeline()
		for name, call := range map[string]*oncrpc.Call{
			"no arguments": nullCall(),
			"inline":       &newMirrorCall(heap, 0, 0, 1000, 0).Call,
			"chunks":       &newMirrorCall(arena.Alloc, 0, 0, 64<<10, 0).Call,
		} {
			batch := []*oncrpc.Call{call}
			both := func() {
				must.OK(t, client.Call(ctx, call))
				pipeline.Start(batch...)
				_, err := pipeline.Wait(ctx, batch)
				must.OK(t, err)
				must.OK(t, call.Err)
			}
			for range 20 {
				both()
			}
			// The count is the whole process's: the server's, and once a second that
			// of rdmacm's look at the devices, which the median escapes.
			var allocations [21]float64
			for i := range allocations {
				allocations[i] = testing.AllocsPerRun(1, both)
			}
			slices.Sort(allocations[:])
			equal(t, "the allocations with "+name, allocations[len(allocations)/2], 0)
		}
	})
}

func TestArenaBuffersMoveWithNoCopyAndNoRegistration(t *testing.T) {
	d := rdmatest.Simulated(t)
	client, server := listen(t, d).connect(rpcrdma.ClientConfig{})
	arena := newArena(t)
	argument, result := arena.Alloc(64<<10), arena.Alloc(64<<10)
	call := idempotent(readCall(result))
	call.Args.Bulk(argument)
	ended := start(server.ctx, client, call)
	m := server.receive()
	// A copy made for sending would not show this, nor one for receiving that.
	copy(argument, "changed after the call was sent")
	data, err := server.read(m.Reads[0].Segment)
	must.OK(t, err)
	must.OK(t, server.write(m.Writes[0][0], data))
	equal(t, "the result, before the reply", string(result[:7]), "changed")
	server.send(replyPlacing(m, 7))
	must.OK(t, receive(t, ended))
	equal(t, "the number of registrations", client.Stats().Registrations, 0)
}

func TestOneProcessorIsEnough(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	d := rdmatest.Simulated(t)
	for _, polling := range []uverbs.Polling{uverbs.Adaptive, uverbs.Spin, uverbs.Sleep} {
		server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{Polling: polling})
		client := dial(t, server.Addr(), rpcrdma.ClientConfig{Polling: polling})
		for i := range 50 {
			newMirrorCall(heap, i, 0, i*200, 0).roundTrip(testContext(t), t, client)
		}
		must.OK(t, client.Close())
	}
}
