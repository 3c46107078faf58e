package rxe

import (
	"runtime"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// stateError is the kernel's wqe_state_error: the sender could not run a request.
const stateError = 4

// cause is the send that put its queue pair in the error state. Linux 6.12
// reports it as merely flushed, and leaves the reason in its slot.
type cause struct {
	sought bool
	id     uint64
	status work.Status // Success if there is none, or it has been reported
}

// noteFailure follows each completion that is not a success.
func (cq *completionQueue) noteFailure(c *work.Completion) {
	found, ok := cq.context.qps.Load(c.QPNum)
	if !ok {
		return
	}
	qp := found.(*queuePair)
	// Receives may have been posted between the failure and the news of it.
	if qp.spec.SRQ == nil && !qp.mayHaveFailed.Swap(true) {
		qp.spec.Kernel.Flush()
	}
	if qp.spec.SendCQ == cq {
		qp.restoreCause(c)
	}
}

func (qp *queuePair) restoreCause(c *work.Completion) {
	if !qp.cause.sought && c.Status == work.StatusFlushed {
		qp.cause = qp.seekCause()
	}
	if qp.cause.status != work.Success && qp.cause.id == c.ID {
		c.Status, qp.cause.status = qp.cause.status, work.Success
	}
	// A kernel that reports the cause itself does so before any flush of a send.
	qp.cause.sought = true
}

func (qp *queuePair) seekCause() cause {
	defer runtime.KeepAlive(qp)
	for i := range qp.send.mask + 1 {
		wqe := (*abi.RxeSendWqe)(qp.send.slot(i))
		if status := work.Status(wqe.Status); wqe.State == stateError && status != work.StatusFlushed {
			return cause{id: wqe.Wr.WrId, status: status}
		}
	}
	return cause{}
}
