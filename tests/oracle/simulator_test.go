package oracle

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
	"unsafe"

	"github.com/google/go-cmp/cmp"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/oracle"
	"github.com/verbena-rdma/verbena/tests/internal/libmlx5"
	"github.com/verbena-rdma/verbena/uverbs"
)

// The simulated adapter is what most tests of the provider run on. Here
// libmlx5 drives it instead, so that a misreading of the formats which the two
// had in common would show.
func TestLibmlx5OnTheSimulatedAdapter(t *testing.T) {
	for name, shape := range map[string]sim.DeviceConfig{
		"RoCE":               {},
		"no write-combining": {NoWriteCombining: true},
		"CQE version 0":      {CQEVersion0: true},
		"InfiniBand":         {InfiniBand: true},
	} {
		t.Run(name, func(t *testing.T) {
			for name, check := range map[string]func(*traffic){
				"RC": (*traffic).reliable, "UC": (*traffic).unreliable, "UD": (*traffic).datagrams, "SRQ": (*traffic).shared,
				"windows": (*traffic).windows, "events": (*traffic).events,
			} {
				t.Run(name, func(t *testing.T) { check(newTraffic(t, shape)) })
			}
		})
	}
}

const (
	sender, receiver = 0, 1 // both slots and CQs
	target           = 2048 // the half of memory that messages go to
	laps             = 100  // enough to wrap every ring
)

// traffic is libmlx5 on a simulated adapter, with a page of registered memory.
type traffic struct {
	*testing.T
	kernel  *sim.Kernel
	library *libmlx5.Library
	path    uverbs.AHAttr
	memory  []byte
	key     uint32
	nums    [2]uint32
}

func newTraffic(t *testing.T, shape sim.DeviceConfig) *traffic {
	x := &traffic{T: t, kernel: sim.New(&sim.Config{ForeignRings: true, Devices: []sim.DeviceConfig{shape}}), memory: make([]byte, 2*target)}
	x.path = pathToSelf(t, x.kernel)
	var err error
	x.library, err = libmlx5.Open(x.kernel)
	must.OK(t, err)
	t.Cleanup(func() {
		must.OK(t, x.library.Close())
		must.OK(t, x.kernel.Close())
	})
	x.key, err = x.library.Register(x.memory, uverbs.LocalWrite|uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RemoteAtomic|uverbs.WindowBind)
	must.OK(t, err)
	for range 2 {
		_, err = x.library.CreateCQ(15)
		must.OK(t, err)
	}
	for i := range target {
		x.memory[i] = byte(1 + i%251)
	}
	return x
}

func pathToSelf(t *testing.T, kernel *sim.Kernel) uverbs.AHAttr {
	ours, err := oracle.OpenVerbena(kernel)
	must.OK(t, err)
	defer func() { must.OK(t, ours.Close()) }()
	port, err := ours.Device.Port(1)
	if must.OK(t, err); !port.NeedsGID {
		return uverbs.AHAttr{Port: 1, LID: port.LID}
	}
	gid, err := ours.Device.GIDFor(netip.MustParseAddr("192.0.2.1"))
	must.OK(t, err)
	return uverbs.AHAttr{Port: 1, GID: gid.Addr, GIDIndex: gid.Index, HopLimit: 64}
}

func (x *traffic) connect(transport uverbs.QPType, shared bool) {
	for slot := range x.nums {
		spec := oracle.QPSpec{Type: transport, SendCQ: slot, RecvCQ: slot, Shared: shared && slot == receiver}
		spec.Sizes = oracle.Sizes{SendDepth: 4, RecvDepth: 4, SendSGEs: 3, RecvSGEs: 3, MaxInline: 200}
		var err error
		x.nums[slot], _, err = x.library.CreateQP(slot, spec)
		must.OK(x.T, err)
	}
	for slot := range x.nums {
		must.OK(x.T, oracle.Connect(x.library, slot, transport, oracle.Peer{Path: x.path, QPNum: x.nums[1-slot]}))
	}
}

func (x *traffic) address(offset int) uint64 {
	return uint64(uintptr(unsafe.Pointer(&x.memory[offset])))
}

// sges splits a range in two.
func (x *traffic) sges(offset, length int) []uverbs.SGE {
	half := length / 2
	return []uverbs.SGE{{Addr: x.address(offset), Len: uint32(half), LKey: x.key}, {Addr: x.address(offset + half), Len: uint32(length - half), LKey: x.key}}
}

func (x *traffic) receive(slot int, id uint64) {
	x.Helper()
	clear(x.memory[target:])
	_, err := x.library.PostRecv(slot, []uverbs.RecvWR{{ID: id, SGEs: x.sges(target, 300)}})
	must.OK(x.T, err)
}

// run posts a request and checks its completion.
func (x *traffic) run(slot int, wr uverbs.SendWR, want uverbs.Completion) {
	x.Helper()
	wr.ID, wr.Flags, want.ID = 7, uverbs.Signaled, 7
	_, err := x.library.PostSend(slot, []uverbs.SendWR{wr})
	must.OK(x.T, err)
	x.library.RingDoorbells()
	x.expect(slot, want)
}

func (x *traffic) expect(slot int, want uverbs.Completion) {
	x.Helper()
	got := make([]uverbs.Completion, 4)
	n, err := x.library.Poll(slot, got)
	must.OK(x.T, err)
	got[0].VendorError, want.QPNum = 0, x.nums[slot]
	if diff := cmp.Diff([]uverbs.Completion{want}, got[:n]); diff != "" {
		x.Fatalf("completions (-want +got):\n%s\n%v", diff, x.kernel.Violations())
	}
}

// arrived checks that the first bytes of memory, and no more, are at an offset in the target.
func (x *traffic) arrived(offset, length int) {
	x.Helper()
	if want := slices.Concat(x.memory[:length], []byte{0}); !bytes.HasPrefix(x.memory[target+offset:], want) {
		x.Fatalf("%d bytes did not arrive", length)
	}
}

// message is inline on every other lap.
func (x *traffic) message(op uverbs.Opcode, lap int) (wr uverbs.SendWR, length int) {
	wr, length = uverbs.SendWR{Op: op, Imm: 0x01020304, RemoteAddr: x.address(target), RKey: x.key}, 2*lap
	if lap%2 == 0 {
		wr.SGEs = x.sges(0, length)
	} else {
		wr.Inline = x.memory[:length]
	}
	return wr, length
}
