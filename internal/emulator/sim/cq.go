package sim

import (
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// cq is a completion queue.
type cq struct {
	users
	queueMemory
	num     uint32
	uar     *uar
	entries uint32
	stride  int

	produced      uint32
	consumed      uint32 // the doorbell record, as last read
	overrun       bool
	ignoreOverrun bool

	armed         bool
	solicitedOnly bool
	sequence      uint32 // events sent
	lastSolicited uint32 // produced, after the last entry that would wake a solicited-only waiter
	everSolicited bool

	channel     *eventFile
	completions eventCount
	events      eventTarget
}

func (c *cq) free(ctx *context) {
	delete(ctx.kernel.cqs, c.num)
	c.channel.forget(&c.completions)
	c.events.forget()
	ctx.unpinQueue(&c.queueMemory)
}

var createCQMethod = method{CreateCQ, createCQ, []attrSpec{
	creates(abi.UVERBS_ATTR_CREATE_CQ_HANDLE),
	input[uint32](abi.UVERBS_ATTR_CREATE_CQ_CQE),
	input[uint64](abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
	completionsTo(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL),
	input[uint32](abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR),
	flags(abi.UVERBS_ATTR_CREATE_CQ_FLAGS),
	output[uint32](abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE),
	asyncEventsTo(abi.UVERBS_ATTR_CREATE_CQ_EVENT_FD),
	input[uint32](abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX).orNone(),
	driverIn, driverOut,
}}

// createCQ follows mlx5_ib_create_cq, which adds one entry and rounds up.
func createCQ(c *command) (err error) {
	const (
		coreFlags   = abi.IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION | abi.IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN
		driverFlags = abi.MLX5_IB_CREATE_CQ_FLAGS_CQE_128B_PAD | abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX
	)
	ctx, k, payload := c.ctx, c.ctx.kernel, c.in(abi.UVERBS_ATTR_UHW_IN)
	driver, options := abi.Decode[abi.Mlx5IbCreateCq](payload), get[uint64](c, abi.UVERBS_ATTR_CREATE_CQ_FLAGS)
	queue := &cq{
		entries:       uint32(ceilPowerOfTwo(min(int(get[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_CQE)), maxCQEntries) + 1)),
		stride:        int(driver.CqeSize),
		ignoreOverrun: options&abi.IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0,
		channel:       c.eventFile(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL),
		events:        c.eventTarget(abi.UVERBS_ATTR_CREATE_CQ_EVENT_FD, abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
	}
	if c.find(abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX) != nil {
		queue.uar = ctx.uars[get[uint32](c, abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX)]
	} else if driver.Flags&abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX != 0 {
		queue.uar = ctx.uars[uint32(driver.UarPageIndex)]
	}
	switch {
	case queue.entries > maxCQEntries || options&^coreFlags != 0 ||
		get[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR) >= completionVectors,
		len(payload) < int(unsafe.Offsetof(driver.Flags)) || driver.Flags&^driverFlags != 0 ||
			driver.Reserved0 != 0 || driver.Reserved1 != 0,
		queue.stride != cqeSize && queue.stride != 2*cqeSize || queue.uar == nil:
		return syscall.EINVAL
	case driver.CqeCompEn != 0:
		return syscall.EOPNOTSUPP
	case len(c.out(abi.UVERBS_ATTR_UHW_OUT)) < int(unsafe.Sizeof(queue.num)):
		return syscall.EFAULT
	}
	if queue.queueMemory, err = ctx.pinQueue(driver.BufAddr, int(queue.entries)*queue.stride, driver.DbAddr, 2); err != nil {
		return err
	}
	queue.num = k.nextNumber()
	k.cqs[queue.num] = queue
	for end := queue.stride; end <= len(queue.ring.bytes); end += queue.stride {
		if queue.ring.bytes[end-cqeSize+cqeOpOwn]>>4 != cqeInvalid {
			k.violate(BadPlacement, 0, "entry %d of the new CQ %#x looks valid", end/queue.stride-1, queue.num)
			break
		}
	}
	c.created(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, abi.UVERBS_OBJECT_CQ, queue)
	put(c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, queue.entries-1)
	put(c, abi.UVERBS_ATTR_UHW_OUT, queue.num)
	return nil
}
