package frwr_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// A load prepares n things, and returns the work that should cost n times as
// much as it does for one.
type load struct {
	name    string
	n       int
	copies  bool // a quadratic cost would show as allocation
	prepare func(t testing.TB, n int) (work func())
}

var loads = []load{
	{"Buffers", 25_000, false, manyBuffers},
	{"Arenas", 1000, true, manyArenas},
	{"DomainsOfASlab", 400, true, manyDomains},
	{"EvictedSlabs", 200, true, manyEvictedSlabs},
	{"Waiters", 1000, false, manyWaiters},
	{"Unstage", 2000, false, manyUnstaged},
	{"Post", 2000, false, manyPosted},
}

func shuffled[T any](items []T) []T {
	rand.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items
}

func manyBuffers(t testing.TB, n int) func() {
	arena, buffers := frwr.NewArena(), make([][]byte, n)
	t.Cleanup(func() { must.OK(t, arena.Close()) })
	for i := range buffers {
		buffers[i] = arena.Alloc(2 << 10)
	}
	// With the idle memory at its bound, each slab that empties is let go.
	var idle [][]byte
	for range 512 {
		idle = append(idle, arena.Alloc(256<<10))
	}
	for _, buffer := range idle {
		must.OK(t, arena.Free(buffer))
	}
	shuffled(buffers)
	return func() {
		for _, buffer := range buffers {
			if err := arena.Free(buffer); err != nil {
				t.Fatal(err)
			}
		}
	}
}

func manyArenas(_ testing.TB, n int) func() {
	return func() {
		arenas := make([]*frwr.Arena, n)
		for i := range arenas {
			arenas[i] = frwr.NewArena()
			arenas[i].Alloc(20 << 10)
		}
		for _, arena := range shuffled(arenas) {
			_ = arena.Close()
		}
	}
}

func touch(t testing.TB, domain *frwr.Domain, buffer []byte) {
	var hold frwr.Hold
	holder := domain.NewHolder()
	if !holder.Hold(&hold, buffer) {
		t.Fatal("arena memory was not held")
	}
	holder.Release(&hold)
}

var roomy = &sim.Config{LockLimit: 1024 * mebibyte}

func manyDomains(t testing.TB, n int) func() {
	_, d := simtest.Use(t, roomy)
	device, arena, domains := openDevice(t, d), frwr.NewArena(), make([]*frwr.Domain, n)
	for i := range domains {
		domains[i] = newDomain(t, device, nil)
	}
	return func() {
		buffer := arena.Alloc(20 << 10)
		for _, domain := range shuffled(domains) {
			touch(t, domain, buffer)
		}
		must.OK(t, arena.Close())
	}
}

func manyEvictedSlabs(t testing.TB, n int) func() {
	const slab = 256 << 10
	_, d := simtest.Use(t, &sim.Config{LockLimit: int64(5 * n * slab)})
	r := newRig(t, d, frwr.PoolConfig{Ready: func() {}})
	for range n {
		touch(t, r.domain, r.arena.Alloc(slab))
	}
	large := frwr.Buffer{Data: make([]byte, slab), Access: readWrite}
	buffers := make([]frwr.Buffer, 4*n)
	for i := range buffers {
		buffers[i] = large
	}
	return func() {
		_, err := r.pool.Expose(nil, buffers...)
		if must.Match(t, err, frwr.ErrBudgetFull); r.domain.Pinned() != 0 {
			t.Fatalf("%d bytes were not evicted", r.domain.Pinned())
		}
	}
}

func manyWaiters(t testing.TB, n int) func() {
	_, d := simtest.Use(t, limited)
	r, pools := newRig(t, d, frwr.PoolConfig{}), make([]*frwr.Pool, n)
	large := frwr.Buffer{Data: make([]byte, 4*mebibyte), Access: readWrite}
	r.expose(large.Data)
	for i := range pools {
		// They may share the queue pair, since none of them posts.
		pool, err := frwr.NewPool(r.domain, r.qp, &frwr.PoolConfig{Strategy: frwr.PerCall, Ready: func() {}})
		must.OK(t, err)
		_, err = pool.Expose(nil, large)
		must.Match(t, err, frwr.ErrBudgetFull)
		pools[i] = pool
	}
	return func() {
		for _, pool := range shuffled(pools) {
			pool.Withdraw()
		}
	}
}

func stageMany(t testing.TB, n int) (*rig, []*frwr.Region) {
	_, d := simtest.Use(t, nil)
	r, regions := newRig(t, d, frwr.PoolConfig{Strategy: frwr.Windows}), make([]*frwr.Region, n)
	buffer := r.arena.Alloc(100)
	for i := range regions {
		regions[i] = r.stage(buffer)
	}
	return r, shuffled(regions)
}

