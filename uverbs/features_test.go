package uverbs_test

import (
	"runtime"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestRelaxedOrderingMovesTheSameBytes(t *testing.T) {
	conform(t, trial{"write and read", func(r *rig) {
		a, b := r.pair(uverbs.QPConfig{})
		b.mr = must.Value(b.pd.Register(b.memory, everything|uverbs.RelaxedOrdering))
		a.run(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(0, 5000)}, 3), uverbs.OpWrite)
		r.same(b.memory[3:5003], a.memory[:5000])
		a.run(b.aim(uverbs.SendWR{Op: uverbs.OpRead, SGEs: a.span(6000, 5000)}, 3), uverbs.OpRead)
		r.same(a.memory[6000:11000], a.memory[:5000])
		r.refused(a.qp.Modify(uverbs.QPAttr{Access: uverbs.RelaxedOrdering}, uverbs.AttrAccess), uverbs.ErrInvalidArgument)
	}})
}

func TestOnlyAKeyThatAskedForRelaxedOrderingHasIt(t *testing.T) {
	r := newRig(t, rdmatest.MLX5(t))
	pd := must.Value(r.device.AllocPD())
	// In turn, since the driver keeps the keys of closed regions for later ones.
	for _, ordering := range []uverbs.Access{0, uverbs.RelaxedOrdering, 0, uverbs.RelaxedOrdering} {
		mr := must.Value(pd.Register(make([]byte, 9000), uverbs.RemoteWrite|ordering))
		key, live := stage.CardReport(t).Keys[mr.RKey()]
		// Linux 6.1 relaxes reads only if PCI Express's registers allow it, and the card has none.
		if want := ordering != 0; !live || key.RelaxedWrites != want || key.RelaxedReads != (want && !stage.OldKernel()) {
			t.Errorf("with %#x the key is %+v", ordering, key)
		}
		r.ok(mr.Close())
	}
}

func TestTimestamps(t *testing.T) {
	conform(t, trial{"lie between two readings of the clock", func(r *rig) {
		cq, err := r.device.CreateCQ(uverbs.CQConfig{Depth: 7, Timestamps: true})
		if r.device.Attr().ClockKHz == 0 {
			r.equal("the driver", r.device.Driver(), "rxe")
			r.refused(err, uverbs.ErrUnsupported, "no clock")
			r.refused(errorOf(r.device.Now()), uverbs.ErrUnsupported, "no clock")
			return
		}
		r.ok(err)
		a, b := r.connect(r.newEnd(uverbs.QPConfig{SendCQ: cq, SendDepth: 4, SignalAll: true}), r.newEnd(uverbs.QPConfig{}))
		write := b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(0, 100)}, 0)
		for range 10 { // round the ring
			last := must.Value(r.device.Now())
			a.send(write, write, write)
			for done, left := make([]uverbs.Completion, 5), 3; left > 0; {
				n := must.Value(cq.Wait(r.ctx, done))
				r.equal("the number of times", len(cq.Times()), n)
				for _, when := range append(cq.Times(), must.Value(r.device.Now()))[:n+1] {
					if when.Before(last) {
						r.Fatalf("%v comes after %v", when, last)
					}
					last = when
				}
				last, left = cq.Times()[n-1], left-n
			}
		}
		r.same(b.memory[:100], a.memory[:100])

		// Each reading of the device's clock lies between two of the host's.
		outerStart, start, innerStart := time.Now(), must.Value(r.device.Now()), time.Now()
		time.Sleep(50 * time.Millisecond)
		inner, end, outer := time.Since(innerStart), must.Value(r.device.Now()), time.Since(outerStart)
		if took := end.Sub(start); took < inner*99/100 || took > outer*101/100 || time.Since(end).Abs() > time.Hour {
			r.Errorf("the device's clock says %v, and went on by %v in %v to %v", end, took, inner, outer)
		}

		write.RKey++
		a.send(write)
		a.fails(0, uverbs.StatusRemoteAccess)
		r.equal("a failure's time", cq.Times()[0], time.Time{})
		r.equal("the times of a plain queue", len(b.cq.Times()), 0)
		r.ok(r.device.Close())
		r.refused(errorOf(r.device.Now()), uverbs.ErrClosed)
		r.refused(errorOf(cq.Poll(make([]uverbs.Completion, 1))), uverbs.ErrClosed)
	}})
}

