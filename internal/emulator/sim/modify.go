package sim

import (
	"cmp"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

func modifyQPExtended(c *command, request *abi.IbUverbsExModifyQp, response *abi.IbUverbsExModifyQpResp) error {
	response.ResponseLength = uint32(unsafe.Sizeof(*response))
	if err := modifyQP(c, &request.Base, nil); err != nil {
		return err
	}
	q, _ := lookUp[*qp](c.ctx, abi.UVERBS_OBJECT_QP, request.Base.QpHandle)
	agreed := q.hardware.AgreeECE(get[abi.Mlx5IbModifyQp](c, abi.UVERBS_ATTR_UHW_IN).EceOptions)
	put(c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5IbModifyQpResp{ResponseLength: uint32(sizeOf[abi.Mlx5IbModifyQpResp]()), EceOptions: agreed})
	return nil
}

// controlledQKey marks a Q_Key that needs a privilege.
const controlledQKey = 1 << 31

// modifyQP has the checks of the core, and then those of mlx5_ib_modify_qp.
func modifyQP(c *command, request *abi.IbUverbsModifyQp, _ *noResponse) error {
	has := func(bits uint32) bool { return request.AttrMask&bits != 0 }
	if has(^uint32(standardAttributes)) {
		return syscall.EOPNOTSUPP
	}
	q, err := lookUp[*qp](c.ctx, abi.UVERBS_OBJECT_QP, request.QpHandle)
	switch {
	case err != nil:
		return err
	case has(setPort) && request.PortNum != onlyPort,
		has(setPath) && request.Dest.PortNum != onlyPort,
		has(setPath) && has(setState) && qpState(request.QpState) == stateRTR && q.port != onlyPort,
		has(setAlternatePath) && (request.AltPortNum != onlyPort || request.AltDest.PortNum != onlyPort),
		has(setCurrentState) && qpState(request.CurQpState) > stateError,
		has(setState) && qpState(request.QpState) > stateError:
		return syscall.EINVAL
	case has(setQKey) && request.Qkey&controlledQKey != 0 && !c.ctx.kernel.config.Privileged:
		return syscall.EPERM
	}
	var path connectx.Path
	if has(setPath) {
		if path, err = c.ctx.kernel.resolvePath(c.ctx.dev, &request.Dest, q.transport != connectx.Datagram); err != nil {
			return err
		}
	}
	if has(setAlternatePath) {
		// InfiniBand has them, but the adapter never fails over.
		if _, err := c.ctx.kernel.resolvePath(c.ctx.dev, &request.AltDest, false); err != nil || !c.ctx.dev.InfiniBand {
			return cmp.Or(err, error(syscall.EINVAL))
		}
	}
	return q.modify(request, path)
}

func (q *qp) modify(r *abi.IbUverbsModifyQp, path connectx.Path) error {
	has := func(bits uint32) bool { return r.AttrMask&bits != 0 }
	from := q.state
	if has(setCurrentState) {
		from = qpState(r.CurQpState)
	}
	to := from
	if has(setState) {
		to = qpState(r.QpState)
	}
	move, allowed := moveFor(q.transport, from, to, r.AttrMask)
	var rateKnown bool
	path.Rate, rateKnown = adapterRate(r.Dest.StaticRate)
	switch {
	case !allowed,
		has(setPKey) && r.PkeyIndex >= pkeyTableSize,
		has(setPath) && !rateKnown,
		has(setMTU) && (r.PathMtu == 0 || r.PathMtu > mtu4096),
		has(setInitiatorDepth) && r.MaxRdAtomic > connectx.MaxReadDepth,
		has(setResponderResources) && r.MaxDestRdAtomic > connectx.MaxReadDepth:
		return syscall.EINVAL
	case from == stateReset && to == stateReset:
		return nil
	}
	next := q.driverState
	if next.state = to; has(setAccess) {
		next.access = access(r.QpAccessFlags)
	}
	if has(setResponderResources) {
		next.responderResources = r.MaxDestRdAtomic
	}
	if has(setPort) {
		next.port = r.PortNum
	}
	context := q.context(r, &next)
	if has(setPath) {
		context.Path = path
	}
	if err := q.hardware.Modify(move, optionsFor(q.transport, r.AttrMask), &context); err != nil {
		return errnoOf(err)
	}
	q.driverState = next
	return nil
}

// migrationStates turns the kernel's ib_mig_state into the adapter's.
var migrationStates = map[uint8]uint8{0: 3, 1: 1, 2: 0}

// context words a request for the adapter. A command reads only the fields that
// its move needs and its options name, so the mask matters for few.
func (q *qp) context(r *abi.IbUverbsModifyQp, next *driverState) connectx.QPContext {
	c := connectx.QPContext{
		Domain: q.pd.num, Migration: migrationStates[0], Port: r.PortNum, PKeyIndex: r.PkeyIndex, MTU: mtu4096, SendPSN: r.SqPsn & mask24,
	}
	if q.transport == connectx.Datagram {
		c.QKey = r.Qkey
		return c
	}
	c.MTU, c.RemoteQP, c.ReceivePSN = r.PathMtu, r.DestQpNum&mask24, r.RqPsn&mask24
	if r.AttrMask&setMigration != 0 {
		c.Migration = migrationStates[r.PathMigState]
	}
	// With no resources for them, reads and atomics are turned off in silence.
	if c.Rights = next.access.rights() & connectx.RemoteRights; next.responderResources == 0 {
		c.Rights &= connectx.RemoteWrite
	}
	if q.transport == connectx.Reliable {
		c.InitiatorDepth, c.ResponderResources = int(r.MaxRdAtomic), int(r.MaxDestRdAtomic)
		c.Timeout, c.Retries, c.RNRTimer, c.RNRRetries = r.Timeout&31, r.RetryCnt&7, r.MinRnrTimer&31, r.RnrRetry&7
	}
	return c
}

// queryQP also brings the driver's idea of the state up to date.
func queryQP(c *command, request *abi.IbUverbsQueryQp, response *abi.IbUverbsQueryQpResp) error {
	q, err := lookUp[*qp](c.ctx, abi.UVERBS_OBJECT_QP, request.QpHandle)
	if err != nil {
		return err
	}
	h := q.hardware.Context()
	q.state = statesOfAdapter[h.State]
	*response = abi.IbUverbsQueryQpResp{
		QpState: uint8(q.state), CurQpState: uint8(q.state), PortNum: h.Port, PkeyIndex: h.PKeyIndex, PathMtu: h.MTU,
		Qkey: h.QKey, RqPsn: h.ReceivePSN, SqPsn: h.SendPSN, DestQpNum: h.RemoteQP, QpAccessFlags: uint32(accessOf(h.Rights)),
		MinRnrTimer: h.RNRTimer, Timeout: h.Timeout, RetryCnt: h.Retries, RnrRetry: h.RNRRetries,
		// The adapter keeps only the logarithms of these, and the driver knows nothing of the send queue.
		MaxRdAtomic: uint8(extent.CeilPowerOfTwo(h.InitiatorDepth)), MaxDestRdAtomic: uint8(extent.CeilPowerOfTwo(h.ResponderResources)),
		MaxRecvWr: q.receives, MaxRecvSge: q.receiveSGEs,
	}
	for state, ofAdapter := range migrationStates {
		if ofAdapter == h.Migration {
			response.PathMigState = state
		}
	}
	if q.transport != connectx.Datagram && h.Port != 0 {
		response.Dest = c.ctx.dev.describePath(&h.Path)
	}
	if q.signalAll {
		response.SqSigAll = 1
	}
	return nil
}
