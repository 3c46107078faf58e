package frwr_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// A server's peers pick the sizes, and could otherwise leave a peak behind in each.
func TestAnArenaKeepsOnlySoMuchIdleMemory(t *testing.T) {
	const burst, mostKept = 72 * mebibyte, 128 * mebibyte
	arena := frwr.NewArena()
	defer arena.Close()
	var all [][]byte
	for _, size := range []int{64 << 10, 128 << 10, mebibyte, 2 * mebibyte} {
		before := len(all)
		for range burst / size {
			all = append(all, arena.Alloc(size))
		}
		for _, buffer := range all[before:] {
			must.OK(t, arena.Free(buffer))
			if !frwr.InArena(buffer) {
				t.Fatalf("a buffer of %d bytes, the size in use, gave way to older sizes", size)
			}
		}
	}
	kept := 0
	for _, buffer := range all {
		if frwr.InArena(buffer) {
			kept += len(buffer)
		}
	}
	if kept > mostKept {
		t.Fatalf("the arena keeps %d bytes", kept)
	}
	for range burst / (64 << 10) {
		if !frwr.InArena(arena.Alloc(64 << 10)) {
			t.Fatal("the arena handed out memory that it had let go")
		}
	}
}

func TestDestroyingKeysDoesNotGrowThePool(t *testing.T) {
	eachStrategy(t, func(t *testing.T, r *rig) {
		buffer, regions := r.arena.Alloc(100), map[*frwr.Region]bool{}
		for range 5 {
			region := r.expose(buffer)
			must.OK(t, r.try(uverbs.OpWrite, region.Key(), region.Addr(), []byte{1}))
			must.OK(t, r.pool.Destroy(region))
			regions[region] = true
		}
		if len(regions) != 1 {
			t.Fatalf("one key at a time took %d regions", len(regions))
		}
	})
}

func TestAPeersInvalidationThatCrossesDestroyIsHarmless(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		r := newRig(t, d, frwr.PoolConfig{Strategy: frwr.Windows})
		region := r.expose(r.arena.Alloc(100))
		_, err := r.qp.PostRecv([]uverbs.RecvWR{{}})
		must.OK(t, err)
		must.OK(t, r.try(uverbs.OpSendInvalidate, region.Key(), 0, nil))
		must.OK(t, r.pool.Destroy(region))
		if ended, err := r.pool.Complete(r.next(r.side)); ended != nil || err != nil {
			t.Fatalf("the completion ended a region (%t), or the pool: %v", ended != nil, err)
		}
		r.revoke(r.expose(r.arena.Alloc(100)))
	})
}
