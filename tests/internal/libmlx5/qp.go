package libmlx5

// #include "requests.h"
import "C"

import (
	"math/bits"
	"slices"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/testing/oracle"
	"github.com/verbena-rdma/verbena/uverbs"
)

var (
	qpTypes = map[uverbs.QPType]uint32{uverbs.RC: C.IBV_QPT_RC, uverbs.UC: C.IBV_QPT_UC, uverbs.UD: C.IBV_QPT_UD}

	requestOpcodes = [...]C.uint32_t{
		uverbs.OpSend: C.IBV_WR_SEND, uverbs.OpSendImm: C.IBV_WR_SEND_WITH_IMM, uverbs.OpSendInvalidate: C.IBV_WR_SEND_WITH_INV,
		uverbs.OpWrite: C.IBV_WR_RDMA_WRITE, uverbs.OpWriteImm: C.IBV_WR_RDMA_WRITE_WITH_IMM, uverbs.OpRead: C.IBV_WR_RDMA_READ,
		uverbs.OpCompareSwap: C.IBV_WR_ATOMIC_CMP_AND_SWP, uverbs.OpFetchAdd: C.IBV_WR_ATOMIC_FETCH_AND_ADD,
		uverbs.OpBind: C.IBV_WR_BIND_MW, uverbs.OpLocalInvalidate: C.IBV_WR_LOCAL_INV,
	}
	completionOpcodes = [...]uverbs.Opcode{
		C.IBV_WC_SEND: uverbs.OpSend, C.IBV_WC_RDMA_WRITE: uverbs.OpWrite, C.IBV_WC_RDMA_READ: uverbs.OpRead,
		C.IBV_WC_COMP_SWAP: uverbs.OpCompareSwap, C.IBV_WC_FETCH_ADD: uverbs.OpFetchAdd, C.IBV_WC_BIND_MW: uverbs.OpBind,
		C.IBV_WC_LOCAL_INV: uverbs.OpLocalInvalidate, C.IBV_WC_RECV: uverbs.OpRecv, C.IBV_WC_RECV_RDMA_WITH_IMM: uverbs.OpRecvWriteImm,
	}
)

// when returns value if condition holds, and else zero.
func when[T any](condition bool, value T) (zero T) {
	if condition {
		return value
	}
	return zero
}

// CreateQP implements oracle.Library.
func (l *Library) CreateQP(slot int, spec oracle.QPSpec) (num uint32, granted oracle.Sizes, err error) {
	init := &C.struct_ibv_qp_init_attr{
		send_cq: l.cqs[spec.SendCQ], recv_cq: l.cqs[spec.RecvCQ], srq: when(spec.Shared, l.srq),
		qp_type: qpTypes[spec.Type], sq_sig_all: when[C.int](spec.SignalAll, 1),
		cap: C.struct_ibv_qp_cap{
			max_send_wr: C.uint32_t(spec.SendDepth), max_recv_wr: C.uint32_t(spec.RecvDepth),
			max_send_sge: C.uint32_t(spec.SendSGEs), max_recv_sge: C.uint32_t(spec.RecvSGEs), max_inline_data: C.uint32_t(spec.MaxInline),
		},
	}
	err = l.call(func() error {
		qp, err := C.ibv_create_qp(l.pd, init)
		if qp == nil {
			return failure("ibv_create_qp", err)
		}
		l.qps[slot], l.datagram[qp.qp_num], num = qp, spec.Type == uverbs.UD, uint32(qp.qp_num)
		return nil
	})
	return num, oracle.Sizes{
		SendDepth: int(init.cap.max_send_wr), RecvDepth: int(init.cap.max_recv_wr),
		SendSGEs: int(init.cap.max_send_sge), RecvSGEs: int(init.cap.max_recv_sge), MaxInline: int(init.cap.max_inline_data),
	}, err
}

