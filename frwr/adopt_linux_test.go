package frwr_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func mapMemory(t *testing.T, size, flags int) []byte {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|flags)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, unix.Munmap(memory)) })
	return memory
}

func (r *rig) adopt(memory []byte, config *frwr.AdoptConfig) *frwr.Adopted {
	r.t.Helper()
	adopted, err := frwr.Adopt(memory, config)
	must.OK(r.t, err)
	r.t.Cleanup(func() { must.OK(r.t, adopted.Release(r.ctx)) })
	return adopted
}

// roundTrip has the peer write into a buffer, and read it back.
func (r *rig) roundTrip(buffer []byte) {
	r.t.Helper()
	region, got := r.expose(buffer), make([]byte, len(mappedText))
	must.OK(r.t, r.try(uverbs.OpWrite, region.Key(), region.Addr(), bytes.Clone(mappedText)))
	must.OK(r.t, r.try(uverbs.OpRead, region.Key(), region.Addr(), got))
	if r.revoke(region); !bytes.Equal(got, mappedText) || !bytes.HasPrefix(buffer, mappedText) {
		r.t.Error("other bytes arrived or came back")
	}
}

func TestAdoptedMemoryComesBackOnlyWhenNoPeerCanReachIt(t *testing.T) {
	eachStrategy(t, func(t *testing.T, r *rig) {
		memory := mapMemory(t, 64<<10, 0)
		adopted := r.adopt(memory, nil)
		r.roundTrip(memory[123:])
		region := r.expose(memory[5:50])

		ended, cancel := context.WithCancel(r.ctx)
		cancel()
		must.Match(t, adopted.Release(ended), context.Canceled)
		must.OK(t, r.try(uverbs.OpWrite, region.Key(), region.Addr(), []byte("still open")))
		r.revoke(region)
		must.OK(t, adopted.Release(ended))
		if frwr.InArena(memory) || r.domain.Pinned() != 0 {
			t.Errorf("it is still listed, or %d bytes are pinned", r.domain.Pinned())
		}
		r.adopt(memory, nil)
	})
}

func TestAReadOnlyMappingIsAdoptedOnlyToBeSent(t *testing.T) {
	eachStrategy(t, func(t *testing.T, r *rig) {
		dir := stage.DiskDir(t)
		for _, protection := range []int{unix.PROT_READ, unix.PROT_READ | unix.PROT_WRITE} {
			mapped, _ := stage.MapFile(t, dir, mappedText, protection)
			if adopted, err := frwr.Adopt(mapped, nil); err == nil && protection != unix.PROT_READ {
				must.OK(t, adopted.Release(r.ctx)) // the folder is in memory, or the kernel is older
			} else if must.Match(t, err, unix.EFAULT); !strings.Contains(err.Error(), "as ReadOnly") {
				t.Errorf("%q names no cure", err)
			}
			adopted := r.adopt(mapped, &frwr.AdoptConfig{ReadOnly: true})
			canOnlyBeRead(t, r, mapped)
			must.OK(t, adopted.Release(r.ctx))
		}
	})
}

func TestAdoptionRefusesWhatItCannotHold(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		r := newRig(t, d, frwr.PoolConfig{})
		memory := mapMemory(t, 16*os.Getpagesize(), 0)
		half := len(memory) / 2
		r.adopt(memory[100:half], nil)
		must.OK(t, unix.Mprotect(memory[len(memory)-os.Getpagesize():], unix.PROT_NONE))
		for _, domains := range [][]*frwr.Domain{nil, {r.domain, r.peer.domain}} {
			for cause, bad := range map[string][]byte{
				"no memory": nil, "an arena's": r.arena.Alloc(100), "adopted already": memory[:101], "has been adopted": memory[half-1:][:2], "unreadable": memory[half:],
			} {
				if _, err := frwr.Adopt(bad, &frwr.AdoptConfig{ReadOnly: true, Domains: domains}); err == nil || !strings.Contains(err.Error(), cause) {
					t.Errorf("the error is %v; want %q in it", err, cause)
				}
			}
		}
		r.adopt(memory[:100], nil)
		r.adopt(memory[half:][:100], nil)
	})
}

