package frwr_test

import (
	"sync"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestPinnedFollowsEveryKindOfRegistration(t *testing.T) {
	eachStrategy(t, func(t *testing.T, r *rig) {
		ledger := sys.Current().Ledger()
		rings := ledger.Pinned()
		want := func(step string, least int64) {
			t.Helper()
			if got, all := r.domain.Pinned(), ledger.Pinned()-rings; got != all || got < least || (least == 0 && got != 0) {
				t.Fatalf("%s: Pinned is %d and the ledger has %d; want about %d", step, got, all, least)
			}
		}
		buffer, holder := r.arena.Alloc(mebibyte), r.domain.NewHolder()
		want("unused arena", 0)
		var hold frwr.Hold
		holder.Hold(&hold, buffer)
		want("slab", mebibyte)
		must.OK(t, r.arena.Close())
		want("held slab of a closed arena", mebibyte)
		holder.Release(&hold)
		want("released slab", 0)

		spare := r.domain.TryAllocate(64<<10, uverbs.LocalWrite)
		want("spare", 64<<10)
		must.OK(t, spare.Close())
		must.Match(t, spare.Close(), uverbs.ErrClosed)
		want("closed spare", 0)

		region := r.expose(make([]byte, 100_000)[1:])
		r.expose(make([]byte, 100))
		want("exposures", 100_000)
		r.revoke(region)
		want("one exposure", 100)
		must.OK(t, r.pool.Close())
		want("closed pool", 0)
	})
}

func TestAFailedRegistrationIsNotPinned(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	r := newRig(t, d, frwr.PoolConfig{})
	plain := frwr.Buffer{Data: make([]byte, 100), Access: readWrite}
	kernel.FailSyscall(sim.RegisterMR, 2, syscall.EAGAIN)
	_, err := r.pool.Expose(nil, plain, plain)
	if must.Match(t, err, syscall.EAGAIN); r.domain.Pinned() != 0 {
		t.Fatalf("%d bytes are pinned", r.domain.Pinned())
	}
}

func TestPinnedIsZeroAfterClose(t *testing.T) {
	_, d := simtest.Use(t, nil)
	device, err := uverbs.Open(d.Name)
	must.OK(t, err)
	arena := frwr.NewArena()
	defer arena.Close()
	domain, err := frwr.NewDomain(device, nil)
	must.OK(t, err)
	orphan, err := frwr.NewDomain(device, nil)
	must.OK(t, err)
	var users sync.WaitGroup
	for range 4 {
		users.Go(func() {
			var hold frwr.Hold
			holder := domain.NewHolder()
			if holder.Hold(&hold, arena.Alloc(mebibyte)) && domain.Pinned() < mebibyte {
				t.Error("a held slab is not counted")
			}
			holder.Release(&hold)
		})
	}
	users.Wait()
	if must.OK(t, domain.Close()); domain.Pinned() != 0 {
		t.Fatalf("a closed domain has %d bytes", domain.Pinned())
	}

	if orphan.TryAllocate(100, uverbs.LocalWrite) == nil {
		t.Fatal("no spare was given")
	}
	must.OK(t, device.Close())
	if _ = orphan.Close(); orphan.Pinned() != 0 {
		t.Fatalf("a domain that was closed after its device has %d bytes", orphan.Pinned())
	}
}
