package uverbs_test

import (
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestLockedMemoryLimitOfARealKernel(t *testing.T) {
	const limit = 1 << 20
	rdmatest.Unprivileged(t, limit, func(t *testing.T, on *rdmatest.Device) {
		r := newRig(t, on)
		a, b := r.pair(uverbs.QPConfig{})
		r.lacksLockedMemory(errorOf(a.pd.Register(make([]byte, limit), uverbs.LocalWrite)), limit, limit)
		a.deliver(b, 1, 0)
	})
}

// A container's user may hold CAP_IPC_LOCK without its being effective.
func TestOnlyAnEffectiveCapabilityLiftsTheLimit(t *testing.T) {
	const limit = 1 << 20
	r := newRig(t, rdmatest.Guest(t))
	pd, memory := must.Value(r.device.AllocPD()), make([]byte, 2*limit)
	var old unix.Rlimit
	r.ok(unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
	r.ok(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: old.Max}))
	defer func() { r.ok(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old)) }()
	r.equal("limit with the capability", sys.Current().LockLimit(), int64(sys.Unlimited))
	r.ok(must.Value(pd.Register(memory, 0)).Close())

	runtime.LockOSThread() // for good, so that the changed thread ends
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	r.ok(unix.Capget(&header, &sets[0]))
	sets[0].Effective &^= 1 << unix.CAP_IPC_LOCK
	r.ok(unix.Capset(&header, &sets[0]))
	r.lacksLockedMemory(errorOf(pd.Register(memory, 0)), limit, 2*limit)
}

func TestConformanceOfTheProcess(t *testing.T) {
	conform(t, trial{"mapped memory", mappedMemory}, trial{"starting programs during transfers", startingPrograms})
}

func mappedMemory(r *rig) {
	pd := must.Value(r.device.AllocPD())
	readOnly := must.Value(unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANONYMOUS))
	r.refused(errorOf(pd.Register(readOnly, uverbs.LocalWrite)), unix.EFAULT, "read-only")
	r.refused(errorOf(pd.Register(readOnly, uverbs.WindowBind)), unix.EFAULT, "read-only")
	// Linux 6.1 pins everything for writing.
	if mr, err := pd.Register(readOnly, uverbs.RemoteRead); !r.on.Simulated && stage.OldKernel() {
		r.refused(err, unix.EFAULT, "read-only")
	} else {
		r.ok(err)
		r.ok(mr.Close())
	}
	r.ok(unix.Munmap(readOnly))
}

// The kernel refuses write(2) on a device that was opened under other credentials.
func TestVerbsAfterChangingCredentials(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
		r := newRig(t, rdmatest.Guest(t))
		a, b := r.pair(uverbs.QPConfig{})
		t.Run("as nobody", func(t *testing.T) {
			// The thread stays locked, so it ends with this goroutine.
			runtime.LockOSThread()
			if _, _, errno := unix.RawSyscall(unix.SYS_SETRESGID, rdmatest.Nobody, rdmatest.Nobody, rdmatest.Nobody); errno != 0 {
				t.Fatal(errno)
			}
			r.T = t
			a.deliver(b, 1, 0)
			b.succeeds(1, uverbs.OpRecv)
			r.ok(errorOf(a.pd.Register(a.memory, 0)))
		})
	})
}

func startingPrograms(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	var child sync.WaitGroup
	defer child.Wait()
	done := make(chan struct{})
	child.Go(func() {
		defer close(done)
		for range 5 {
			if open, err := exec.Command("ls", "-l", "/proc/self/fd").Output(); err != nil || strings.Contains(string(open), "infiniband") {
				r.Errorf("a child has these open: %s, error %v", open, err)
			}
		}
	})
	for turn := byte(0); ; turn++ {
		// A page that a fork had made copy-on-write would part from the device's here.
		a.memory[0] = turn
		a.run(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(0, 100)}, 0), uverbs.OpWrite)
		r.same(b.memory[:100], a.memory[:100])
		select {
		case <-done:
			return
		default:
		}
	}
}

func TestManyGIDs(t *testing.T) {
	const added = 40
	on, _ := rdmatest.Veth(t)
	r, link := newRig(t, on), must.Value(netlink.LinkByName(on.Netdev))
	last := netip.MustParseAddr("203.0.113.0")
	for range added {
		last = last.Next()
		r.ok(netlink.AddrAdd(link, must.Value(netlink.ParseAddr(last.String()+"/32"))))
	}
	for !slices.ContainsFunc(must.Value(r.device.GIDs(1)), func(e uverbs.GIDEntry) bool { return e.Addr == last }) {
		r.equal("port", r.event(uverbs.EventGIDChanged).Port, 1)
	}
	r.equal("more than were added", len(must.Value(r.device.GIDs(1))) > added, true)
}
