//go:build linux

package differential

import (
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/ioctl"
	"github.com/verbena-rdma/verbena/uverbs"
)

// This file has the command walk's steps for queues.

func (w *commandWalk) recordAddress() uint64 { return addressOf(w.rings) + ringSize }

func (w *commandWalk) createCQ() {
	name, ring := w.memory()
	entries, vector := usually(w.log, 1+w.Uint32N(60), 0, 5000, 1<<22, math.MaxUint32), usually[uint32](w.log, 0, 1000)
	flags := usually(w.log, oneOf[uint32](w.log, 0, abi.IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN), 4)
	driver := abi.Mlx5IbCreateCq{
		CqeSize: usually(w.log, oneOf[uint32](w.log, 64, 128), 0, 32), CqeCompEn: usually[uint8](w.log, 0, 1),
		Flags: usually[uint16](w.log, abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX, 0x8002), Reserved1: usually[uint32](w.log, 0, 1),
	}
	arguments := fmt.Sprintf("%s, %d entries, vector %d, flags %d, %+v", name, entries, vector, flags, driver)
	driver.BufAddr, driver.DbAddr, driver.UarPageIndex = ring, w.recordAddress(), uint16(w.uar)
	var handle, granted uint32
	err := w.call(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE,
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_CQE, entries), ioctl.NewHandle(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, &handle),
		ioctl.Const(abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE, 0), ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, vector),
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_FLAGS, flags), usually(w.log, ioctl.Attr{}, ioctl.FD(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, 1000)),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, abi.Bytes(&granted)), ioctl.DriverIn(abi.Bytes(&driver)), ioctl.DriverOut(make([]byte, 8)))
	w.made(abi.UVERBS_OBJECT_CQ, "CQ_CREATE", arguments, err, handle, granted)
}

func (w *commandWalk) createSRQ() {
	name, ring := w.memory()
	pd, depth, sges := w.handle(abi.UVERBS_OBJECT_PD), usually(w.log, 1+w.Uint32N(7), 0, 1000, 1<<15), usually(w.log, w.Uint32N(32), 32, 1000)
	driver := abi.Mlx5IbCreateSrq{Uidx: usually[uint32](w.log, userIndex, 1<<24), Reserved0: usually[uint32](w.log, 0, 1)}
	arguments := fmt.Sprintf("%s, PD %d, %d of %d, %+v", name, pd, depth, sges, driver)
	driver.BufAddr, driver.DbAddr = ring, w.recordAddress()
	var handle uint32
	var granted [2]uint32
	err := w.call(abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_CREATE,
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR, depth), ioctl.Uint32(abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE, sges),
		ioctl.NewHandle(abi.UVERBS_ATTR_CREATE_SRQ_HANDLE, &handle), ioctl.Handle(abi.UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, pd),
		ioctl.Const(abi.UVERBS_ATTR_CREATE_SRQ_TYPE, abi.IB_UVERBS_SRQT_BASIC), ioctl.Const(abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, 0),
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_SRQ_LIMIT, w.Uint32N(3)),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, abi.Bytes(&granted[0])), ioctl.Out(abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, abi.Bytes(&granted[1])),
		ioctl.DriverIn(abi.Bytes(&driver)), ioctl.DriverOut(make([]byte, 8)))
	w.made(abi.UVERBS_OBJECT_SRQ, "SRQ_CREATE", arguments, err, handle, granted)
}

func (w *commandWalk) modifySRQ() {
	const setLimit = 2
	request := abi.IbUverbsModifySrq{SrqHandle: w.handle(abi.UVERBS_OBJECT_SRQ), AttrMask: usually[uint32](w.log, setLimit, 0, 1, 3, 4), SrqLimit: w.Uint32N(9)}
	w.record("MODIFY_SRQ", request, invoke(w, abi.IB_USER_VERBS_CMD_MODIFY_SRQ, request, new(struct{}), ioctl.Payload{}))
}

func (w *commandWalk) querySRQ() {
	request, r := abi.IbUverbsQuerySrq{SrqHandle: w.handle(abi.UVERBS_OBJECT_SRQ)}, abi.IbUverbsQuerySrqResp{}
	err := invoke(w, abi.IB_USER_VERBS_CMD_QUERY_SRQ, request, &r, ioctl.Payload{})
	w.record("QUERY_SRQ", request, err, r)
}

