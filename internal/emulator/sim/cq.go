package sim

import (
	"syscall"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// cq is a completion queue.
type cq struct {
	users
	hardware    *connectx.CQ
	vector      uint32
	memory      queueMemory
	channel     *eventFile
	completions eventCount
	events      eventTarget
}

func (c *cq) free(ctx *context) {
	_ = c.hardware.Destroy() // its queue pairs have gone first
	c.channel.forget(&c.completions)
	c.events.forget()
	ctx.unpinQueue(&c.memory)
}

func (c *cq) notify(event connectx.Event) {
	if event != connectx.EventCompletion {
		c.events.notify(event)
	} else if c.channel != nil {
		c.channel.push(queuedEvent{element: c.events.element, source: &c.completions})
	}
}

func (c *cq) caughtUp() bool {
	return c.channel != nil && c.completions.unread == 0 && !c.channel.closed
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
	ctx, payload := c.ctx, c.in(abi.UVERBS_ATTR_UHW_IN)
	driver, options := abi.Decode[abi.Mlx5IbCreateCq](payload), get[uint64](c, abi.UVERBS_ATTR_CREATE_CQ_FLAGS)
	queue := &cq{
		vector:  get[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR),
		channel: c.eventFile(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL),
		events:  c.eventTarget(abi.UVERBS_ATTR_CREATE_CQ_EVENT_FD, abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
	}
	spec := connectx.CQSpec{IgnoreOverrun: options&abi.IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0, Strict: true, Notify: queue.notify, CaughtUp: queue.caughtUp}
	spec.Entries = uint32(extent.CeilPowerOfTwo(min(int(get[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_CQE)), connectx.MaxCQEntries) + 1))
	spec.Stride = int(driver.CqeSize)
	if options&abi.IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION != 0 {
		spec.Clock = ticks
	}
	if c.find(abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX) != nil {
		spec.UAR = ctx.uars[get[uint32](c, abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX)]
	} else if driver.Flags&abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX != 0 {
		spec.UAR = ctx.uars[uint32(driver.UarPageIndex)]
	}
	switch {
	case spec.Entries > connectx.MaxCQEntries || options&^coreFlags != 0 ||
		queue.vector >= completionVectors,
		len(payload) < int(unsafe.Offsetof(driver.Flags)) || driver.Flags&^driverFlags != 0 ||
			driver.Reserved0 != 0 || driver.Reserved1 != 0,
		spec.Stride != 64 && spec.Stride != 128:
		return syscall.EINVAL
	case driver.CqeCompEn != 0:
		return syscall.EOPNOTSUPP
	case uintptr(len(c.out(abi.UVERBS_ATTR_UHW_OUT))) < sizeOf[uint32]():
		return syscall.EFAULT
	}
	if queue.memory, err = ctx.pinQueue(driver.BufAddr, int(spec.Entries)*spec.Stride, driver.DbAddr, true); err != nil {
		return err
	}
	spec.Ring, spec.Record = connectx.ContiguousRing(queue.memory.ring.bytes), queue.memory.record
	if queue.hardware, err = ctx.dev.adapter.CreateCQ(spec); err != nil {
		ctx.unpinQueue(&queue.memory)
		return errnoOf(err)
	}
	c.created(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, abi.UVERBS_OBJECT_CQ, queue)
	put(c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, spec.Entries-1)
	put(c, abi.UVERBS_ATTR_UHW_OUT, queue.hardware.Number())
	return nil
}

func modifyCQ(c *command, request *abi.IbUverbsExModifyCq, _ *noResponse) error {
	const moderate = 1
	queue, err := lookUp[*cq](c.ctx, abi.UVERBS_OBJECT_CQ, request.CqHandle)
	switch {
	case request.AttrMask > moderate:
		return syscall.EOPNOTSUPP
	case request.AttrMask == 0 || request.Reserved != 0 || request.Attr.CqPeriod > connectx.MaxModerationPeriod:
		return syscall.EINVAL
	case err == nil:
		queue.hardware.Moderate(int(request.Attr.CqCount), time.Duration(request.Attr.CqPeriod)*time.Microsecond)
	}
	return err
}
