package frwr_test

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
)

func TestLiveBuffersNeverOverlap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		arena := frwr.NewArena()
		defer arena.Close()
		live := map[byte][]byte{}
		size := rapid.OneOf(rapid.IntRange(1, 5000), rapid.IntRange(1, 600_000))
		for _, name := range rapid.SliceOfN(rapid.ByteRange(0, 15), 0, 60).Draw(t, "steps") {
			if buffer := live[name]; buffer != nil {
				if bytes.Count(buffer, []byte{name}) != len(buffer) || arena.Free(buffer) != nil {
					t.Fatalf("buffer %d was overwritten, or not taken back", name)
				}
				delete(live, name)
				continue
			}
			n := size.Draw(t, "size")
			buffer := arena.Alloc(n)
			if len(buffer) != n || cap(buffer) != n || !frwr.InArena(buffer) || !frwr.InArena(buffer[n/2:]) {
				t.Fatalf("a buffer of %d bytes has %d, or is not in the arena", n, len(buffer))
			}
			copy(buffer, bytes.Repeat([]byte{name}, n))
			live[name] = buffer
		}
	})
}

func TestFreeRefusesWhatIsNotALiveBuffer(t *testing.T) {
	arena, other := frwr.NewArena(), frwr.NewArena()
	defer other.Close()
	buffer := arena.Alloc(100)
	for _, bad := range [][]byte{make([]byte, 100), buffer[1:], other.Alloc(100)} {
		must.Match(t, arena.Free(bad), frwr.ErrNotAllocated)
	}
	must.OK(t, arena.Free(arena.Alloc(0)))
	must.OK(t, arena.Free(buffer[:0]))
	must.Match(t, arena.Free(buffer), frwr.ErrNotAllocated)
	must.OK(t, arena.Close())
	if after := arena.Alloc(100); len(after) != 100 || frwr.InArena(after) || frwr.InArena(buffer) || arena.Free(after) != nil {
		t.Fatal("a closed arena does not give plain memory")
	}
}

func TestAnArenaThatIsClosedInUseLastsUntilTheKeyEnds(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	r := newRig(t, d, frwr.PoolConfig{})
	buffer := r.arena.Alloc(100)
	region := r.expose(buffer)
	if must.OK(t, r.arena.Close()); !kernel.Exposed(buffer) {
		t.Fatal("closing the arena ended a key")
	}
	if r.revoke(region); kernel.Usage().MRs != 0 {
		t.Fatal("the registration outlived its arena and its last use")
	}
}

func TestAForgottenArenaIsUnpinned(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	r := newRig(t, d, frwr.PoolConfig{})
	arena := frwr.NewArena()
	r.revoke(r.expose(arena.Alloc(100)))
	if kernel.Usage().MRs != 1 {
		t.Fatal("arena memory did not stay registered")
	}
	runtime.KeepAlive(arena)
	for deadline := time.Now().Add(30 * time.Second); kernel.Usage().MRs != 0; runtime.GC() {
		if time.Now().After(deadline) {
			t.Fatal("the arena is still registered")
		}
	}
}

func TestADomainClosesWhileItsArenaDoes(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	device := openDevice(t, d)
	for range 2000 {
		arena := frwr.NewArena()
		domain, err := frwr.NewDomain(device, nil)
		must.OK(t, err)
		var hold frwr.Hold
		holder := domain.NewHolder()
		if !holder.Hold(&hold, arena.Alloc(4096)) {
			t.Fatal("the buffer was not registered")
		}
		holder.Release(&hold)
		var closing sync.WaitGroup
		closing.Go(func() { _ = arena.Close() })
		for range rand.IntN(3) {
			runtime.Gosched()
		}
		must.OK(t, domain.Close())
		closing.Wait()
	}
	if u := kernel.Usage(); u.PDs != 0 || u.MRs != 0 {
		t.Errorf("%v is left", u)
	}
}
