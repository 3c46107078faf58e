package frwr_test

import (
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/uverbs"
)

const mebibyte = 1 << 20

var limited = &sim.Config{LockLimit: 8 * mebibyte}

func (r *rig) tryExpose(n int) error {
	_, err := r.pool.Expose(nil, frwr.Buffer{Data: make([]byte, n), Access: readWrite})
	return err
}

func TestAFullBudgetServesPoolsInOrder(t *testing.T) {
	_, d := simtest.Use(t, limited)
	var largeReady, smallReady atomic.Bool
	holder := newRig(t, d, frwr.PoolConfig{})
	large := newRig(t, d, frwr.PoolConfig{Ready: func() { largeReady.Store(true) }})
	small := newRig(t, d, frwr.PoolConfig{Ready: func() { smallReady.Store(true) }})
	first, second := holder.expose(make([]byte, 3*mebibyte)), holder.expose(make([]byte, 3*mebibyte))
	must.Match(t, large.tryExpose(5*mebibyte), frwr.ErrBudgetFull)
	must.Match(t, small.tryExpose(100), frwr.ErrBudgetFull) // it would fit, but would starve the other
	must.Match(t, holder.tryExpose(8*mebibyte), uverbs.ErrLockedMemory)

	if holder.revoke(first); largeReady.Load() || smallReady.Load() {
		t.Fatal("a pool was woken with too little room for the first in line")
	}
	if holder.revoke(second); !largeReady.Load() || !smallReady.Load() {
		t.Fatal("a pool was not woken")
	}
	must.Match(t, holder.tryExpose(3*mebibyte), frwr.ErrBudgetFull) // the room is set aside
	must.OK(t, small.tryExpose(100))
	large.pool.Withdraw()
	must.OK(t, holder.tryExpose(6*mebibyte))
}

func TestIdleArenasGiveWayToAnExposure(t *testing.T) {
	_, d := simtest.Use(t, limited)
	var ready atomic.Bool
	other, r := newRig(t, d, frwr.PoolConfig{}), newRig(t, d, frwr.PoolConfig{Ready: func() { ready.Store(true) }})
	other.revoke(other.expose(other.arena.Alloc(mebibyte)))
	must.Match(t, r.tryExpose(6*mebibyte+mebibyte/2), frwr.ErrBudgetFull)
	if !ready.Load() {
		t.Fatal("the pool was not woken")
	}
	must.OK(t, r.tryExpose(6*mebibyte+mebibyte/2))
}

func TestAShareIsKeptForServers(t *testing.T) {
	_, d := simtest.Use(t, limited)
	r := newRig(t, d, frwr.PoolConfig{})
	server := newDomain(t, openDevice(t, d), &frwr.DomainConfig{Server: true}).NewHolder()
	must.Match(t, r.tryExpose(5*mebibyte), uverbs.ErrLockedMemory)
	must.OK(t, r.tryExpose(3*mebibyte+mebibyte/2))
	for i, size := range []int{mebibyte, mebibyte, mebibyte, 256 << 10} {
		// Large buffers leave room for small ones.
		var hold frwr.Hold
		held := server.Hold(&hold, r.arena.Alloc(size))
		defer server.Release(&hold)
		if held != (i != 2) {
			t.Fatalf("buffer %d was held: %v", i, held)
		}
	}
}

func TestAServerGivesBackWhatLiesIdle(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	server, arena := newDomain(t, openDevice(t, d), &frwr.DomainConfig{Server: true}).NewHolder(), frwr.NewArena()
	defer arena.Close()
	var idle, busy frwr.Hold
	server.Hold(&idle, arena.Alloc(mebibyte))
	server.Release(&idle)
	server.Hold(&busy, arena.Alloc(mebibyte))
	defer server.Release(&busy)
	for deadline := time.Now().Add(30 * time.Second); kernel.Usage().MRs != 1; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%d registrations are left; want the one in use", kernel.Usage().MRs)
		}
	}
}

func TestAFailedRegistrationReturnsItsBudget(t *testing.T) {
	kernel, d := simtest.Use(t, limited)
	r := newRig(t, d, frwr.PoolConfig{Strategy: frwr.PerCall})
	three := frwr.Buffer{Data: make([]byte, 3*mebibyte), Access: readWrite}
	for _, failing := range []int{1, 2, 1, 2} {
		kernel.FailSyscall(sim.RegisterMR, failing, syscall.EAGAIN)
		_, err := r.pool.Expose(nil, three, three)
		must.Match(t, err, syscall.EAGAIN)
	}
	if kernel.Exposed(three.Data) {
		t.Fatal("a part of a failed exposure stayed open")
	}
	_, err := r.pool.Expose(nil, three, three)
	must.OK(t, err)
}
