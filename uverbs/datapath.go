package uverbs

import (
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/provider/mlx5"
)

// These methods inline to one direct call. The functions of mlx5 take any
// provider's queue, and pass on one that is not their own.

// PostSend publishes requests in order, up to the first that is refused, rings
// one doorbell, and returns how many it published. It gives ErrQueueFull when
// the send queue has no room. It keeps nothing of its argument.
func (qp *QP) PostSend(requests []SendWR) (int, error) { return mlx5.PostSend(qp.rings, requests) }

// PostRecv is PostSend for receives. It needs no system call on any device.
func (qp *QP) PostRecv(requests []RecvWR) (int, error) { return mlx5.PostRecv(qp.rings, requests) }

// PostRecv is QP.PostRecv for a shared queue.
func (srq *SRQ) PostRecv(requests []RecvWR) (int, error) {
	return srq.ring.PostRecv(provider.Lend(requests))
}

// Poll moves waiting completions into the slice, oldest first, and returns how
// many. It does not wait, and needs no system call. A failed request is not an
// error of Poll: check each completion's Err.
func (cq *CQ) Poll(into []Completion) (int, error) { return mlx5.Poll(cq.ring, into) }
