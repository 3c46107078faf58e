package uverbs

import (
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/provider"
)

// A post takes a few nanoseconds, so one more call would show. These methods are
// just small enough to be inlined, with no room for a helper.

// PostSend publishes requests in order, up to the first that is refused, rings
// one doorbell, and returns how many it published. It gives ErrQueueFull when
// the send queue has no room. It keeps nothing of its argument.
func (qp *QP) PostSend(requests []SendWR) (int, error) {
	return qp.rings.PostSend((*SendWR)(provider.Lend(uintptr(unsafe.Pointer(unsafe.SliceData(requests))))), len(requests))
}

// PostRecv is PostSend for receives. It needs no system call on any device.
func (qp *QP) PostRecv(requests []RecvWR) (int, error) {
	return qp.rings.PostRecv((*RecvWR)(provider.Lend(uintptr(unsafe.Pointer(unsafe.SliceData(requests))))), len(requests))
}

// PostRecv is QP.PostRecv for a shared queue.
func (srq *SRQ) PostRecv(requests []RecvWR) (int, error) {
	return srq.ring.PostRecv((*RecvWR)(provider.Lend(uintptr(unsafe.Pointer(unsafe.SliceData(requests))))), len(requests))
}

// Poll moves waiting completions into the slice, oldest first, and returns how
// many. It does not wait, and needs no system call. A failed request is not an
// error of Poll: check each completion's Err.
func (cq *CQ) Poll(into []Completion) (int, error) {
	return cq.ring.Poll((*Completion)(provider.Lend(uintptr(unsafe.Pointer(unsafe.SliceData(into))))), len(into))
}
