package sim

import (
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

// qp is a queue pair, as the core and the driver see it.
type qp struct {
	hardware  *connectx.QP
	transport connectx.Transport
	memory    queueMemory
	pd        *pd
	// parents are its domain and its queues.
	parents []*users
	events  eventTarget
	groups  []membership

	receives, receiveSGEs uint32
	signalAll             bool
	driverState
}

// driverState is what the driver remembers of a queue pair's last changes. The
// adapter may have left that state since.
type driverState struct {
	state              qpState
	port               uint8
	access             access
	responderResources uint8
}

func (q *qp) busy() bool { return len(q.groups) > 0 }

func (q *qp) free(ctx *context) {
	delete(ctx.kernel.qps, q.hardware.Number())
	q.hardware.Destroy()
	for _, parent := range q.parents {
		*parent--
	}
	q.events.forget()
	ctx.unpinQueue(&q.memory)
}

var createQPMethod = method{CreateQP, createQP, []attrSpec{
	creates(abi.UVERBS_ATTR_CREATE_QP_HANDLE),
	uses(abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE, abi.UVERBS_OBJECT_PD),
	uses(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, abi.UVERBS_OBJECT_CQ),
	uses(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, abi.UVERBS_OBJECT_CQ),
	uses(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, abi.UVERBS_OBJECT_SRQ).orNone(),
	input[uint64](abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE),
	growing(input[abi.IbUverbsQpCap](abi.UVERBS_ATTR_CREATE_QP_CAP)),
	constant(abi.UVERBS_ATTR_CREATE_QP_TYPE),
	flags(abi.UVERBS_ATTR_CREATE_QP_FLAGS),
	asyncEventsTo(abi.UVERBS_ATTR_CREATE_QP_EVENT_FD),
	growing(output[abi.IbUverbsQpCap](abi.UVERBS_ATTR_CREATE_QP_RESP_CAP)),
	output[uint32](abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM),
	driverIn, driverOut,
}}

// noUserIndex is MLX5_IB_DEFAULT_UIDX.
const noUserIndex = mask24

func createQP(c *command) error {
	const driverFlags = abi.MLX5_QP_FLAG_SCATTER_CQE | abi.MLX5_QP_FLAG_ALLOW_SCATTER_CQE | abi.MLX5_QP_FLAG_UAR_PAGE_INDEX
	ctx := c.ctx
	driver := get[abi.Mlx5IbCreateQp](c, abi.UVERBS_ATTR_UHW_IN)
	transport := get[uint64](c, abi.UVERBS_ATTR_CREATE_QP_TYPE) - abi.IB_UVERBS_QPT_RC
	options := get[uint64](c, abi.UVERBS_ATTR_CREATE_QP_FLAGS)
	capacity := get[abi.IbUverbsQpCap](c, abi.UVERBS_ATTR_CREATE_QP_CAP)
	switch {
	case ctx.dev.NoRoCE:
		return syscall.EOPNOTSUPP
	case transport > uint64(connectx.Datagram) || options&^abi.IB_UVERBS_QP_CREATE_SQ_SIG_ALL != 0 || driver.Flags&^driverFlags != 0,
		driver.Flags&abi.MLX5_QP_FLAG_UAR_PAGE_INDEX == 0 || capacity.MaxRecvWr > connectx.MaxQueueEntries,
		driver.Uidx > mask24 || (driver.Uidx == noUserIndex) != (ctx.cqeVersion == 0):
		return syscall.EINVAL
	}
	sendCQ, receiveCQ := named[*cq](c, abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE), named[*cq](c, abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE)
	q := &qp{
		transport: connectx.Transport(transport), pd: named[*pd](c, abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE),
		events:    c.eventTarget(abi.UVERBS_ATTR_CREATE_QP_EVENT_FD, abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE),
		signalAll: options&abi.IB_UVERBS_QP_CREATE_SQ_SIG_ALL != 0,
	}
	q.parents = []*users{&q.pd.users, &sendCQ.users, &receiveCQ.users}
	scatter := driver.Flags&abi.MLX5_QP_FLAG_SCATTER_CQE != 0
	spec := connectx.QPSpec{
		Transport: q.transport, SendBlocks: int(driver.SqWqeCount), SendCQ: sendCQ.hardware, ReceiveCQ: receiveCQ.hardware,
		UAR: ctx.uars[driver.BfregIndex], Strict: true, Notify: q.events.notify,
		ScatterReceives: scatter, ScatterSends: scatter && (q.signalAll || driver.Flags&abi.MLX5_QP_FLAG_ALLOW_SCATTER_CQE != 0),
	}
	switch shared := named[*srq](c, abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE); {
	case shared != nil:
		// A completion of version 0 names the shared queue where a later one has the user index.
		spec.SRQ, spec.UserIndex, q.parents = shared.hardware, shared.hardware.Number(), append(q.parents, &shared.users)
		fallthrough
	case capacity.MaxRecvWr == 0:
		if driver.RqWqeCount != 0 || driver.RqWqeShift != 0 {
			return syscall.EINVAL
		}
		capacity.MaxRecvWr, capacity.MaxRecvSge = 0, 0
	default:
		spec.Receives, spec.ReceiveStride = int(driver.RqWqeCount), 1<<min(driver.RqWqeShift, 31)
	}
	if ctx.cqeVersion != 0 {
		spec.UserIndex = driver.Uidx
	}
	if err := q.build(ctx, spec, &driver); err != nil {
		return err
	}
	c.created(abi.UVERBS_ATTR_CREATE_QP_HANDLE, abi.UVERBS_OBJECT_QP, q)
	put(c, abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, capacity)
	put(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, q.hardware.Number())
	const noRegister = 1 << 31
	put(c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5IbCreateQpResp{BfregIndex: noRegister, EceOptions: ctx.dev.adapter.OfferECE(driver.EceOptions)})
	return nil
}

func (q *qp) build(ctx *context, spec connectx.QPSpec, driver *abi.Mlx5IbCreateQp) error {
	size, err := spec.RingSize()
	if err != nil {
		return errnoOf(err)
	}
	if q.memory, err = ctx.pinQueue(driver.BufAddr, size, driver.DbAddr, false); err != nil {
		return err
	}
	spec.QueueMemory = q.memory.forAdapter()
	if q.hardware, err = ctx.dev.adapter.CreateQP(spec); err != nil {
		ctx.unpinQueue(&q.memory)
		return errnoOf(err)
	}
	q.receives, q.receiveSGEs = uint32(spec.Receives), uint32(spec.ReceiveStride/segmentSize)
	ctx.kernel.qps[q.hardware.Number()] = q
	for _, parent := range q.parents {
		*parent++
	}
	return nil
}
