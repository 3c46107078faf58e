package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

func init() {
	register(suite{
		name: "rpc-cost",
		about: "software cost of one whole pipelined call, with default settings, on the simulated adapter.\n" +
			"The adapter runs between the timed parts, so its own time is left out.",
		rounds:       21,
		instructions: true,
		run:          runRPCCost,
	})
}

const (
	costDepth = 64
	// costBulk is the least that needs a chunk. Each call has buffers of its own, and more would
	// empty the caches in the simulated copies, which a card's do not pass through.
	costBulk = 4 << 10
)

// costRig has a client and a server on one processor, so that each runs only
// when it is being timed.
type costRig struct {
	kernel   *sim.Kernel
	pipeline oncrpc.Pipeline
	done     [costDepth]*oncrpc.Call
}

type sides struct{ client, server stopwatch }

// lap makes each call once.
func (r *costRig) lap(calls []*oncrpc.Call) (took sides, err error) {
	// One reading of the clock is inside each timed part.
	timed := func(watch *stopwatch, part func()) {
		watch.start()
		part()
		watch.stop()
	}
	timed(&took.client, func() { r.pipeline.Start(calls...) })
	for ended := 0; ended < len(calls) && err == nil; {
		// The server spins, and with one processor yields at its first empty poll.
		for r.kernel.Run() > 0 {
			timed(&took.server, runtime.Gosched)
		}
		timed(&took.client, func() {
			var n int
			n, err = r.pipeline.Wait(endedContext, r.done[:])
			ended += n
		})
		if errors.Is(err, context.Canceled) {
			err = nil
			timed(&took.server, runtime.Gosched)
		}
	}
	for _, call := range calls {
		if err == nil && len(call.Buffers) > 0 && len(call.Results.Bulk()) != costBulk {
			err = fmt.Errorf("a short result: %w", errors.Join(call.Err, call.Results.Err()))
		}
		err = errors.Join(err, call.Err)
	}
	return took, err
}

var (
	// endedContext makes Wait return instead of waiting.
	endedContext = func() context.Context {
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		return ctx
	}()
)

func (r *costRig) measurement(call func(i int) oncrpc.Call, side func(sides) time.Duration) measurement {
	calls := make([]*oncrpc.Call, costDepth)
	for i := range calls {
		calls[i] = new(call(i))
	}
	return func() (float64, error) {
		figures := make([]float64, loopsPerFigure())
		for i := range figures {
			took, err := r.lap(calls)
			if err != nil {
				return 0, err
			}
			figures[i] = float64(side(took).Nanoseconds()) / costDepth
		}
		return median(figures), nil
	}
}

func runRPCCost(compare func(comparison) error) (err error) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	library, err := lockedRig()
	if err != nil {
		return fmt.Errorf("open the fake device: %w", err)
	}
	defer func() { err = errors.Join(err, library.close()) }()

	kernel := sim.New(nil)
	defer sys.Use(kernel)()
	defer func() { err = errors.Join(err, kernel.Close()) }()
	arena := frwr.NewArena()
	defer arena.Close()
	var sources, targets [costDepth][]byte
	for i := range costDepth {
		sources[i], targets[i] = arena.Alloc(costBulk), arena.Alloc(costBulk)
	}
	ctx := context.Background()
	server, err := rpcrdma.Listen(ctx, "192.0.2.1", oncrpc.HandlerFunc(func(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		if request.Procedure != 0 {
			reply.Bulk(sources[request.Args.Uint32()%costDepth])
		}
		return nil
	}), &rpcrdma.ServerConfig{Polling: uverbs.Spin})
	if err != nil {
		return err
	}
	defer server.Close()
	go func() { _ = server.Serve() }()
	client, err := rpcrdma.Dial(ctx, "192.0.2.1", nil)
	if err != nil {
		return err
	}
	defer client.Close()
	kernel.Pause()
	defer kernel.Resume()

	r := &costRig{kernel: kernel, pipeline: client.Pipeline()}
	null := func(int) oncrpc.Call { return oncrpc.Call{} }
	bulk := func(i int) oncrpc.Call {
		call := oncrpc.Call{Procedure: 1, Buffers: targets[i : i+1]}
		call.Args.Uint32(uint32(i))
		return call
	}
	round := peer{"libmlx5's bare round", library.measurement(operations()[0]), 1}
	for _, side := range []struct {
		name string
		of   func(sides) time.Duration
	}{
		{"client", func(s sides) time.Duration { return s.client.read() }},
		{"server", func(s sides) time.Duration { return s.server.read() }},
	} {
		plain := r.measurement(null, side.of)
		if err := errors.Join(
			compare(comparison{name: "NULL, " + side.name, unit: "ns", ours: plain, peers: []peer{round}}),
			compare(comparison{name: "a chunk, " + side.name, unit: "ns", ours: r.measurement(bulk, side.of), peers: []peer{{"our NULL call", plain, 0.5}}}),
		); err != nil {
			return err
		}
	}
	return nil
}