var kernelTypes = map[uverbs.QPType]uint64{uverbs.RC: abi.IB_UVERBS_QPT_RC, uverbs.UC: abi.IB_UVERBS_QPT_UC, uverbs.UD: abi.IB_UVERBS_QPT_UD}

func (w *commandWalk) createQP() {
	const noType = 7
	name, ring := w.memory()
	model := &qpModel{kind: oneOf(w.log, uverbs.RC, uverbs.RC, uverbs.UC, uverbs.UD)}
	kind, flags := usually(w.log, kernelTypes[model.kind], noType), usually(w.log, oneOf[uint32](w.log, 0, abi.IB_UVERBS_QP_CREATE_SQ_SIG_ALL), 1<<20)
	handles := [...]uint32{w.handle(abi.UVERBS_OBJECT_PD), w.handle(abi.UVERBS_OBJECT_CQ), w.handle(abi.UVERBS_OBJECT_CQ), 0}
	var srq ioctl.Attr
	if w.IntN(4) == 0 {
		handles[3] = w.handle(abi.UVERBS_OBJECT_SRQ)
		srq = ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, handles[3])
	}
	capacity := abi.IbUverbsQpCap{MaxSendWr: 4, MaxRecvWr: usually[uint32](w.log, 4, 0, 1<<15+1), MaxSendSge: w.Uint32N(4), MaxRecvSge: w.Uint32N(4)}
	driver := abi.Mlx5IbCreateQp{
		SqWqeCount: usually[uint32](w.log, 4<<w.IntN(3), 0, 3, 1<<16), RqWqeCount: usually[uint32](w.log, 4, 8), RqWqeShift: 4 + w.Uint32N(6),
		Flags: abi.MLX5_QP_FLAG_UAR_PAGE_INDEX | usually(w.log, oneOf[uint32](w.log, 0, abi.MLX5_QP_FLAG_SCATTER_CQE), 1<<20),
		Uidx:  usually[uint32](w.log, userIndex, 1<<24-1, 1<<24),
	}
	if (handles[3] != 0 || capacity.MaxRecvWr == 0) && !w.misuses() {
		driver.RqWqeCount, driver.RqWqeShift = 0, 0
	}
	arguments := fmt.Sprintf("%s, type %d, flags %#x, %v, %+v, %+v", name, kind, flags, handles, capacity, driver)
	driver.BufAddr, driver.DbAddr, driver.BfregIndex = ring, w.recordAddress(), w.uar
	var handle, number uint32
	var granted abi.IbUverbsQpCap
	err := w.call(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE,
		ioctl.Const(abi.UVERBS_ATTR_CREATE_QP_TYPE, kind), ioctl.NewHandle(abi.UVERBS_ATTR_CREATE_QP_HANDLE, &handle), srq,
		ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE, handles[0]), ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, handles[1]),
		ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, handles[2]), ioctl.Const(abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE, 0),
		ioctl.In(abi.UVERBS_ATTR_CREATE_QP_CAP, abi.Bytes(&capacity)), ioctl.Uint32(abi.UVERBS_ATTR_CREATE_QP_FLAGS, flags),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, abi.Bytes(&granted)), ioctl.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, abi.Bytes(&number)),
		ioctl.DriverIn(abi.Bytes(&driver)), ioctl.DriverOut(abi.Bytes(new(abi.Mlx5IbCreateQpResp))))
	if w.made(abi.UVERBS_OBJECT_QP, "QP_CREATE", arguments, err, handle, granted) {
		w.qps[handle] = model
	}
}

// The indexes of the RoCE v1 entries for the two addresses. That of v2 follows each.
const gid4, gid6 = 2, 4

var addr4, addr6 = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")

func (l *log) route() (source int, to netip.Addr) {
	source, to = gid4, usually(l, addr4, addr6, netip.MustParseAddr("224.0.0.7"))
	if l.IntN(400) == 0 { // rare, since each takes a second
		return gid4, netip.MustParseAddr(oneOf(l, "192.0.2.9", "198.18.0.1", "127.0.0.1"))
	}
	if l.IntN(2) == 0 && to == addr4 {
		source, to = gid6, usually(l, addr6, addr4, netip.MustParseAddr("2001:db8:9::1"), netip.MustParseAddr("ff0e::7"))
	}
	return usually(l, source+l.IntN(2), 6, 254, 255), to
}

