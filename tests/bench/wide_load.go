package main

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// load is a way to make calls. Each caller is a goroutine, and they take the
// connections in turn, so that any beyond their number stay idle.
type load struct {
	connections, callers int
	// depth is that of each caller's pipeline. With none, it makes blocking calls.
	depth int
	call  func(*frwr.Arena) *oncrpc.Call
	// processors, if set, is GOMAXPROCS. With cpu the figure is this process's CPU time.
	processors int
	cpu        bool
}

// loop makes some calls, and returns how many.
type loop func() (int, error)

func (r wideRig) measurement(l load) measurement {
	return func() (figure float64, err error) {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(l.processors))
		arena := frwr.NewArena()
		defer arena.Close()
		clients, err := r.dial(l.connections, l.call(arena))
		defer func() { err = errors.Join(err, closeAll(clients)) }()
		if err != nil {
			return 0, err
		}
		loops := make([]loop, l.callers)
		for i := range loops {
			loops[i] = l.loop(clients[i%len(clients)], arena)
		}
		// Credits grow, memory is registered and each ring's pages are touched with the first calls.
		span := r.span + time.Duration(min(l.connections, l.callers))*time.Millisecond/2
		if _, err := timeLoops(span, loops...); err != nil {
			return 0, err
		}
		if !l.cpu {
			return timeLoops(span, loops...)
		}
		began, used := time.Now(), cpuTime()
		each, err := timeLoops(span, loops...)
		return each * float64(cpuTime()-used) / float64(time.Since(began)), err
	}
}

func (l load) loop(client *rpcrdma.Client, arena *frwr.Arena) loop {
	ctx := context.Background()
	if l.depth == 0 {
		call := l.call(arena)
		return func() (int, error) { return 1, client.Call(ctx, call) }
	}
	pipeline, calls := client.Pipeline(), make([]*oncrpc.Call, l.depth)
	for i := range calls {
		calls[i] = l.call(arena)
	}
	free := len(calls)
	return func() (_ int, err error) {
		pipeline.Start(calls[:free]...)
		free, err = pipeline.Wait(ctx, calls)
		for i := 0; i < free && err == nil; i++ {
			err = calls[i].Err
		}
		return free, err
	}
}

// timeLoops runs each loop on a goroutine, at least once and for about span. It
// returns the elapsed microseconds for each call.
func timeLoops(span time.Duration, loops ...loop) (float64, error) {
	var running sync.WaitGroup
	var over atomic.Bool
	var total atomic.Int64
	counting.begin()
	errs, start := make([]error, len(loops)), time.Now()
	time.AfterFunc(span, func() { over.Store(true) })
	for i, each := range loops {
		running.Go(func() {
			calls, err := each()
			for err == nil && !over.Load() {
				var more int
				more, err = each()
				calls += more
			}
			errs[i] = err
			total.Add(int64(calls))
		})
	}
	running.Wait()
	elapsed := time.Since(start)
	counting.end(float64(total.Load()))
	return elapsed.Seconds() * 1e6 / float64(total.Load()), errors.Join(errs...)
}

// dial makes connections, and one call on each. After an error too, the caller
// closes them.
func (r wideRig) dial(n int, first *oncrpc.Call) (clients []*rpcrdma.Client, err error) {
	for len(clients) < n && err == nil {
		var client *rpcrdma.Client
		if client, err = rpcrdma.Dial(context.Background(), r.address, nil); err == nil {
			clients = append(clients, client)
			err = client.Call(context.Background(), first)
		}
	}
	return clients, err
}

func closeAll(clients []*rpcrdma.Client) error {
	var closing sync.WaitGroup
	errs := make([]error, len(clients))
	for i, client := range clients {
		closing.Go(func() { errs[i] = client.Close() })
	}
	closing.Wait()
	return errors.Join(errs...)
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it cannot fail
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