// ModifyQP implements oracle.Library.
func (l *Library) ModifyQP(slot int, a uverbs.QPAttr, mask uverbs.QPAttrMask) error {
	attr := C.struct_ibv_qp_attr{
		qp_state: uint32(a.State), port_num: C.uint8_t(a.Port), qkey: C.uint32_t(a.QKey), qp_access_flags: C.uint(a.Access),
		ah_attr: convertPath(a.Path), path_mtu: uint32(bits.Len(uint(a.PathMTU / 256))), dest_qp_num: C.uint32_t(a.DestQPNum),
		rq_psn: C.uint32_t(a.RecvPSN), sq_psn: C.uint32_t(a.SendPSN),
		max_rd_atomic: C.uint8_t(a.InitiatorDepth), max_dest_rd_atomic: C.uint8_t(a.ResponderResources),
		timeout: C.uint8_t(a.Timeout), retry_cnt: C.uint8_t(a.Retries), min_rnr_timer: C.uint8_t(a.MinRNRTimer), rnr_retry: C.uint8_t(a.RNRRetries),
	}
	return l.call(func() error { return status("ibv_modify_qp", C.ibv_modify_qp(l.qps[slot], &attr, C.int(mask))) })
}

// ECE implements oracle.Library.
func (l *Library) ECE(slot int) uverbs.ECE {
	var ece C.struct_ibv_ece
	C.ibv_query_ece(l.qps[slot], &ece)
	return uverbs.ECE{Vendor: uint32(ece.vendor_id), Options: uint32(ece.options)}
}

// ProposeECE implements oracle.Library.
func (l *Library) ProposeECE(slot int, peer uverbs.ECE) error {
	return status("ibv_set_ece", C.ibv_set_ece(l.qps[slot], &C.struct_ibv_ece{vendor_id: C.uint32_t(peer.Vendor), options: C.uint32_t(peer.Options)}))
}

// DestroyQP implements oracle.Library.
func (l *Library) DestroyQP(slot int) error {
	defer delete(l.qps, slot)
	return l.call(func() error { return status("ibv_destroy_qp", C.ibv_destroy_qp(l.qps[slot])) })
}

func setSGEs(r *C.struct_request, list []uverbs.SGE) {
	for i, sge := range list {
		r.sges[i] = C.struct_ibv_sge{addr: C.uint64_t(sge.Addr), length: C.uint32_t(sge.Len), lkey: C.uint32_t(sge.LKey)}
	}
	r.num_sge = C.int(len(list))
}

func (l *Library) setSends(requests []uverbs.SendWR) {
	for i, wr := range requests {
		r := &l.requests[i]
		*r = C.struct_request{
			id: C.uint64_t(wr.ID), opcode: requestOpcodes[wr.Op], imm: C.uint32_t(wr.Imm), rkey: C.uint32_t(wr.RKey),
			remote_addr: C.uint64_t(wr.RemoteAddr), operand: C.uint64_t(wr.Operand), compare: C.uint64_t(wr.Compare),
			flags: when[C.uint32_t](wr.Flags&uverbs.Fence != 0, C.IBV_SEND_FENCE) |
				when[C.uint32_t](wr.Flags&uverbs.Signaled != 0, C.IBV_SEND_SIGNALED) |
				when[C.uint32_t](wr.Flags&uverbs.Solicited != 0, C.IBV_SEND_SOLICITED),
		}
		r.inline_length = C.int(copy(unsafe.Slice((*byte)(unsafe.Pointer(&r.inline_data)), C.MAX_INLINE), wr.Inline))
		setSGEs(r, wr.SGEs)
		if wr.Bind != nil {
			setSGEs(r, []uverbs.SGE{wr.Bind.Range})
			r.num_sge, r.new_key, r.access = 0, C.uint32_t(wr.Bind.NewKey), C.uint32_t(wr.Bind.Access)
		}
		if wr.To != nil {
			ah, _ := wr.To.Path.(int)
			r.ah, r.qp_num, r.qkey = l.ahs[ah], C.uint32_t(wr.To.QPNum), C.uint32_t(wr.To.QKey)
		}
	}
}

