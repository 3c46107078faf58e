package sim

import (
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// users counts the objects that depend on another.
type users int

func (u *users) busy() bool { return *u > 0 }

// pd is a protection domain.
type pd struct{ users }

func (*pd) free(*context) {}

func allocPD(c *command, _ *abi.IbUverbsAllocPd, response *abi.IbUverbsAllocPdResp) error {
	if uintptr(len(c.out(abi.UVERBS_ATTR_UHW_OUT))) < sizeOf[abi.Mlx5IbAllocPdResp]() {
		return syscall.EFAULT
	}
	response.PdHandle = c.ctx.add(abi.UVERBS_OBJECT_PD, new(pd))
	put(c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5IbAllocPdResp{Pdn: c.ctx.kernel.nextNumber()})
	return nil
}

func (*memoryKey) busy() bool { return false }

func (m *memoryKey) free(ctx *context) {
	if m.windows > 0 {
		ctx.kernel.violate(WindowOutlived, 0, "region %#x was deregistered under %d windows", m.key, m.windows)
	}
	m.unbind()
	ctx.dev.keys.remove(m)
	ctx.kernel.unpin(&m.pin)
	m.memory = nil
	m.pd.users--
}

func (ctx *context) addKey(kind uint16, m *memoryKey) (handle uint32) {
	m.pd.users++
	ctx.dev.keys.add(m)
	return ctx.add(kind, m)
}

const (
	supportedAccess = mayWriteLocally | remoteRights | mayBind | abi.IB_UVERBS_ACCESS_ZERO_BASED |
		abi.IB_UVERBS_ACCESS_HUGETLB | abi.IB_UVERBS_ACCESS_OPTIONAL_RANGE
	windowType2 = 2
)

func registerRegion(c *command, request *abi.IbUverbsRegMr, response *abi.IbUverbsRegMrResp) error {
	k, rights := c.ctx.kernel, access(request.AccessFlags)
	if (request.Start^request.HcaVa)%uint64(k.config.PageSize) != 0 || rights&^supportedAccess != 0 ||
		rights&(mayWrite|mayUpdate) != 0 && rights&mayWriteLocally == 0 {
		return syscall.EINVAL
	}
	domain, err := lookUp[*pd](c.ctx, abi.UVERBS_OBJECT_PD, request.PdHandle)
	if err != nil {
		return err
	}
	pin, err := k.pin(request.Start, request.Length)
	if err != nil {
		return err
	}
	region := &memoryKey{pd: domain, memory: pin.bytes, start: request.HcaVa, rights: rights, pin: pin}
	response.MrHandle = c.ctx.addKey(abi.UVERBS_OBJECT_MR, region)
	response.Lkey, response.Rkey = region.key, region.key
	return nil
}

func allocWindow(c *command, request *abi.IbUverbsAllocMw, response *abi.IbUverbsAllocMwResp) error {
	domain, err := lookUp[*pd](c.ctx, abi.UVERBS_OBJECT_PD, request.PdHandle)
	switch {
	case err != nil:
		return err
	case request.MwType == 0 || request.MwType > windowType2:
		return syscall.EINVAL
	case c.ctx.dev.NoWindows || request.MwType != windowType2 || !allZero(c.in(abi.UVERBS_ATTR_UHW_IN)):
		return syscall.EOPNOTSUPP
	}
	window := &memoryKey{pd: domain, window: true}
	response.MwHandle = c.ctx.addKey(abi.UVERBS_OBJECT_MW, window)
	response.Rkey = window.key
	return nil
}