func TestANamedDomainKeepsAdoptedMemoryWhateverElseNeedsRoom(t *testing.T) {
	kernel, d := simtest.Use(t, &sim.Config{LockLimit: 8 << 20})
	r := newRig(t, d, frwr.PoolConfig{Ready: func() {}})
	_, err := frwr.Adopt(mapMemory(t, 5<<20, 0), &frwr.AdoptConfig{Domains: []*frwr.Domain{r.domain, r.peer.domain}})
	must.Match(t, err, uverbs.ErrLockedMemory)
	memory := mapMemory(t, 4<<20, 0) // twice a client's share
	r.adopt(memory, &frwr.AdoptConfig{Domains: []*frwr.Domain{r.domain, r.domain}})

	// This exposure fits only once the arena's registration has been evicted.
	r.revoke(r.expose(r.arena.Alloc(1 << 20)))
	large := frwr.Buffer{Data: make([]byte, 5<<19), Access: readWrite}
	_, err = r.pool.Expose(nil, large)
	must.Match(t, err, frwr.ErrBudgetFull)
	r.revoke(r.expose(large.Data))

	registered := kernel.FailSyscall(sim.RegisterMR, 1, unix.EPERM)
	if r.revoke(r.expose(memory[1<<20:])); registered.Fired() || r.domain.Pinned() != 4<<20 {
		t.Errorf("the memory was registered again, or %d bytes are pinned", r.domain.Pinned())
	}
}

func TestHugePagesCanBeAdopted(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Guest(t)
		const setting = "/proc/sys/vm/nr_hugepages"
		must.OK(t, os.WriteFile(setting, []byte("2"), 0))
		t.Cleanup(func() { must.OK(t, os.WriteFile(setting, []byte("0"), 0)) })
		r := newRig(t, d, frwr.PoolConfig{Strategy: frwr.Windows})
		memory := mapMemory(t, 4<<20, unix.MAP_HUGETLB)
		r.adopt(memory, &frwr.AdoptConfig{Domains: []*frwr.Domain{r.domain}})
		r.roundTrip(memory[2<<20-5000:])
	})
}

func TestALargeArenaBufferAsksForHugePages(t *testing.T) {
	rdmatest.Guest(t) // whose kernel has them
	arena := frwr.NewArena()
	defer arena.Close()
	start := uintptr(unsafe.Pointer(unsafe.SliceData(arena.Alloc(4 << 20))))
	areas, err := os.ReadFile("/proc/self/smaps")
	must.OK(t, err)
	_, area, _ := strings.Cut(string(areas), fmt.Sprintf("\n%x-%x ", start, start+4<<20))
	_, flags, _ := strings.Cut(area, "VmFlags:")
	if flags, _, _ = strings.Cut(flags, "\n"); start%(2<<20) != 0 || !strings.Contains(flags, " hg") {
		t.Errorf("the buffer at %#x has the flags %q", start, flags)
	}
}

func TestEveryRegistrationHasRelaxedOrderingUnlessTheDomainIsStrict(t *testing.T) {
	d := rdmatest.MLX5(t)
	r := newRig(t, d, frwr.PoolConfig{Strategy: frwr.PerCall})
	region := r.expose(make([]byte, 100))
	defer r.revoke(region)
	want := map[uint32]bool{region.Key(): true}
	for _, strict := range []bool{false, true} {
		domain := newDomain(t, r.domain.PD().Device(), &frwr.DomainConfig{StrictOrdering: strict})
		holder, spare := domain.NewHolder(), domain.TryAllocate(100, uverbs.LocalWrite)
		defer spare.Close()
		var hold frwr.Hold
		holder.Hold(&hold, r.arena.Alloc(100))
		defer holder.Release(&hold)
		want[hold.SGE.LKey], want[spare.LKey()] = !strict, !strict
	}
	keys := stage.CardReport(t).Keys
	for name, relaxed := range want {
		if key, live := keys[name]; !live || key.RelaxedWrites != relaxed || key.RelaxedReads != relaxed {
			t.Errorf("key %#x is %+v; relaxed should be %v", name, key, relaxed)
		}
	}
}
