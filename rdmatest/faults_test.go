//go:build linux

package rdmatest_test

import (
	"context"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// loop is a queue pair that is connected to itself, with a page of memory.
type loop struct {
	*testing.T
	qp *uverbs.QP
	cq *uverbs.CQ
	mr *uverbs.MR
}

func newLoop(t *testing.T, d *rdmatest.Device) loop {
	device := must.Value(uverbs.Open(d.Name))
	t.Cleanup(func() { must.OK(t, device.Close()) })
	pd, l := must.Value(device.AllocPD()), loop{T: t, cq: must.Value(device.CreateCQ(uverbs.CQConfig{}))}
	l.mr = must.Value(pd.Register(make([]byte, 4096), uverbs.LocalWrite|uverbs.RemoteWrite))
	l.qp = must.Value(pd.CreateQP(uverbs.QPConfig{SendCQ: l.cq}))
	must.OK(t, l.qp.Connect(must.Value(l.qp.Init(&uverbs.InitConfig{Peer: d.Addr, Access: uverbs.RemoteWrite}))))
	return l
}

// write posts Writes of 1,000 bytes in one batch, and returns how the last one ends.
func (l loop) write(count int) uverbs.Status {
	batch := make([]uverbs.SendWR, count)
	for i := range batch {
		batch[i] = uverbs.SendWR{Op: uverbs.OpWrite, SGEs: []uverbs.SGE{l.mr.SGE(l.mr.Bytes()[2000:3000])}, RemoteAddr: l.mr.Addr(), RKey: l.mr.RKey()}
	}
	batch[count-1].Flags = uverbs.Signaled
	must.Value(l.qp.PostSend(batch))
	ctx, cancel := context.WithTimeout(l.Context(), time.Minute)
	defer cancel()
	var done [1]uverbs.Completion
	must.Value(l.cq.Wait(ctx, done[:]))
	return done[0].Status
}

func TestCountsShowWhatPostsCost(t *testing.T) {
	stage.OnConnectX(t, func(t *testing.T, d *rdmatest.Device) {
		l := newLoop(t, d)
		l.write(5)
		l.write(1)
		l.write(1)
		number := l.qp.Num()
		must.OK(t, l.qp.Close())
		want := rdmatest.Counts{Doorbells: 3, BlueFlameBursts: 2, SendEntryBytes: 5 * 64, DataBytes: 7000, Completions: 3}
		if got := d.Counts(t)[number]; got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

func TestFaultsEndWithTheirTest(t *testing.T) {
	stage.OnConnectX(t, func(t *testing.T, d *rdmatest.Device) {
		old := newLoop(t, d)
		d.BreakConnections(t)
		if status := old.write(1); status != uverbs.StatusFlushed {
			t.Errorf("on a broken connection: %v", status)
		}
		for name, fault := range map[string]func(testing.TB){
			"link": d.LinkDown, "removal": d.Remove, "memory": func(t testing.TB) { d.LimitLockedMemory(t, 0) },
		} {
			t.Run(name, func(t *testing.T) { fault(t) })
			if status := newLoop(t, d).write(1); status != uverbs.Success {
				t.Errorf("after the test of %s: %v", name, status)
			}
		}
	})
}