func (w *commandWalk) destination() abi.IbUverbsQpDest {
	source, to := w.route()
	return abi.IbUverbsQpDest{
		Dgid: to.As16(), SgidIndex: uint8(source), FlowLabel: w.Uint32N(2) * w.Uint32(), HopLimit: uint8(w.Uint32()), TrafficClass: uint8(w.Uint32()),
		Sl: uint8(w.IntN(20)), StaticRate: usually(w.log, uint8(w.IntN(2)*(2+w.IntN(22))), 1, 24, 200), IsGlobal: usually[uint8](w.log, 1, 0), PortNum: w.port(),
	}
}

func (w *commandWalk) modifyQP() {
	handle := w.handle(abi.UVERBS_OBJECT_QP)
	model := w.qps[handle]
	if model == nil {
		model = &qpModel{kind: uverbs.RC}
	}
	to, mask := model.move(w.log)
	small := func(bit uverbs.QPAttrMask, good int, bad ...uint8) uint8 {
		if mask&bit == 0 {
			return uint8(good)
		}
		return usually(w.log, uint8(good), bad...)
	}
	request := abi.IbUverbsModifyQp{
		QpHandle: handle, AttrMask: uint32(mask), QpState: small(uverbs.AttrState, int(to), 7),
		CurQpState: small(uverbs.AttrCurrentState, int(model.state), 0, 2, 3, 5, 7), PortNum: small(uverbs.AttrPort, 1, 0, 2),
		Qkey: w.Uint32(), RqPsn: w.Uint32(), SqPsn: w.Uint32(), DestQpNum: 1<<23 | w.Uint32(), QpAccessFlags: w.Uint32N(32),
		PkeyIndex: uint16(small(uverbs.AttrPKeyIndex, 0, 1, 127, 128)), PathMtu: small(uverbs.AttrPathMTU, 1+w.IntN(5), 0, 6),
		PathMigState: small(uverbs.AttrMigration, w.IntN(3), 3), MaxRdAtomic: small(uverbs.AttrInitiatorDepth, w.IntN(17), 17),
		MaxDestRdAtomic: small(uverbs.AttrResponderResources, w.IntN(17), 17), MinRnrTimer: small(uverbs.AttrMinRNRTimer, w.IntN(32), 40),
		Timeout: small(uverbs.AttrTimeout, w.IntN(32), 40), RetryCnt: small(uverbs.AttrRetries, w.IntN(8), 9),
		RnrRetry: small(uverbs.AttrRNRRetries, w.IntN(8), 9), AltPortNum: 1,
	}
	if mask&uverbs.AttrPath != 0 {
		request.Dest = w.destination()
	}
	if mask&uverbs.AttrAltPath != 0 {
		request.AltDest = w.destination()
	}
	err := invoke(w, abi.IB_USER_VERBS_CMD_MODIFY_QP, request, new(struct{}), ioctl.Payload{})
	if w.record("MODIFY_QP", []any{*model, mask, request}, err) && mask&uverbs.AttrState != 0 {
		model.state = to
	}
}

func (w *commandWalk) queryQP() {
	request, r := abi.IbUverbsQueryQp{QpHandle: w.handle(abi.UVERBS_OBJECT_QP), AttrMask: w.Uint32()}, abi.IbUverbsQueryQpResp{}
	err := invoke(w, abi.IB_USER_VERBS_CMD_QUERY_QP, request, &r, ioctl.Payload{})
	w.record("QUERY_QP", request.QpHandle, err, r)
}

func (w *commandWalk) datagramQP() uint32 {
	handles := w.handles[abi.UVERBS_OBJECT_QP]
	if i := slices.IndexFunc(handles, func(h uint32) bool { return w.qps[h].kind == uverbs.UD }); i >= 0 && w.IntN(4) > 0 {
		return handles[i]
	}
	return w.handle(abi.UVERBS_OBJECT_QP)
}

func (w *commandWalk) changeGroup() {
	group := usually(w.log, netip.MustParseAddr("ff0e::7"), netip.MustParseAddr("ff0e::8"), netip.MustParseAddr("224.0.0.7"), addr6)
	request := abi.IbUverbsAttachMcast{Gid: group.As16(), QpHandle: w.datagramQP(), Mlid: usually[uint16](w.log, 0, 0xc001)}
	name, command := "ATTACH_MCAST", uint32(abi.IB_USER_VERBS_CMD_ATTACH_MCAST)
	if w.IntN(2) == 0 {
		name, command = "DETACH_MCAST", abi.IB_USER_VERBS_CMD_DETACH_MCAST
	}
	w.record(name, request, invoke(w, command, request, new(struct{}), ioctl.Payload{}))
}