func TestModeration(t *testing.T) {
	conform(t, trial{"a lone completion still wakes the waiter", func(r *rig) {
		cq := must.Value(r.device.CreateCQ(uverbs.CQConfig{Polling: uverbs.Sleep}))
		err := cq.Moderate(16, 2*time.Millisecond)
		if r.device.Driver() == "rxe" {
			r.refused(err, uverbs.ErrUnsupported, "cannot hold interrupts back")
			return
		}
		r.ok(err)
		a, b := r.connect(r.newEnd(uverbs.QPConfig{SendCQ: cq}), r.newEnd(uverbs.QPConfig{}))
		r.ok(cq.Arm(false))
		a.send(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(0, 100), Flags: uverbs.Signaled}, 0))
		r.ok(cq.WaitEvent(r.ctx))
		a.succeeds(0, uverbs.OpWrite)
		r.same(b.memory[:100], a.memory[:100])

		r.refused(cq.Moderate(16, 0), uverbs.ErrInvalidArgument, "zero for both")
		r.refused(cq.Moderate(16, time.Second), uverbs.ErrInvalidArgument, "4.095ms")
		r.refused(cq.Moderate(1<<16, time.Millisecond), uverbs.ErrInvalidArgument, "65535")
		r.ok(cq.Moderate(0, 0))
	}})
}

func TestModerationSavesInterrupts(t *testing.T) {
	const writes, count = 64, 16
	r := newRig(t, rdmatest.Simulated(t))
	interrupts := func(moderate bool) uint64 {
		a, b := r.pair(uverbs.QPConfig{SignalAll: true})
		if moderate {
			r.ok(a.cq.Moderate(count, r.device.Attr().MaxModerationPeriod))
		}
		for range writes {
			r.ok(a.cq.Arm(false))
			before := r.on.Counts(t)[a.qp.Num()].Interrupts
			a.run(b.aim(uverbs.SendWR{Op: uverbs.OpWrite}, 0), uverbs.OpWrite)
			if r.on.Counts(t)[a.qp.Num()].Interrupts > before {
				r.ok(a.cq.WaitEvent(r.ctx))
			}
		}
		return r.on.Counts(t)[a.qp.Num()].Interrupts
	}
	// A busy machine lets the period pass now and then.
	if plain, moderated := interrupts(false), interrupts(true); plain != writes || moderated < writes/count || moderated > writes/2 {
		t.Errorf("%d writes raised %d interrupts, and %d with moderation", writes, plain, moderated)
	}
}

func TestQueuesSpreadOverTheInterrupts(t *testing.T) {
	kernel, on := simtest.Use(t, nil)
	r := newRig(t, on)
	vectors := r.device.Attr().CompletionVectors
	spread := min(vectors, runtime.NumCPU())
	for range 3 * spread {
		must.Value(r.device.CreateCQ(uverbs.CQConfig{}))
	}
	want := map[uint32]int{}
	for vector := range spread {
		want[uint32(vector)] = 3
	}
	must.Value(r.device.CreateCQ(uverbs.CQConfig{Vector: vectors}))
	must.Value(r.device.CreateCQ(uverbs.CQConfig{Vector: 3}))
	want[0]++
	want[3]++
	for vector, queues := range kernel.QueuesByVector() {
		r.equal("the queues of a vector", queues, want[vector])
	}
}

func TestPortsAreAskedOnlyWhenNeeded(t *testing.T) {
	kernel, on := simtest.Use(t, adapters(sim.DeviceConfig{}, sim.DeviceConfig{}, sim.DeviceConfig{}, sim.DeviceConfig{}))
	calls := map[sim.Syscall]int{}
	kernel.OnSyscall(func(call sim.Syscall) error {
		calls[call]++
		return nil
	})
	r := newRig(t, on)
	// The list of devices, and this one's node.
	r.equal("netlink requests to open a device", calls[sim.NetlinkRequest], 2)
	r.equal("queries of a port to open a device", calls[sim.QueryPort], 0)
	e := r.newEnd(uverbs.QPConfig{Type: uverbs.UD}).init()
	path := must.Value(e.qp.PathTo(e.endpoint))
	before, began := calls[sim.QueryPort], time.Now()
	for range 100 {
		r.ok(must.Value(e.pd.CreateAH(path)).Close())
	}
	if queries := calls[sim.QueryPort] - before; queries > 1+int(time.Since(began).Seconds()) {
		t.Errorf("100 address handles made %d queries of the port", queries)
	}
}
