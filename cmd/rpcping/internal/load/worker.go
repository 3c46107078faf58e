package load

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"time"

	hdrhistogram "github.com/HdrHistogram/hdrhistogram-go"

	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// worker drives one connection.
type worker struct {
	client  oncrpc.Client
	slots   []slot
	latency *hdrhistogram.Histogram
	calls   atomic.Int64
	errors  int64
}

// slot is one of the calls that a worker keeps in flight.
type slot struct {
	*pingprog.Call
	began atomic.Int64 // a time.Duration, or idle
}

const idle = math.MaxInt64

func newWorker(client oncrpc.Client, workload *pingprog.Workload, depth int) *worker {
	w := &worker{client: client, slots: make([]slot, depth), latency: newHistogram()}
	for i := range w.slots {
		s := &w.slots[i]
		s.Call = workload.NewCall()
		s.Tag = s
	}
	w.reset()
	return w
}

func (w *worker) reset() {
	w.latency.Reset()
	w.calls.Store(0)
	w.errors = 0
	for i := range w.slots {
		w.slots[i].began.Store(idle)
	}
}

func (w *worker) hasCallFromBefore(t time.Duration) bool {
	for i := range w.slots {
		if w.slots[i].began.Load() < int64(t) {
			return true
		}
	}
	return false
}

// record accounts for a call that has ended, and returns 1 if it succeeded.
func (w *worker) record(ctx context.Context, p *phase, err error, took time.Duration) int64 {
	if err == nil {
		_ = w.latency.RecordValue(int64(min(took, longest))) // in range, so it cannot fail
		return 1
	}
	if cause := context.Cause(ctx); errors.Is(cause, ErrTimeout) {
		err = cause
	} else if cause != nil && !errors.Is(err, pingprog.ErrWrongData) {
		return 0 // cut short by the caller, which is no failure
	}
	w.errors++
	p.fail(err)
	return 0
}

func (w *worker) oneAtATime(ctx context.Context, p *phase) {
	s := &w.slots[0]
	for begun := int64(0); ; begun++ {
		began := p.now()
		if !p.allows(begun, began) || ctx.Err() != nil {
			break
		}
		s.began.Store(int64(began))
		_ = w.client.Call(ctx, &s.Call.Call) // Finish returns it
		took := p.now() - began
		w.calls.Add(w.record(ctx, p, s.Finish(), took))
	}
	s.began.Store(idle)
}

func (w *worker) pipelined(ctx context.Context, p *phase) {
	pipeline := w.client.Pipeline()
	batch := make([]*oncrpc.Call, len(w.slots))
	for i := range batch {
		batch[i] = &w.slots[i].Call.Call
	}
	wait, begun, inFlight := ctx, int64(0), 0
	for free := len(batch); ; {
		now, starting := p.now(), 0
		for _, call := range batch[:free] {
			began := int64(idle)
			if p.allows(begun, now) && ctx.Err() == nil {
				began = int64(now)
				begun++
				batch[starting] = call
				starting++
			}
			call.Tag.(*slot).began.Store(began)
		}
		if inFlight += starting; inFlight == 0 {
			return
		}
		pipeline.Start(batch[:starting]...)

		var err error
		if free, err = pipeline.Wait(wait, batch); err != nil {
			pipeline.Cancel(err)
			wait = context.WithoutCancel(ctx)
		}
		now, inFlight = p.now(), inFlight-free
		var succeeded int64
		for _, call := range batch[:free] {
			s := call.Tag.(*slot)
			succeeded += w.record(ctx, p, s.Finish(), now-time.Duration(s.began.Load()))
		}
		w.calls.Add(succeeded)
	}
}