func manyUnstaged(t testing.TB, n int) func() {
	r, regions := stageMany(t, n)
	return func() {
		for _, region := range regions {
			if revoked, err := r.pool.Revoke(region); !revoked {
				t.Fatal("a staged key was not revoked at once:", err)
			}
		}
	}
}

// manyPosted posts to a queue that stays full, which must not cost more for all that waits.
func manyPosted(t testing.TB, n int) func() {
	r, _ := stageMany(t, n)
	return func() {
		for range n {
			if sent, err := r.pool.Post(barrier); sent != 0 || !errors.Is(err, uverbs.ErrQueueFull) {
				t.Fatalf("%d sends passed the staged binds: %v", sent, err)
			}
		}
	}
}

// A list that is copied for each change shows in the bytes allocated.
func TestTenTimesAsManyAllocateAboutTenTimesAsMuch(t *testing.T) {
	for _, l := range loads {
		if !l.copies {
			continue
		}
		var each []uint64
		for _, n := range []int{l.n / 2, 5 * l.n} {
			t.Run(fmt.Sprint(l.name, "/", n), func(t *testing.T) {
				var before, after runtime.MemStats
				work := l.prepare(t, n)
				runtime.ReadMemStats(&before)
				work()
				runtime.ReadMemStats(&after)
				each = append(each, (after.TotalAlloc-before.TotalAlloc)/uint64(n))
			})
		}
		if t.Log(l.name, "bytes for each:", each); len(each) == 2 && each[1] > 2*each[0] {
			t.Errorf("%s: each costs %d bytes, and %d among ten times as many", l.name, each[0], each[1])
		}
	}
}

// BenchmarkScale should report about the same ns/item for both sizes of a load.
// Preparing is slow, so give it -benchtime 1x.
func BenchmarkScale(b *testing.B) {
	for _, l := range loads {
		for _, n := range []int{l.n, 10 * l.n} {
			b.Run(fmt.Sprint(l.name, "/", n), func(b *testing.B) {
				if b.N > 1 {
					b.Skip("needs -benchtime 1x")
				}
				work := l.prepare(b, n)
				runtime.GC()
				b.ResetTimer()
				work()
				b.StopTimer()
				b.ReportMetric(float64(b.Elapsed())/float64(n), "ns/item")
			})
		}
	}
}

// lookUps returns a step of the data path that finds one of n slabs, another each time.
func lookUps(t testing.TB, n int) (inArena, hold func()) {
	_, d := simtest.Use(t, roomy)
	domain, buffers := newDomain(t, openDevice(t, d), nil), make([][]byte, n)
	for i := range buffers {
		arena := frwr.NewArena()
		t.Cleanup(func() { must.OK(t, arena.Close()) })
		buffers[i] = arena.Alloc(20 << 10)
		touch(t, domain, buffers[i])
	}
	shuffled(buffers)
	holder, held, next := domain.NewHolder(), new(frwr.Hold), 0
	inArena = func() {
		if next++; !frwr.InArena(buffers[next&(n-1)]) {
			t.Fatal("a slab was not found")
		}
	}
	hold = func() {
		if next++; !holder.Hold(held, buffers[next&(n-1)]) {
			t.Fatal("a slab was not held")
		}
		holder.Release(held)
	}
	return inArena, hold
}

func TestTheLookUpDoesNotAllocate(t *testing.T) {
	inArena, hold := lookUps(t, 256)
	if n := testing.AllocsPerRun(1000, func() { inArena(); hold() }); n != 0 {
		t.Fatalf("%v allocations for each look-up", n)
	}
}

func BenchmarkLookUp(b *testing.B) {
	for _, n := range []int{1, 16, 256, 4096} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			inArena, hold := lookUps(b, n)
			b.Run("InArena", func(b *testing.B) {
				for b.Loop() {
					inArena()
				}
			})
			b.Run("Hold", func(b *testing.B) {
				for b.Loop() {
					hold()
				}
			})
		})
	}
}

func BenchmarkAllocAndFree(b *testing.B) {
	arena := frwr.NewArena()
	defer arena.Close()
	for b.Loop() {
		_ = arena.Free(arena.Alloc(4096))
	}
}

func BenchmarkExposeAndRevoke(b *testing.B) {
	_, d := simtest.Use(b, nil)
	r := newRig(b, d, frwr.PoolConfig{Strategy: frwr.Windows})
	buffer, regions := frwr.Buffer{Data: r.arena.Alloc(100), Access: readWrite}, make([]*frwr.Region, 1)
	b.ReportAllocs()
	for b.Loop() {
		regions, _ = r.pool.Expose(regions[:0], buffer)
		_, _ = r.pool.Revoke(regions[0])
	}
}
