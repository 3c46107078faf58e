//go:build linux

package sim_test

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/ioctl"
)

// These tests use no provider. They write commands and entries themselves, so
// that they can also write wrong ones.

var be = binary.BigEndian

// rig is an open simulated adapter with one UAR.
type rig struct {
	testing.TB
	*sim.Kernel
	*ioctl.Channel
	file, async sys.File
	registers   []byte
	uar         uint32
}

func newKernel(t testing.TB, config *sim.Config) *sim.Kernel {
	k := sim.New(config)
	t.Cleanup(func() {
		for _, v := range k.Violations() {
			t.Errorf("unexpected: %v", v)
		}
		if err := k.Close(); err != nil {
			t.Error(err)
		}
	})
	return k
}

func newRig(t testing.TB, config *sim.Config) *rig {
	r := &rig{TB: t, Kernel: newKernel(t, config)}
	r.file = must.Value(r.Open("/dev/infiniband/uverbs0"))
	r.Channel = ioctl.New(r.file, abi.RDMA_DRIVER_MLX5)
	request := abi.Mlx5IbAllocUcontextReqV2{TotalNumBfregs: 16, MaxCqeVersion: 1, LibCaps: abi.MLX5_LIB_CAP_DYN_UAR}
	r.ok(r.Call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT, ioctl.DriverIn(abi.Bytes(&request))))
	var fd, offset = uint32(0), uint64(0)
	r.ok(r.Call(abi.UVERBS_OBJECT_ASYNC_EVENT, abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC, ioctl.NewHandle(0, &fd)))
	r.async = must.Value(r.Adopt(int(fd), "async"))
	r.ok(r.allocUAR(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC, &r.uar, &offset))
	r.registers = must.Value(r.file.Map(int64(offset), r.PageSize(), sys.WriteOnly))
	t.Cleanup(func() { r.ok(errors.Join(r.async.Close(), r.file.Close(), r.Unmap(r.registers))) })
	return r
}

func (r *rig) ok(err error) { r.Helper(); is(r, err, nil) }

func is(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

// broke checks which rules were broken since the last check.
func (r *rig) broke(want ...connectx.Rule) {
	r.Helper()
	all := r.Violations()
	if !slices.EqualFunc(all, want, func(v connectx.Violation, rule connectx.Rule) bool { return v.Rule == rule }) {
		r.Errorf("the violations are %v, want %v", all, want)
	}
}

func address(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(&b[0]))) }

// pages lasts for the whole test binary, so that no order of clean-ups matters.
func (r *rig) pages(n int) []byte { return must.Value(r.MapAnonymous(n)) }

func (r *rig) allocUAR(kind uint64, id *uint32, offset *uint64) error {
	return r.Call(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC,
		ioctl.NewHandle(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, new(uint32)), ioctl.Const(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, kind),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, abi.Bytes(id)), ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, make([]byte, 4)),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, abi.Bytes(offset)))
}

func invoke[Response, Request any](r *rig, command uint32, request Request) (response Response, err error) {
	err = r.Invoke(command, ioctl.Payload{In: abi.Bytes(&request), Out: abi.Bytes(&response)}, ioctl.Payload{Out: make([]byte, 16)})
	return response, err
}

func (r *rig) newPD() uint32 {
	return must.Value(invoke[uint32](r, abi.IB_USER_VERBS_CMD_ALLOC_PD, abi.IbUverbsAllocPd{}))
}

const (
	localWrite = 1 << iota
	remoteWrite
	remoteRead
	remoteAtomic
	windowBind
	allRights = 1<<iota - 1
)

func (r *rig) register(pd uint32, b []byte, rights uint32) (abi.IbUverbsRegMrResp, error) {
	return invoke[abi.IbUverbsRegMrResp](r, abi.IB_USER_VERBS_CMD_REG_MR,
		abi.IbUverbsRegMr{Start: address(b), HcaVa: address(b), Length: uint64(len(b)), PdHandle: pd, AccessFlags: rights})
}

func (r *rig) deregister(mr abi.IbUverbsRegMrResp) {
	r.ok(r.Call(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY, ioctl.Handle(0, mr.MrHandle)))
}

func (r *rig) newWindow(pd uint32) uint32 {
	return must.Value(invoke[abi.IbUverbsAllocMwResp](r, abi.IB_USER_VERBS_CMD_ALLOC_MW, abi.IbUverbsAllocMw{PdHandle: pd, MwType: 2})).Rkey
}

const cqEntries = 16

type cq struct {
	*rig
	ring, record     []byte
	channel          sys.File
	handle, num, got uint32
}

func (r *rig) tryCQ(depth uint32, change func(*cq, *abi.Mlx5IbCreateCq)) (*cq, error) {
	c := &cq{rig: r, ring: r.pages(64 * cqEntries), record: r.pages(8)}
	for i := range cqEntries {
		c.ring[64*i+63] = 0xf0
	}
	c.channel = must.Value(r.Adopt(int(must.Value(invoke[uint32](r, abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, uint64(0)))), "channel"))
	r.Cleanup(func() { r.ok(c.channel.Close()) })
	driver := abi.Mlx5IbCreateCq{BufAddr: address(c.ring), DbAddr: address(c.record), CqeSize: 64, Flags: 2, UarPageIndex: uint16(r.uar)}
	change(c, &driver)
	return c, r.Call(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE,
		ioctl.NewHandle(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, &c.handle), ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_CQE, depth),
		ioctl.Const(abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE, 77), ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, 0),
		ioctl.FD(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, c.channel.Fd()), ioctl.Out(abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, make([]byte, 4)),
		ioctl.DriverIn(abi.Bytes(&driver)), ioctl.DriverOut(abi.Bytes(&c.num)))
}

