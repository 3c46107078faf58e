package sim

import (
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// qpState is the kernel's enum ib_qp_state.
type qpState uint8

const (
	stateReset qpState = iota
	stateInit
	stateRTR
	stateRTS
	stateDrained
	stateSendError
	stateError
)

func (s qpState) String() string {
	return [...]string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}[s]
}

func (s qpState) receives() bool { return s >= stateRTR && s < stateError }

// The kernel's enum ib_qp_attr_mask.
const (
	setState = 1 << iota
	setCurrentState
	setDrainedEvent
	setAccess
	setPKey
	setPort
	setQKey
	setPath
	setMTU
	setTimeout
	setRetries
	setRNRRetries
	setReceivePSN
	setInitiatorDepth
	setAlternatePath
	setRNRTimer
	setSendPSN
	setResponderResources
	setMigration
	setCapacity
	setDestination

	standardAttributes = 1<<iota - 1
)

// transition is the attributes that a change of state needs and allows, by qpKind.
type transition struct{ required, optional [3]uint32 }

const (
	toInit         = setPKey | setPort
	toRTR          = setPath | setMTU | setDestination | setReceivePSN
	connectedExtra = setAlternatePath | setAccess
	sendingExtra   = setCurrentState | connectedExtra | setMigration
	retryCounts    = setTimeout | setRetries | setRNRRetries
)

var (
	initAttributes = [3]uint32{toInit | setAccess, toInit | setAccess, toInit | setQKey}
	whileSending   = [3]uint32{sendingExtra | setRNRTimer, sendingExtra, setCurrentState | setQKey}
)

// transitions is the kernel's qp_state_table, but for the moves to RESET and ERR.
var transitions = map[[2]qpState]transition{
	{stateReset, stateInit}: {required: initAttributes},
	{stateInit, stateInit}:  {optional: initAttributes},
	{stateInit, stateRTR}: {
		required: [3]uint32{toRTR | setResponderResources | setRNRTimer, toRTR, 0},
		optional: [3]uint32{connectedExtra | setPKey, connectedExtra | setPKey, setPKey | setQKey},
	},
	{stateRTR, stateRTS}: {
		required: [3]uint32{setSendPSN | retryCounts | setInitiatorDepth, setSendPSN, setSendPSN},
		optional: whileSending,
	},
	{stateRTS, stateRTS}:       {optional: whileSending},
	{stateRTS, stateDrained}:   {optional: [3]uint32{setDrainedEvent, setDrainedEvent, setDrainedEvent}},
	{stateDrained, stateRTS}:   {optional: whileSending},
	{stateSendError, stateRTS}: {optional: [3]uint32{0, setCurrentState | setAccess, setCurrentState | setQKey}},
}

func (q *qp) mayMove(to qpState, mask uint32) bool {
	move, known := transitions[[2]qpState{q.state, to}]
	if !known && to != stateReset && (to != stateError || q.state == stateReset) {
		return false
	}
	required := move.required[q.kind]
	return mask&required == required && mask&^(required|move.optional[q.kind]|setState) == 0
}

func modifyQPExtended(c *command, request *abi.IbUverbsExModifyQp, response *abi.IbUverbsExModifyQpResp) error {
	response.ResponseLength = uint32(unsafe.Sizeof(*response))
	return modifyQP(c, &request.Base, nil)
}

func modifyQP(c *command, request *abi.IbUverbsModifyQp, _ *noResponse) error {
	k, mask := c.ctx.kernel, request.AttrMask
	q, err := lookUp[*qp](c.ctx, abi.UVERBS_OBJECT_QP, request.QpHandle)
	if err != nil {
		return err
	}
	has := func(bit uint32) bool { return mask&bit != 0 }
	to := q.state
	if has(setState) {
		to = qpState(request.QpState)
	}
	switch {
	case mask&^standardAttributes != 0 || has(setAlternatePath):
		return syscall.EOPNOTSUPP
	case has(setQKey) && request.Qkey&controlledQKey != 0 && !k.config.Privileged:
		return syscall.EPERM
	case !q.mayMove(to, mask),
		has(setCurrentState) && qpState(request.CurQpState) != q.state,
		has(setPort) && request.PortNum != onlyPort,
		has(setPKey) && request.PkeyIndex != 0,
		has(setMTU) && (request.PathMtu == 0 || request.PathMtu > q.dev.mtu()),
		has(setInitiatorDepth) && request.MaxRdAtomic > maxReadDepth,
		has(setResponderResources) && request.MaxDestRdAtomic > maxReadDepth:
		return syscall.EINVAL
	}
	if has(setPath) {
		if q.route, err = k.resolvePath(q.dev, &request.Dest); err != nil {
			return err
		}
	}
	q.keep(request)
	k.move(q, to)
	if has(setDrainedEvent) && request.EnSqdAsyncNotify != 0 {
		q.events.raise(EventSendDrained)
	}
	return nil
}

func keepIf[T any](set uint32, to *T, value T) {
	if set != 0 {
		*to = value
	}
}

func (q *qp) keep(r *abi.IbUverbsModifyQp) {
	a, mask := &q.attr, r.AttrMask
	keepIf(mask&setAccess, &a.QpAccessFlags, r.QpAccessFlags)
	keepIf(mask&setPort, &a.PortNum, r.PortNum)
	keepIf(mask&setQKey, &a.Qkey, r.Qkey)
	keepIf(mask&setPath, &a.Dest, r.Dest)
	keepIf(mask&setMTU, &a.PathMtu, r.PathMtu)
	keepIf(mask&setTimeout, &a.Timeout, r.Timeout)
	keepIf(mask&setRetries, &a.RetryCnt, r.RetryCnt)
	keepIf(mask&setRNRRetries, &a.RnrRetry, r.RnrRetry)
	keepIf(mask&setReceivePSN, &a.RqPsn, r.RqPsn)
	keepIf(mask&setSendPSN, &a.SqPsn, r.SqPsn)
	keepIf(mask&setInitiatorDepth, &a.MaxRdAtomic, r.MaxRdAtomic)
	keepIf(mask&setResponderResources, &a.MaxDestRdAtomic, r.MaxDestRdAtomic)
	keepIf(mask&setRNRTimer, &a.MinRnrTimer, r.MinRnrTimer)
	keepIf(mask&setDestination, &a.DestQpNum, r.DestQpNum&mask24)
}

func (k *Kernel) move(q *qp, to qpState) {
	switch {
	case to == stateError:
		k.fail(q)
	case to == stateReset:
		q.reset()
	case q.state == stateReset && loadWord(q.record.bytes, recordSend) != 0:
		k.violate(BadPlacement, q.num, "its record was not zeroed after a reset")
	}
	q.state = to
	k.serve([]*qp{q})
}

// reset forgets all work, with no completions.
func (q *qp) reset() {
	q.sq = sendQueue{reporter: reporter{cq: q.sq.cq}, ring: q.sq.ring, blocks: q.sq.blocks}
	q.receipts = reporter{cq: q.receipts.cq}
	q.rq.posted, q.rq.consumed = 0, 0
	q.attr, q.route, q.peer, q.established, q.cut = abi.IbUverbsModifyQp{}, nil, nil, false, false
}
