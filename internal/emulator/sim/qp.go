package sim

import (
	"math/bits"
	"net/netip"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// qpKind is a transport.
type qpKind uint8

const (
	reliable qpKind = iota
	unreliable
	datagram
)

func (kind qpKind) allows(opcode uint8) bool {
	switch opcode {
	case wqeNop, wqeSend, wqeSendImm:
		return true
	case wqeWrite, wqeWriteImm, wqeUMR, wqeSendInvalidate:
		return kind != datagram
	case wqeRead, wqeCompareSwap, wqeFetchAdd:
		return kind == reliable
	}
	return false
}

// qp is a queue pair.
type qp struct {
	queueMemory
	num       uint32
	userIndex uint32 // what its completions carry
	kind      qpKind
	state     qpState
	destroyed bool
	dev       *device
	pd        *pd
	uar       *uar
	events    eventTarget

	sq       sendQueue
	rq       receiveRing
	srq      *srq
	receipts reporter

	capacity        abi.IbUverbsQpCap
	signalAll       bool
	scatterReceives bool
	scatterSends    bool

	attr        abi.IbUverbsModifyQp // all that has been set
	route       *device              // where its path leads
	peer        *qp
	groups      []netip.Addr
	windows     int
	established bool
	cut         bool
	watched     bool
}

func (q *qp) busy() bool { return len(q.groups) > 0 }

func (q *qp) free(ctx *context) {
	k := ctx.kernel
	if q.windows > 0 {
		k.violate(WindowOutlived, q.num, "it was destroyed under %d windows", q.windows)
	}
	q.destroyed, q.state, q.peer = true, stateReset, nil
	delete(k.qps, q.num)
	k.ordered, k.watched = without(k.ordered, q), without(k.watched, q)
	q.depend(-1)
	q.events.forget()
	ctx.unpinQueue(&q.queueMemory)
}

// depend counts q in or out as a user of its domain and queues.
func (q *qp) depend(n users) {
	q.pd.users += n
	q.sq.cq.users += n
	q.receipts.cq.users += n
	if q.srq != nil {
		q.srq.users += n
	}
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

func createQP(c *command) (err error) {
	const driverFlags = abi.MLX5_QP_FLAG_SCATTER_CQE | abi.MLX5_QP_FLAG_ALLOW_SCATTER_CQE | abi.MLX5_QP_FLAG_UAR_PAGE_INDEX
	ctx, k := c.ctx, c.ctx.kernel
	driver := get[abi.Mlx5IbCreateQp](c, abi.UVERBS_ATTR_UHW_IN)
	kind := get[uint64](c, abi.UVERBS_ATTR_CREATE_QP_TYPE) - abi.IB_UVERBS_QPT_RC
	options := get[uint64](c, abi.UVERBS_ATTR_CREATE_QP_FLAGS)
	q := &qp{
		kind: qpKind(kind), dev: ctx.dev, uar: ctx.uars[driver.BfregIndex], userIndex: driver.Uidx,
		pd:        named[*pd](c, abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE),
		srq:       named[*srq](c, abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE),
		events:    c.eventTarget(abi.UVERBS_ATTR_CREATE_QP_EVENT_FD, abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE),
		capacity:  get[abi.IbUverbsQpCap](c, abi.UVERBS_ATTR_CREATE_QP_CAP),
		signalAll: options&abi.IB_UVERBS_QP_CREATE_SQ_SIG_ALL != 0,
	}
	q.sq.cq = named[*cq](c, abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE)
	q.receipts.cq = named[*cq](c, abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE)
	switch {
	case kind > uint64(datagram) || options&^abi.IB_UVERBS_QP_CREATE_SQ_SIG_ALL != 0 || driver.Flags&^driverFlags != 0:
		return syscall.EOPNOTSUPP
	case driver.Flags&abi.MLX5_QP_FLAG_UAR_PAGE_INDEX == 0 || q.uar == nil,
		driver.Uidx > mask24 || (driver.Uidx == noUserIndex) != (ctx.cqeVersion == 0),
		!q.shape(&driver):
		return syscall.EINVAL
	}
	receiveSize := q.rq.entries * q.rq.stride
	if q.queueMemory, err = ctx.pinQueue(driver.BufAddr, receiveSize+int(q.sq.blocks)*blockSize, driver.DbAddr, 2); err != nil {
		return err
	}
	q.rq.ring, q.rq.record, q.sq.ring = q.ring.bytes[:receiveSize], q.record.bytes, q.ring.bytes[receiveSize:]
	if ctx.cqeVersion == 0 {
		if q.userIndex = 0; q.srq != nil {
			q.userIndex = q.srq.num
		}
	}
	q.scatterReceives = driver.Flags&abi.MLX5_QP_FLAG_SCATTER_CQE != 0 && q.kind != datagram
	q.scatterSends = q.scatterReceives && (q.signalAll || driver.Flags&abi.MLX5_QP_FLAG_ALLOW_SCATTER_CQE != 0)

	q.num = k.nextNumber()
	k.qps[q.num], k.ordered = q, append(k.ordered, q)
	q.depend(1)
	c.created(abi.UVERBS_ATTR_CREATE_QP_HANDLE, abi.UVERBS_OBJECT_QP, q)
	put(c, abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, q.capacity)
	put(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, q.num)
	const noRegister = 1 << 31
	put(c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5IbCreateQpResp{BfregIndex: noRegister})
	return nil
}

// shape sizes the queues as set_rq_size and set_user_buf_size do, and tells whether the sizes are valid.
func (q *qp) shape(driver *abi.Mlx5IbCreateQp) bool {
	valid := func(entries uint32) bool { return entries <= maxQueueEntries && bits.OnesCount32(entries) <= 1 }
	q.sq.blocks = uint16(driver.SqWqeCount)
	if q.capacity.MaxRecvWr > maxQueueEntries || !valid(driver.SqWqeCount) {
		return false
	}
	if q.srq != nil || q.capacity.MaxRecvWr == 0 {
		// The driver then puts the send queue first, whatever the request says.
		q.capacity.MaxRecvWr, q.capacity.MaxRecvSge = 0, 0
		return true
	}
	q.rq.entries, q.rq.stride = int(driver.RqWqeCount), 1<<min(driver.RqWqeShift, 31)
	return valid(driver.RqWqeCount) && q.rq.entries > 0 && q.rq.stride >= segmentSize && q.rq.stride <= maxReceiveEntry &&
		q.rq.entries*q.rq.stride%blockSize == 0
}

func queryQP(c *command, request *abi.IbUverbsQueryQp, response *abi.IbUverbsQueryQpResp) error {
	q, err := lookUp[*qp](c.ctx, abi.UVERBS_OBJECT_QP, request.QpHandle)
	if err != nil {
		return err
	}
	a := &q.attr
	*response = abi.IbUverbsQueryQpResp{
		QpState: uint8(q.state), CurQpState: uint8(q.state), Dest: a.Dest, PortNum: a.PortNum, PathMtu: a.PathMtu,
		Qkey: a.Qkey, RqPsn: a.RqPsn & mask24, SqPsn: a.SqPsn & mask24, DestQpNum: a.DestQpNum, QpAccessFlags: a.QpAccessFlags,
		MinRnrTimer: a.MinRnrTimer, Timeout: a.Timeout, RetryCnt: a.RetryCnt, RnrRetry: a.RnrRetry,
		// The adapter keeps only the logarithms of these, and the driver knows nothing of the send queue.
		MaxRdAtomic: uint8(ceilPowerOfTwo(int(a.MaxRdAtomic))), MaxDestRdAtomic: uint8(ceilPowerOfTwo(int(a.MaxDestRdAtomic))),
		MaxRecvWr: uint32(q.rq.entries), MaxRecvSge: uint32(q.rq.stride / segmentSize),
	}
	if q.signalAll {
		response.SqSigAll = 1
	}
	return nil
}
