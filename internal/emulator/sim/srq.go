package sim

import (
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// srq is a shared receive queue: a list whose links software writes.
type srq struct {
	users
	receiveRing
	memory queueMemory
	num    uint32
	pd     *pd
	head   uint16
	sges   uint32
	limit  uint32
	events eventTarget
}

func (s *srq) free(ctx *context) {
	s.pd.users--
	s.events.forget()
	ctx.unpinQueue(&s.memory)
}

func (k *Kernel) takeShared(q *qp, s *srq) (index uint16, segments []byte) {
	index, entry := s.head, s.entry(s.head)
	s.head = be.Uint16(entry[srqNextIndex:])
	s.consumed++
	if int(s.head) >= s.entries {
		k.violate(MalformedEntry, q.num, "entry %d of SRQ %#x links to %d", index, s.num, s.head)
	}
	if s.limit > 0 {
		if k.readReceiveRecord(q, &s.receiveRing); uint32(s.posted-s.consumed) < s.limit {
			s.limit = 0
			s.events.raise(EventSRQLimit)
		}
	}
	return index, entry[segmentSize:][:int(s.sges)*segmentSize]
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
	case depth >= maxQueueEntries || s.sges >= maxReceiveEntry/segmentSize || driver.Reserved0 != 0 || driver.Reserved1 != 0:
		return syscall.EINVAL
	case len(c.out(abi.UVERBS_ATTR_UHW_OUT)) < int(unsafe.Sizeof(s.num)):
		return syscall.EFAULT
	}
	s.entries, s.stride = ceilPowerOfTwo(int(depth)+1), ceilPowerOfTwo(int(max(s.sges, 1)+1)*segmentSize)
	if s.memory, err = c.ctx.pinQueue(driver.BufAddr, s.entries*s.stride, driver.DbAddr, 1); err != nil {
		return err
	}
	s.ring, s.record, s.num = s.memory.ring.bytes, s.memory.record.bytes, c.ctx.kernel.nextNumber()
	s.pd.users++
	c.created(abi.UVERBS_ATTR_CREATE_SRQ_HANDLE, abi.UVERBS_OBJECT_SRQ, s)
	put(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, uint32(s.entries-1))
	put(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, s.sges)
	put(c, abi.UVERBS_ATTR_UHW_OUT, s.num)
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
	case request.SrqLimit >= uint32(s.entries):
		return syscall.EINVAL
	}
	s.limit = request.SrqLimit
	return nil
}

func querySRQ(c *command, request *abi.IbUverbsQuerySrq, response *abi.IbUverbsQuerySrqResp) error {
	s, err := lookUp[*srq](c.ctx, abi.UVERBS_OBJECT_SRQ, request.SrqHandle)
	if err == nil {
		*response = abi.IbUverbsQuerySrqResp{MaxWr: uint32(s.entries - 1), MaxSge: s.sges, SrqLimit: s.limit}
	}
	return err
}
