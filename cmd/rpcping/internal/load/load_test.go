package load

import (
	"context"
	"errors"
	"net/netip"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// loops has a Config for each of the three loops.
var loops = map[string]Config{"one at a time": {}, "pipelined": {Depth: 8}, "open": {Depth: 8, Rate: 1e5}}

// connect returns clients of a server that shows each call's number, from 1, to before.
func connect(t *testing.T, connections int, before func(ctx context.Context, n int64) error) (clients []oncrpc.Client, served *atomic.Int64) {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	d, handler, served := rdmatest.Simulated(t), pingprog.NewHandler(), new(atomic.Int64)
	server, err := rpcrdma.Listen(t.Context(), netip.AddrPortFrom(d.Addr, 0).String(),
		oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
			if err := before(ctx, served.Add(1)); err != nil {
				return err
			}
			return handler.ServeRPC(ctx, request, reply)
		}), nil)
	check(err)
	go func() { _ = server.Serve() }()
	t.Cleanup(func() { check(errors.Join(server.Close(), handler.Close())) })
	for range connections {
		client, err := rpcrdma.Dial(t.Context(), server.Addr().String(), nil)
		check(err)
		t.Cleanup(func() { check(client.Close()) })
		clients = append(clients, client)
	}
	return clients, served
}

func proceed(context.Context, int64) error { return nil }

func eachLoop(t *testing.T, test func(*testing.T, Config)) {
	for name, config := range loops {
		t.Run(name, func(t *testing.T) { test(t, config) })
	}
}

func TestCountsAreExact(t *testing.T) {
	eachLoop(t, func(t *testing.T, config Config) {
		clients, served := connect(t, 3, proceed)
		config.Spec = pingprog.Spec{Op: pingprog.Read, Size: 5000, Verify: true}
		config.Limit, config.Warmup = Limit{Calls: 101}, Limit{Calls: 5}
		r, err := Run(t.Context(), clients, config)
		if err != nil || r.Calls != 303 || r.Errors != 0 || r.Bytes != 303*5000 || served.Load() != 318 {
			t.Fatalf("%+v, %v; the server saw %d calls", r, err, served.Load())
		}
		var bucketed int64
		for _, b := range r.Buckets(10) {
			bucketed += b.Calls
		}
		if bucketed != r.Calls {
			t.Errorf("the histogram has %d calls", bucketed)
		}
	})
}

func TestDurationEndsTheRun(t *testing.T) {
	eachLoop(t, func(t *testing.T, config Config) {
		clients, served := connect(t, 1, proceed)
		config.Limit.Duration = 20 * time.Millisecond
		if r, err := Run(t.Context(), clients, config); err != nil || r.Calls != served.Load() {
			t.Errorf("%+v, %v; the server saw %d calls", r, err, served.Load())
		}
	})
}

func TestFirstFailureEndsTheRun(t *testing.T) {
	eachLoop(t, func(t *testing.T, config Config) {
		clients, served := connect(t, 2, func(_ context.Context, n int64) error {
			if n == 50 {
				return oncrpc.ErrGarbageArgs
			}
			return nil
		})
		r, err := Run(t.Context(), clients, config)
		if !errors.Is(err, oncrpc.ErrGarbageArgs) || r.Errors != 1 || r.Calls != served.Load()-1 {
			t.Errorf("%+v, %v; the server saw %d calls", r, err, served.Load())
		}
	})
}

func TestOneLostCallTimesOut(t *testing.T) {
	eachLoop(t, func(t *testing.T, config Config) {
		clients, _ := connect(t, 1, func(ctx context.Context, n int64) error {
			if n == 20 {
				<-ctx.Done()
			}
			return nil
		})
		config.Timeout = 100 * time.Millisecond
		if r, err := Run(t.Context(), clients, config); !errors.Is(err, ErrTimeout) || r.Errors == 0 {
			t.Errorf("%+v, %v", r, err)
		}
	})
}

func TestInterruptionIsNoFailure(t *testing.T) {
	eachLoop(t, func(t *testing.T, config Config) {
		ctx, interrupt := context.WithCancel(t.Context())
		defer interrupt()
		clients, _ := connect(t, 1, func(ctx context.Context, n int64) error {
			if n == 100 {
				interrupt()
				<-ctx.Done()
			}
			return nil
		})
		if r, err := Run(ctx, clients, config); err != nil || r.Errors != 0 || r.Calls < 90 {
			t.Errorf("%+v, %v", r, err)
		}
	})
}

// A closed loop would show one slow call here, and 99 fast ones.
func TestOpenLoopCountsTheWaitToStart(t *testing.T) {
	const stall = 200 * time.Millisecond
	clients, _ := connect(t, 1, func(_ context.Context, n int64) error {
		if n == 1 {
			time.Sleep(stall)
		}
		return nil
	})
	r, err := Run(t.Context(), clients, Config{Rate: 1000, Limit: Limit{Calls: 100}})
	if err != nil || r.Percentile(0) < stall/2 {
		t.Errorf("the shortest round trip is %v, %v", r.Percentile(0), err)
	}
}

func TestNoAllocationForACall(t *testing.T) {
	eachLoop(t, func(t *testing.T, config Config) {
		const calls = 10_000
		client := new(instant)
		config.Limit, config.Timeout = Limit{Calls: calls}, time.Minute
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		r, err := Run(t.Context(), []oncrpc.Client{client}, config)
		runtime.ReadMemStats(&after)
		if n := after.Mallocs - before.Mallocs; err != nil || r.Calls != calls || n > calls/50 {
			t.Errorf("%d calls made %d allocations, %v", r.Calls, n, err)
		}
	})
}

func BenchmarkLoop(b *testing.B) {
	for name, depth := range map[string]int{"depth=1": 1, "depth=64": 64} {
		b.Run(name, func(b *testing.B) {
			if _, err := Run(b.Context(), []oncrpc.Client{new(instant)}, Config{Depth: depth, Limit: Limit{Calls: int64(b.N)}}); err != nil {
				b.Fatal(err)
			}
		})
	}
}

// instant is a client whose calls succeed at once, which leaves only the loop's own cost.
type instant struct{ started []*oncrpc.Call }

func (*instant) Call(context.Context, *oncrpc.Call) error { return nil }
func (*instant) Close() error                             { return nil }
func (*instant) Cancel(error)                             {}
func (c *instant) Pipeline() oncrpc.Pipeline              { return c }
func (c *instant) Start(calls ...*oncrpc.Call)            { c.started = append(c.started, calls...) }

func (c *instant) Wait(_ context.Context, done []*oncrpc.Call) (int, error) {
	n := copy(done, c.started)
	c.started = c.started[:0]
	return n, nil
}
