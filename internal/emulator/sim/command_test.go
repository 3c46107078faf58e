//go:build linux

package sim_test

import (
	"math/bits"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/ioctl"
)

func errorOf[T any](_ T, err error) error { return err }

func TestCommandsAreRefusedAsLinuxDoes(t *testing.T) {
	port := []ioctl.Attr{ioctl.Const(0, 1), ioctl.Out(1, make([]byte, 48))}
	queryPort := func(attrs ...ioctl.Attr) func(*rig) error {
		return func(r *rig) error { return r.Call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT, attrs...) }
	}
	destroyPD := func(r *rig, handle uint32) error { return r.Call(abi.UVERBS_OBJECT_PD, 0, ioctl.Handle(0, handle)) }
	createCQ := func(change func(*abi.Mlx5IbCreateCq)) func(*rig) error {
		return func(r *rig) error {
			return errorOf(r.tryCQ(cqEntries-1, func(_ *cq, driver *abi.Mlx5IbCreateCq) { change(driver) }))
		}
	}
	createQP := func(change func(*abi.Mlx5IbCreateQp)) func(*rig) error {
		return func(r *rig) error { return errorOf(r.tryEnd(change)) }
	}
	for name, c := range map[string]struct {
		do   func(*rig) error
		want error
	}{
		"a good command":       {queryPort(port...), nil},
		"a missing attribute":  {queryPort(port[0]), syscall.EINVAL},
		"a repeated attribute": {queryPort(port[0], port[0], port[1]), syscall.EINVAL},
		"an unknown attribute": {queryPort(port[0], port[1], ioctl.Const(9, 0)), syscall.EPROTONOSUPPORT},
		"a short constant":     {queryPort(ioctl.Uint32(0, 1), port[1]), syscall.EINVAL},
		"a short response":     {queryPort(port[0], ioctl.Out(1, make([]byte, 8))), syscall.EINVAL},
		"an unknown method":    {func(r *rig) error { return r.Call(abi.UVERBS_OBJECT_DEVICE, 99) }, syscall.EPROTONOSUPPORT},
		"another driver": {func(r *rig) error {
			return ioctl.New(r.file, abi.RDMA_DRIVER_RXE).Call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT, port...)
		}, syscall.EINVAL},
		"a wrong length": {func(r *rig) error {
			return r.file.Ioctl(0xc0181b01, unsafe.Pointer(&abi.IbUverbsIoctlHdr{Length: 32, DriverId: abi.RDMA_DRIVER_MLX5}))
		}, syscall.EINVAL},
		"a short legacy body": {func(r *rig) error {
			return errorOf(invoke[abi.IbUverbsRegMrResp](r, abi.IB_USER_VERBS_CMD_REG_MR, uint64(0)))
		}, syscall.ENOSPC},
		"an unknown handle":          {func(r *rig) error { return destroyPD(r, 99) }, syscall.ENOENT},
		"a handle of another kind":   {func(r *rig) error { return destroyPD(r, r.newCQ().handle) }, syscall.EINVAL},
		"a domain in use":            {func(r *rig) error { return destroyPD(r, r.newEnd().pd) }, syscall.EBUSY},
		"remote without local write": {func(r *rig) error { return errorOf(r.register(r.newPD(), r.pages(1), remoteWrite)) }, syscall.EINVAL},
		"a legacy UAR offset":        {func(r *rig) error { return errorOf(r.file.Map(0, 4096, sys.WriteOnly)) }, syscall.EINVAL},
		"a CQ with no UAR":           {createCQ(func(d *abi.Mlx5IbCreateCq) { d.Flags = 0 }), syscall.EINVAL},
		"a CQ of odd entries":        {createCQ(func(d *abi.Mlx5IbCreateCq) { d.CqeSize = 32 }), syscall.EINVAL},
		"a QP with no UAR":           {createQP(func(d *abi.Mlx5IbCreateQp) { d.Flags = 0 }), syscall.EINVAL},
		"a QP with no index":         {createQP(func(d *abi.Mlx5IbCreateQp) { d.Uidx = 0xffffff }), syscall.EINVAL},
		"a send queue of 12":         {createQP(func(d *abi.Mlx5IbCreateQp) { d.SqWqeCount = 12 }), syscall.EINVAL},
		"a ring past its pages":      {createQP(func(d *abi.Mlx5IbCreateQp) { d.SqWqeCount = 4096 }), syscall.EFAULT},
	} {
		t.Run(name, func(t *testing.T) { is(t, c.do(newRig(t, nil)), c.want) })
	}
}

