package frwr_test

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
)

func TestARegistrationEndsWithItsLastHoldInAnyOrder(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	domain := newDomain(t, openDevice(t, d), nil)
	rapid.Check(t, func(t *rapid.T) {
		holder, arena := domain.NewHolder(), frwr.NewArena()
		slabs := [][]byte{arena.Alloc(1 << 10), arena.Alloc(2 << 10), arena.Alloc(4 << 10)}
		var holds []frwr.Hold
		release := func() {
			i := rapid.IntRange(0, len(holds)-1).Draw(t, "released")
			holder.Release(&holds[i])
			holds = slices.Delete(holds, i, i+1)
		}
		for range rapid.IntRange(1, 30).Draw(t, "steps") {
			if len(holds) > 0 && rapid.Bool().Draw(t, "release") {
				release()
			}
			holds = append(holds, frwr.Hold{})
			if !holder.Hold(&holds[len(holds)-1], slabs[rapid.IntRange(0, len(slabs)-1).Draw(t, "slab")]) {
				t.Fatal("arena memory was not held")
			}
		}
		_ = arena.Close()
		if slices.ContainsFunc(slabs, func(slab []byte) bool { return holder.Hold(new(frwr.Hold), slab) }) {
			t.Fatal("the memory of a closed arena was held")
		}
		for len(holds) > 0 {
			release()
			keys := map[uint32]bool{}
			for _, hold := range holds {
				keys[hold.SGE.LKey] = true
			}
			if left := kernel.Usage().MRs; left != len(keys) {
				t.Fatalf("%d registrations are left, and %d are in use", left, len(keys))
			}
		}
	})
}
