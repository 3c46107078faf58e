// Package load makes RPC calls as fast as they complete, or at a fixed rate,
// and measures their round trips. Its loops allocate nothing and set no timer
// for a call.
package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// ErrTimeout marks a call that got no reply within Config.Timeout.
var ErrTimeout = errors.New("no reply")

// Limit ends a phase at whichever bound comes first. A zero field is no bound.
type Limit struct {
	Calls    int64 // on each connection
	Duration time.Duration
}

// Config describes a run.
type Config struct {
	Spec pingprog.Spec
	// Limit ends the measured calls. If it is zero, only the context does.
	Limit Limit
	// Warmup ends the calls before those, which are not measured. Zero means none.
	Warmup Limit
	// Depth is the most calls in flight on each connection. Zero means one.
	Depth int
	// Rate, if set, is the calls to start each second, on all connections
	// together. A round trip then counts from when its call should have begun.
	Rate float64
	// Timeout, if set, fails a call that has had no reply for so long.
	Timeout time.Duration
	// Progress, if set, is called a few times a second while measuring.
	Progress func(calls int64, elapsed time.Duration)
}

// due returns when the nth call, from 0, should begin at Rate.
func (c *Config) due(n int64) time.Duration {
	return time.Duration(float64(n) / c.Rate * float64(time.Second))
}

// Run makes calls on every client at once. The first failure ends the run, once
// the calls in flight have ended, and is returned. When ctx ends, so does the
// run, without an error. The Result always covers the calls that had ended.
func Run(ctx context.Context, clients []oncrpc.Client, config Config) (*Result, error) {
	workload := pingprog.NewWorkload(config.Spec)
	workers := make([]*worker, len(clients))
	for i, client := range clients {
		workers[i] = newWorker(client, workload, max(config.Depth, 1))
	}
	result := NewResult()
	var err error
	if config.Warmup != (Limit{}) {
		warmup := &phase{Config: Config{Limit: config.Warmup, Timeout: config.Timeout, Rate: config.Rate}}
		err = warmup.run(ctx, workers)
		for _, w := range workers {
			result.Errors += w.errors
			w.reset()
		}
	}
	if err == nil {
		measured := &phase{Config: config}
		err = measured.run(ctx, workers)
		for _, w := range workers {
			result.Add(&Result{Calls: w.calls.Load(), Errors: w.errors, Latency: w.latency})
		}
		if result.Elapsed = measured.elapsed; config.Rate > 0 {
			// The last call's place in the schedule lasts a whole interval too.
			result.Elapsed = max(result.Elapsed, config.due(result.Calls))
		}
		result.Bytes = result.Calls * int64(config.Spec.Bytes())
	}
	return result, errors.Join(err, workload.Close())
}

// phase is the warm-up or the measurement. Its times count from start.
type phase struct {
	Config
	start   time.Time
	elapsed time.Duration
	failed  atomic.Bool
	failure error // written by whoever sets failed
}

func (p *phase) now() time.Duration { return time.Since(p.start) }

// allows tells whether a connection that has begun so many calls may begin one more.
func (p *phase) allows(begun int64, now time.Duration) bool {
	return begun < p.Limit.Calls && now < p.Limit.Duration && !p.failed.Load()
}

func (p *phase) fail(err error) {
	if p.failed.CompareAndSwap(false, true) {
		p.failure = err
	}
}

func (p *phase) run(parent context.Context, workers []*worker) error {
	p.Limit = Limit{cmp.Or(p.Limit.Calls, math.MaxInt64), cmp.Or(p.Limit.Duration, math.MaxInt64)}
	ctx, cancel := context.WithCancelCause(parent)
	defer cancel(nil)
	var running, watching sync.WaitGroup
	p.start = time.Now()
	for i, w := range workers {
		running.Go(func() {
			switch {
			case p.Rate > 0:
				w.openLoop(ctx, p, i, len(workers))
			case len(w.slots) > 1:
				w.pipelined(ctx, p)
			default:
				w.oneAtATime(ctx, p)
			}
		})
	}
	watching.Go(func() { p.watch(ctx, cancel, workers) })
	running.Wait()
	p.elapsed = p.now()
	cancel(nil)
	watching.Wait()
	return p.failure
}

// watch stands in for a timer on each call, and reports progress.
func (p *phase) watch(ctx context.Context, cancel context.CancelCauseFunc, workers []*worker) {
	const slowest, fastest = 100 * time.Millisecond, time.Millisecond
	ticker := time.NewTicker(max(fastest, min(slowest, cmp.Or(p.Timeout/10, slowest))))
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		now, calls := p.now(), int64(0)
		for _, w := range workers {
			calls += w.calls.Load()
			if p.Timeout > 0 && w.hasCallFromBefore(now-p.Timeout) {
				cancel(fmt.Errorf("%w within %v", ErrTimeout, p.Timeout))
			}
		}
		if p.Progress != nil {
			p.Progress(calls, now)
		}
	}
}
