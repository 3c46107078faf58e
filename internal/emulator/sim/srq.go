package sim

import (
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// srq is a shared receive queue.
type srq struct {
	users
	hardware    *connectx.SRQ
	memory      queueMemory
	pd          *pd
	depth, sges uint32
	events      eventTarget
}

func (s *srq) free(ctx *context) {
	_ = s.hardware.Destroy() // its queue pairs have gone first
	s.pd.users--
	s.events.forget()
	ctx.unpinQueue(&s.memory)
}

var createSRQMethod = method{CreateSRQ, createSRQ, []attrSpec{
	creates(abi.UVERBS_ATTR_CREATE_SRQ_HANDLE),
	uses(abi.UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, abi.UVERBS_OBJECT_PD),
	constant(abi.UVERBS_ATTR_CREATE_SRQ_TYPE),
	input[uint64](abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE),
	input[uint32](abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR),
	input[uint32](abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE),
	input[uint32](abi.UVERBS_ATTR_CREATE_SRQ_LIMIT),
	asyncEventsTo(abi.UVERBS_ATTR_CREATE_SRQ_EVENT_FD),
	output[uint32](abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR),
	output[uint32](abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE),
	output[uint32](abi.UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM).orNone(),
	driverIn, driverOut,
}}

// createSRQ follows mlx5_ib_create_srq, which works the ring's shape out for
// itself and ignores the limit.
func createSRQ(c *command) (err error) {
	driver := get[abi.Mlx5IbCreateSrq](c, abi.UVERBS_ATTR_UHW_IN)
	depth := get[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR)
	s := &srq{
		pd:     named[*pd](c, abi.UVERBS_ATTR_CREATE_SRQ_PD_HANDLE),
		sges:   get[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE),
		events: c.eventTarget(abi.UVERBS_ATTR_CREATE_SRQ_EVENT_FD, abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE),
	}
	switch {
	case get[uint64](c, abi.UVERBS_ATTR_CREATE_SRQ_TYPE) != abi.IB_UVERBS_SRQT_BASIC || driver.Flags != 0:
		return syscall.EOPNOTSUPP
	case depth >= connectx.MaxQueueEntries || s.sges >= connectx.MaxReceiveEntry/segmentSize || driver.Reserved0 != 0 || driver.Reserved1 != 0:
		return syscall.EINVAL
	case uintptr(len(c.out(abi.UVERBS_ATTR_UHW_OUT))) < sizeOf[uint32]():
		return syscall.EFAULT
	}
	spec := connectx.SRQSpec{
		Entries: extent.CeilPowerOfTwo(int(depth) + 1), Stride: extent.CeilPowerOfTwo(int(max(s.sges, 1)+1) * segmentSize),
		Domain: s.pd.num, Strict: true, Notify: s.events.notify,
	}
	if s.memory, err = c.ctx.pinQueue(driver.BufAddr, spec.Entries*spec.Stride, driver.DbAddr, false); err != nil {
		return err
	}
	s.depth, spec.QueueMemory = uint32(spec.Entries-1), s.memory.forAdapter()
	if s.hardware, err = c.ctx.dev.adapter.CreateSRQ(spec); err != nil {
		c.ctx.unpinQueue(&s.memory)
		return errnoOf(err)
	}
	s.pd.users++
	c.created(abi.UVERBS_ATTR_CREATE_SRQ_HANDLE, abi.UVERBS_OBJECT_SRQ, s)
	put(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, s.depth)
	put(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, s.sges)
	put(c, abi.UVERBS_ATTR_UHW_OUT, s.hardware.Number())
	return nil
}

// The kernel's enum ib_srq_attr_mask.
const (
	srqSetDepth = 1 << iota
	srqSetLimit
)

func modifySRQ(c *command, request *abi.IbUverbsModifySrq, _ *noResponse) error {
	s, err := lookUp[*srq](c.ctx, abi.UVERBS_OBJECT_SRQ, request.SrqHandle)
	switch {
	case err != nil:
		return err
	case request.AttrMask&srqSetDepth != 0:
		return syscall.EINVAL
	case request.AttrMask&srqSetLimit == 0:
		return nil
	case request.SrqLimit > s.depth:
		return syscall.EINVAL
	}
	s.hardware.SetLimit(uint16(request.SrqLimit))
	return nil
}

func querySRQ(c *command, request *abi.IbUverbsQuerySrq, response *abi.IbUverbsQuerySrqResp) error {
	s, err := lookUp[*srq](c.ctx, abi.UVERBS_OBJECT_SRQ, request.SrqHandle)
	if err == nil {
		*response = abi.IbUverbsQuerySrqResp{MaxWr: s.depth, MaxSge: s.sges, SrqLimit: uint32(s.hardware.Limit())}
	}
	return err
}