func (r *rig) newCQ() *cq { return must.Value(r.tryCQ(cqEntries-1, func(*cq, *abi.Mlx5IbCreateCq) {})) }

// poll returns the next entry, or nil.
func (c *cq) poll() []byte {
	entry := c.ring[c.got%cqEntries*64:][:64]
	if entry[63]>>4 == 15 || uint32(entry[63]&1) != c.got/cqEntries&1 {
		return nil
	}
	c.got++
	be.PutUint32(c.record, c.got&0xffffff)
	return entry
}

// expect checks the syndromes of all waiting completions.
func (c *cq) expect(want ...byte) {
	c.Helper()
	var got []byte
	for entry := c.poll(); entry != nil; entry = c.poll() {
		got = append(got, entry[55])
	}
	if !slices.Equal(got, want) {
		c.Errorf("the syndromes are [% x], want [% x]", got, want)
	}
}

func (r *rig) store(offset int, value []byte) {
	copy(r.registers[offset:], value)
	r.DoorbellHook()(unsafe.Pointer(&r.registers[offset]), 0)
}

func (c *cq) arm(sequence uint32, solicited bool) {
	word := sequence<<28 | c.got
	if solicited {
		word |= 1 << 24
	}
	be.PutUint32(c.record[4:], word)
	c.store(0x20, be.AppendUint32(be.AppendUint32(nil, word), c.num))
}

const (
	sendBlocks = 16
	receives   = 8
	userIndex  = 0x123456
)

// end is a queue pair with a domain, a CQ and registered memory of its own.
type end struct {
	*cq
	pd, handle, num uint32
	rq, sq, record  []byte
	blocks, posted  uint16
	memory          []byte
	key             uint32
}

func (r *rig) tryEnd(change func(*abi.Mlx5IbCreateQp)) (*end, error) {
	ring := r.pages(16*receives + 64*sendBlocks)
	e := &end{cq: r.newCQ(), pd: r.newPD(), rq: ring[:16*receives], sq: ring[16*receives:], record: r.pages(8), memory: r.pages(4096)}
	e.key = must.Value(r.register(e.pd, e.memory, allRights)).Lkey
	capacity := abi.IbUverbsQpCap{MaxSendWr: 4, MaxRecvWr: receives, MaxSendSge: 1, MaxRecvSge: 1}
	driver := abi.Mlx5IbCreateQp{
		BufAddr: address(ring), DbAddr: address(e.record), SqWqeCount: sendBlocks, RqWqeCount: receives, RqWqeShift: 4,
		Flags: 0x400, Uidx: userIndex, BfregIndex: r.uar,
	}
	change(&driver)
	return e, r.Call(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE,
		ioctl.NewHandle(abi.UVERBS_ATTR_CREATE_QP_HANDLE, &e.handle), ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE, e.pd),
		ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, e.cq.handle), ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, e.cq.handle),
		ioctl.Const(abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE, 88), ioctl.In(abi.UVERBS_ATTR_CREATE_QP_CAP, abi.Bytes(&capacity)),
		ioctl.Const(abi.UVERBS_ATTR_CREATE_QP_TYPE, abi.IB_UVERBS_QPT_RC), ioctl.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, make([]byte, 20)),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, abi.Bytes(&e.num)), ioctl.DriverIn(abi.Bytes(&driver)))
}

func (r *rig) newEnd() *end { return must.Value(r.tryEnd(func(*abi.Mlx5IbCreateQp) {})) }

// The masks of the three steps to RTS, as ibv_modify_qp's manual lists them.
var stepMasks = [...]uint32{1: 0x39, 2: 0x129181, 3: 0x12e01}

func (e *end) modify(state uint8, mask uint32, attr abi.IbUverbsModifyQp) error {
	attr.QpHandle, attr.QpState, attr.AttrMask = e.handle, state, mask
	_, err := invoke[struct{}](e.rig, abi.IB_USER_VERBS_CMD_MODIFY_QP, attr)
	return err
}

func pathTo(peer *end) abi.IbUverbsModifyQp {
	return abi.IbUverbsModifyQp{
		Dest:    abi.IbUverbsQpDest{Dgid: netip.MustParseAddr("192.0.2.1").As16(), SgidIndex: 3, IsGlobal: 1, PortNum: 1},
		PortNum: 1, QpAccessFlags: remoteWrite | remoteRead | remoteAtomic, PathMtu: 3, DestQpNum: peer.num,
		MaxRdAtomic: 2, MaxDestRdAtomic: 2, Timeout: 14, RetryCnt: 1, MinRnrTimer: 12,
	}
}

func (e *end) connect(attr abi.IbUverbsModifyQp) {
	for state := uint8(1); state <= 3; state++ {
		e.ok(e.modify(state, stepMasks[state], attr))
	}
}

// pair connects two ends. change may alter the attributes of each.
func (r *rig) pair(change ...func(a, b *abi.IbUverbsModifyQp)) (a, b *end) {
	a, b = r.newEnd(), r.newEnd()
	ofA, ofB := pathTo(b), pathTo(a)
	for _, f := range change {
		f(&ofA, &ofB)
	}
	a.connect(ofA)
	b.connect(ofB)
	return a, b
}
