package uverbs_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func (r *rig) allocatesNothing(what string, run func()) {
	r.Helper()
	if sys.RaceEnabled {
		r.Skip("under the race detector, pools drop their contents")
	}
	if allocations := testing.AllocsPerRun(100, run); allocations != 0 {
		r.Errorf("%s: %v allocations", what, allocations)
	}
}

// round returns one send, one receive and their two completions.
func round(a, b *end, fail func(...any)) func() {
	sends := []uverbs.SendWR{{Flags: uverbs.Signaled, SGEs: a.span(0, 64)}}
	receives := []uverbs.RecvWR{{SGEs: b.span(0, 64)}}
	one := make([]uverbs.Completion, 1)
	return func() {
		for _, err := range [...]error{
			errorOf(b.qp.PostRecv(receives)), errorOf(a.qp.PostSend(sends)),
			errorOf(b.cq.Wait(b.ctx, one)), one[0].Err(), errorOf(a.cq.Wait(a.ctx, one)), one[0].Err(), errorOf(a.cq.Poll(one)),
		} {
			if err != nil {
				fail(err)
			}
		}
	}
}

func TestConformanceAllocations(t *testing.T) {
	var trials []trial
	for _, polling := range pollings {
		trials = append(trials, trial{"a round with " + polling.String(), func(r *rig) {
			a, b := r.waiterPair(uverbs.CQConfig{Polling: polling})
			r.allocatesNothing("post and wait", round(a, b, r.Fatal))
		}})
	}
	conform(t, trials...)
}

// The simulated kernel's own waiting allocates, so this needs a real one.
func TestWakingASleeperAllocatesNothing(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		r := newRig(t, d)
		began := make(sleepSignal, 1)
		cq := must.Value(r.device.CreateCQ(uverbs.CQConfig{Polling: uverbs.Sleep, Locker: began}))
		defer close(began)
		go func() {
			for range began {
				cq.Wake()
			}
		}()
		// AllocsPerRun leaves one processor, so Wake comes once the waiter sleeps.
		one := make([]uverbs.Completion, 1)
		r.allocatesNothing("sleep and wake", func() { r.ok(errorOf(cq.Wait(r.ctx, one))) })
	})
}