func TestEachTransitionNeedsExactlyItsAttributes(t *testing.T) {
	e := newRig(t, nil).newEnd()
	attr := pathTo(e)
	is(t, e.modify(2, stepMasks[2], attr), syscall.EINVAL)
	for state := uint8(1); state <= 3; state++ {
		mask := stepMasks[state]
		for left := mask &^ 1; left != 0; left &= left - 1 {
			is(t, e.modify(state, mask&^(1<<bits.TrailingZeros32(left)), attr), syscall.EINVAL)
		}
		const qkey = 1 << 6
		is(t, e.modify(state, mask|qkey, attr), syscall.EINVAL)
		e.ok(e.modify(state, mask, attr))
	}
}

func TestPinnedPagesCountAgainstTheLimit(t *testing.T) {
	const page = 64 << 10
	r := newRig(t, &sim.Config{PageSize: page, LockLimit: 3 * page})
	pd, memory := r.newPD(), r.pages(2*page)
	equal(t, "the offset in its page", address(memory)%page, 0)
	straddling := must.Value(r.register(pd, memory[page-1:page+1], 0))
	must.Value(r.register(pd, memory[:1], 0))
	equal(t, "what is pinned", r.Usage().PinnedBytes, 3*page)
	is(t, errorOf(r.register(pd, memory[:1], 0)), syscall.ENOMEM)
	r.deregister(straddling)
	r.newCQ()
	equal(t, "what is pinned with a ring and its record", r.Usage().PinnedBytes, 3*page)

	r = newRig(t, &sim.Config{LockLimit: sim.NoLocking})
	is(t, errorOf(r.register(r.newPD(), r.pages(1), 0)), syscall.EPERM)
}

func TestShapes(t *testing.T) {
	r := newRig(t, &sim.Config{
		CMError: syscall.ENOENT,
		Devices: []sim.DeviceConfig{{NoWriteCombining: true, NoWindows: true, CQEVersion0: true, UARs: 2}, {OpenError: syscall.EACCES}},
	})
	var id, offset = new(uint32), new(uint64)
	is(t, r.allocUAR(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF, id, offset), syscall.EOPNOTSUPP)
	is(t, r.allocUAR(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC, id, offset), nil)
	is(t, r.allocUAR(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC, id, offset), syscall.ENOMEM)
	is(t, errorOf(invoke[uint64](r, abi.IB_USER_VERBS_CMD_ALLOC_MW, abi.IbUverbsAllocMw{PdHandle: r.newPD(), MwType: 2})), syscall.EOPNOTSUPP)
	is(t, errorOf(r.tryEnd(func(*abi.Mlx5IbCreateQp) {})), syscall.EINVAL)
	is(t, errorOf(r.tryEnd(func(d *abi.Mlx5IbCreateQp) { d.Uidx = 0xffffff })), nil)
	is(t, errorOf(r.Open("/dev/infiniband/uverbs1")), syscall.EACCES)
	is(t, errorOf(r.Open("/dev/infiniband/rdma_cm")), syscall.ENOENT)
}

// untidy is a test whose clean-ups never run.
type untidy struct{ testing.TB }

func (untidy) Cleanup(func()) {}

func TestCloseListsLeaksAndAProvidersMistakes(t *testing.T) {
	r := newRig(untidy{t}, nil)
	a, _ := r.pair()
	a.post(entry(0x1b, 0, 0))
	// The mapping alone keeps the context and all in it.
	r.ok(r.file.Close())
	err := r.Close()
	for _, want := range []string{"DeviceMappings 1", "QPs 2", "MRs 2", "malformed entry"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Close says %v, with no word of %q", err, want)
		}
	}
}