// SendList returns requests as a list of struct ibv_send_wr, for C code that
// times their post. It holds until any Library next posts.
func (l *Library) SendList(requests []uverbs.SendWR) unsafe.Pointer {
	l.setSends(requests)
	return unsafe.Pointer(C.link_sends(&l.requests[0], C.int(len(requests))))
}

// PostSend implements oracle.Library.
func (l *Library) PostSend(slot int, requests []uverbs.SendWR) (int, error) {
	l.setSends(requests)
	posted, err := C.post_sends(l.qps[slot], &l.requests[0], C.int(len(requests)))
	return int(posted), err
}

// PostRecv implements oracle.Library.
func (l *Library) PostRecv(slot int, requests []uverbs.RecvWR) (int, error) {
	for i, wr := range requests {
		l.requests[i].id = C.uint64_t(wr.ID)
		setSGEs(&l.requests[i], wr.SGEs)
	}
	posted, err := C.post_receives(l.qps[slot], l.srq, &l.requests[0], C.int(len(requests)))
	return int(posted), err
}

// Poll implements oracle.Library.
func (l *Library) Poll(cq int, into []uverbs.Completion) (int, error) {
	l.completions = slices.Grow(l.completions[:0], len(into))[:len(into)]
	clear(l.completions)
	var n int
	if _, timed := l.times[cq]; timed {
		n = l.pollTimed(cq)
	} else {
		n = int(C.ibv_poll_cq(l.cqs[cq], C.int(len(into)), unsafe.SliceData(l.completions)))
	}
	if n < 0 {
		return 0, failure("ibv_poll_cq", nil)
	}
	for i := range n {
		into[i] = l.convertCompletion(&l.completions[i])
	}
	return n, nil
}

func (l *Library) pollTimed(cq int) int {
	nanoseconds := make([]C.uint64_t, len(l.completions))
	l.times[cq] = make([]time.Time, C.poll_timed(l.cqs[cq], C.int(len(nanoseconds)), unsafe.SliceData(l.completions), unsafe.SliceData(nanoseconds)))
	for i := range l.times[cq] {
		l.times[cq][i] = when(l.completions[i].status == C.IBV_WC_SUCCESS, time.Unix(0, int64(nanoseconds[i])))
	}
	return len(l.times[cq])
}

// convertCompletion keeps the fields that ibv_poll_cq(3) defines for its kind.
func (l *Library) convertCompletion(wc *C.struct_ibv_wc) uverbs.Completion {
	c := uverbs.Completion{ID: uint64(wc.wr_id), QPNum: uint32(wc.qp_num), Status: uverbs.Status(wc.status), VendorError: uint8(wc.vendor_err)}
	if c.Status != uverbs.Success {
		return c
	}
	c.Op, c.Len = completionOpcodes[wc.opcode], uint32(wc.byte_len)
	if wc.opcode&C.IBV_WC_RECV == 0 {
		return c
	}
	if wc.wc_flags&(C.IBV_WC_WITH_IMM|C.IBV_WC_WITH_INV) != 0 {
		c.Imm = uint32(C.immediate_of(wc))
	}
	c.Flags = when(wc.wc_flags&C.IBV_WC_WITH_IMM != 0, uverbs.WithImm) | when(wc.wc_flags&C.IBV_WC_WITH_INV != 0, uverbs.WithInvalidate)
	if l.datagram[wc.qp_num] {
		c.Flags |= when(wc.wc_flags&C.IBV_WC_GRH != 0, uverbs.WithGRH)
		c.SourceQP, c.SourceLID, c.SL, c.PathBits = uint32(wc.src_qp), uint16(wc.slid), uint8(wc.sl), uint8(wc.dlid_path_bits)
	}
	return c
}

// Arm implements oracle.Library.
func (l *Library) Arm(cq int, solicitedOnly bool) error {
	return status("ibv_req_notify_cq", C.ibv_req_notify_cq(l.cqs[cq], when[C.int](solicitedOnly, 1)))
}

// TakeEvent implements oracle.Library.
func (l *Library) TakeEvent(cq int) error {
	return l.call(func() error { return status("ibv_get_cq_event", C.take_event(l.cqs[cq].channel)) })
}
