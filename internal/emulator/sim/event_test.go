//go:build linux

package sim_test

import (
	"errors"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
)

// drain reads a file until it would block. It belongs in a synctest bubble.
func (r *rig) drain(f sys.File) (events []sim.Event) {
	r.ok(f.SetReadDeadline(time.Now().Add(time.Second)))
	for {
		var event abi.IbUverbsAsyncEventDesc
		_, err := f.Read(abi.Bytes(&event))
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return events
		}
		r.ok(err)
		events = append(events, sim.Event(event.EventType))
	}
}

func (c *cq) notified(want int) {
	c.Helper()
	equal(c, "the number of events", len(c.drain(c.channel)), want)
}

func (e *end) sendTo(peer *end, flags byte) {
	peer.receive(peer.own(8))
	e.post(entry(send, flags, 0))
}

func TestArming(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newRig(t, nil).pair()
		a.sendTo(b, 0)
		b.notified(0)
		b.arm(0, false) // with an entry that software has not seen
		b.notified(1)
		b.expect(good)

		b.arm(0, false)
		a.sendTo(b, 0)
		b.notified(0)
		b.broke(connectx.StaleArm)
		b.expect(good)

		b.arm(1, false)
		b.notified(0)
		a.sendTo(b, 0)
		a.sendTo(b, 0)
		b.notified(1)

		b.arm(2, true)
		a.sendTo(b, 0)
		b.notified(0)
		a.sendTo(b, solicited)
		b.notified(1)
	})
}

func TestAFullCQFailsItsQueuePairs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newRig(t, nil).pair()
		for range cqEntries + 1 {
			a.sendTo(b, 0)
			b.expect(good)
		}
		a.broke(connectx.CQOverrun)
		a.expect(make([]byte, cqEntries)...)
		if got := a.drain(a.async); !slices.Equal(got, []sim.Event{sim.EventCQError, sim.EventQPFatal}) {
			t.Errorf("the events are %v", got)
		}
		equal(t, "the state", a.QPs()[0].State, "ERR")
	})
}

func TestGapsComeInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newRig(t, nil).pair()
		a.Pause()
		a.sendTo(b, 0)
		var gaps []sim.Gap
		a.OnGap(func(gap sim.Gap) {
			if gaps = append(gaps, gap); gap == sim.BeforeSleep {
				a.Step()
			}
		})
		b.arm(0, false)
		b.notified(1)
		if !slices.Equal(gaps[:3], []sim.Gap{sim.BeforeArm, sim.AfterArm, sim.BeforeSleep}) {
			t.Errorf("the gaps are %v", gaps)
		}
	})
}

func TestRemoval(t *testing.T) {
	r := newRig(t, nil)
	a, b := r.pair()
	mr := must.Value(r.register(a.pd, a.memory, allRights))
	r.RemoveDevice("mlx5_0")

	a.sendTo(b, 0)
	a.expect()
	var event abi.IbUverbsAsyncEventDesc
	must.Value(r.async.Read(abi.Bytes(&event)))
	equal(t, "the event", sim.Event(event.EventType), sim.EventDeviceFatal)
	for _, f := range []sys.File{r.async, a.channel} {
		_, err := f.Read(abi.Bytes(&event))
		is(t, err, syscall.EIO)
	}
	is(t, a.modify(6, 1, pathTo(b)), syscall.EIO)
	r.deregister(mr)
	equal(t, "the memory is exposed", r.Exposed(a.memory), false)
	equal(t, "what is pinned", r.Usage().PinnedBytes, 0)

	_, err := r.Open("/dev/infiniband/uverbs0")
	is(t, err, syscall.ENOENT)
	r.RestoreDevice("mlx5_0")
	r.ok(must.Value(r.Open("/dev/infiniband/uverbs0")).Close())
}
