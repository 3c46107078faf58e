package mlx5_test

import (
	"errors"
	"runtime"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/uverbs"
)

// fill posts receives until the queue is full, and returns how many it took.
func (r *rig) fill(srq *uverbs.SRQ) int {
	r.t.Helper()
	posted, err := srq.PostRecv(make([]uverbs.RecvWR, srq.Config().Depth+1))
	if !errors.Is(err, uverbs.ErrQueueFull) {
		r.t.Fatal(err)
	}
	return posted
}

func TestCloseDuringPollsFreesEachSharedReceiveOnce(t *testing.T) {
	const messages = 30
	r := newRig(t, nil)
	srq, err := r.pd.CreateSRQ(uverbs.SRQConfig{Depth: 2 * messages})
	must.OK(t, err)
	r.fill(srq)
	stays := r.looped(uverbs.QPConfig{SRQ: srq})
	for round := range 200 {
		goes := r.looped(uverbs.QPConfig{SRQ: srq})
		for range messages {
			r.post(goes, uverbs.SendWR{})
			r.post(stays, uverbs.SendWR{})
		}
		r.post(stays, uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Signaled})
		var closer sync.WaitGroup
		var one [1]uverbs.Completion
		for polls, kept := 0, 0; kept <= messages; polls++ {
			if polls == round%messages {
				closer.Go(func() { err = goes.Close() })
			}
			if n, err := r.cq.Poll(one[:]); n != 1 {
				t.Fatalf("the other queue pair got only %d completions: %v", kept, err)
			} else if one[0].QPNum == stays.Num() {
				kept++
			}
			runtime.Gosched()
		}
		closer.Wait()
		if must.OK(t, err); r.fill(srq) != 2*messages {
			t.Fatal("the shared queue did not get back every entry")
		}
	}
}

func TestARepeatedCompletionFreesASharedReceiveOnce(t *testing.T) {
	r := newRig(t, nil)
	srq, err := r.pd.CreateSRQ(uverbs.SRQConfig{Depth: 3})
	must.OK(t, err)
	qp := r.looped(uverbs.QPConfig{SRQ: srq})
	r.fill(srq)
	r.kernel.Inject(connectx.Duplicate, connectx.Match{Op: connectx.OpReceive})
	r.post(qp, uverbs.SendWR{})
	if r.expect(0, 0); r.fill(srq) != 1 {
		t.Error("one entry was used, so one must be free")
	}
}

func TestANewQueuePairGetsNoCompletionOfAClosedOne(t *testing.T) {
	for _, version0 := range []bool{false, true} {
		t.Run("", func(t *testing.T) {
			r := newRig(t, adapter(sim.DeviceConfig{CQEVersion0: version0}))
			old := r.looped(uverbs.QPConfig{SignalAll: true})
			r.post(old, uverbs.SendWR{ID: 1, Op: uverbs.OpWrite})
			must.OK(t, old.Close())
			r.post(r.looped(uverbs.QPConfig{SignalAll: true}), uverbs.SendWR{ID: 2, Op: uverbs.OpWrite})
			r.expect(2)
		})
	}
}
