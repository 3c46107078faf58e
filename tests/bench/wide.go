package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func init() {
	register(suite{
		name: "wide-sim",
		about: "elapsed time for each call under many kinds of load, with default settings, on the simulated adapter.\n" +
			"Client, server and adapter share this process, and the figures hold the software cost of all three.",
		rounds: 7,
		run:    runWideSimulated,
	})
	register(suite{
		name:   "wide-rxe",
		about:  "elapsed time for each call under many kinds of load, with default settings, to `rpcping serve` in the guest.",
		rounds: 3,
		guest:  guest.RXE,
		run:    runWideRXE,
	})
}

const (
	manyConnections = 256
	// noGrowth is the goal of a cost that must not grow, with room for noise.
	noGrowth = 0.9
)

// wideRig makes calls to a server of pingprog.
type wideRig struct {
	address string
	// span is how long the calls of one figure go on.
	span time.Duration
}

func runWideSimulated(compare func(comparison) error) (err error) {
	kernel := sim.New(nil)
	defer sys.Use(kernel)()
	defer func() { err = errors.Join(err, kernel.Close()) }()
	handler := pingprog.NewHandler()
	defer handler.Close()
	server, err := serve(handler)
	if err != nil {
		return err
	}
	defer server.Close()
	r := wideRig{address: server.Addr().String(), span: 30 * time.Millisecond}
	if err := r.compareLoads(compare); err != nil {
		return err
	}
	return r.compareStream(compare)
}

// serve starts a server in this process.
func serve(handler oncrpc.Handler) (*rpcrdma.Server, error) {
	server, err := rpcrdma.Listen(context.Background(), guestHost+":0", handler, nil)
	if err == nil {
		go func() { _ = server.Serve() }()
	}
	return server, err
}

func runWideRXE(compare func(comparison) error) error {
	server, err := startRpcpingServer()
	if err != nil {
		return err
	}
	defer server.stop()
	if err := (wideRig{address: server.address, span: 150 * time.Millisecond}).compareLoads(compare); err != nil {
		return err
	}
	return compareIdleServer(compare)
}

func (r wideRig) compareLoads(compare func(comparison) error) (err error) {
	var all []comparison
	against := func(name string, l load, baseName string, base load, goal float64) {
		all = append(all, comparison{name: name, unit: "µs", operations: 1, ours: r.measurement(l), peers: []peer{{baseName, r.measurement(base), goal}}})
	}
	one := load{connections: 1, callers: 1, call: nullCall}
	for _, n := range []int{2, 16, 1000} {
		against(fmt.Sprint(n, " goroutines"), load{connections: 1, callers: n, call: nullCall}, "1 goroutine", one, 0)
	}
	for _, n := range []int{4, 32, 1024} {
		against(fmt.Sprint("depth ", n), load{connections: 1, callers: 1, depth: n, call: nullCall}, "depth 1", one, noGrowth)
	}
	for _, n := range []int{2, 16, manyConnections, 4 * manyConnections} {
		against(fmt.Sprint(n, " busy connections"), load{connections: n, callers: n, call: nullCall}, "1 connection", one, 1/1.5)
	}
	for _, n := range []int{1, 16, manyConnections} {
		usual := load{connections: n, callers: n, call: nullCall, cpu: true}
		crowded := usual
		crowded.processors = 64
		against(fmt.Sprint(n, " busy, GOMAXPROCS=64, CPU"), crowded, "one for each core", usual, 1/1.5)
	}
	against(fmt.Sprint("1 busy among ", manyConnections), load{connections: manyConnections, callers: 1, call: nullCall}, "1 connection", one, noGrowth)
	for _, op := range []pingprog.Op{pingprog.Read, pingprog.Write} {
		for _, size := range []int{0, 1 << 10, 4 << 10, 64 << 10, 1 << 20, 16 << 20} {
			inArena := load{connections: 1, callers: 1, call: func(arena *frwr.Arena) *oncrpc.Call { return bulkCall(op, arena.Alloc(size)) }}
			inHeap := load{connections: 1, callers: 1, call: func(*frwr.Arena) *oncrpc.Call { return bulkCall(op, make([]byte, size)) }}
			against(fmt.Sprintf("%v %d KiB, heap", op, size>>10), inHeap, "arena", inArena, 0)
		}
	}
	pool := make([]byte, 3_000_000)
	adopted, err := frwr.Adopt(pool, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, adopted.Release(context.Background())) }()
	for _, size := range []int{50_000, len(pool)} {
		inArena := load{connections: 1, callers: 1, call: func(arena *frwr.Arena) *oncrpc.Call { return bulkCall(pingprog.Read, arena.Alloc(size)) }}
		inPool := load{connections: 1, callers: 1, call: func(*frwr.Arena) *oncrpc.Call { return bulkCall(pingprog.Read, pool[:size]) }}
		against(fmt.Sprintf("read %d kB, adopted", size/1000), inPool, "arena", inArena, noGrowth)
	}
	setUp := func() (float64, error) {
		return timeLoops(r.span, func() (int, error) {
			clients, err := r.dial(1, new(oncrpc.Call))
			return 1, errors.Join(err, closeAll(clients))
		})
	}
	all = append(all, comparison{name: "dial, call and close", unit: "µs", operations: 1, ours: setUp, peers: []peer{{"one more call", r.measurement(one), 0}}})
	if err := compareAll(compare, all...); err != nil {
		return err
	}
	return r.compareCancel(compare)
}

func nullCall(*frwr.Arena) *oncrpc.Call { return new(oncrpc.Call) }

func bulkCall(op pingprog.Op, data []byte) *oncrpc.Call {
	call := &oncrpc.Call{Program: pingprog.Program, Version: pingprog.Version, Procedure: uint32(op), MaxResults: 4}
	call.Args.Uint32(0)
	if op == pingprog.Read {
		call.Args.Uint32(uint32(len(data)))
		call.Buffers = [][]byte{data}
	} else {
		call.Args.Bool(false)
		call.Args.Bulk(data)
	}
	return call
}
