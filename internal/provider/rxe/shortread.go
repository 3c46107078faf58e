package rxe

import (
	"runtime"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// readCheck catches a Read that the kernel completes as a success although data
// is missing. After lost or reordered packets, Linux 6.12 does that when
// check_ack refuses a response and sets no status. The request's slot still
// tells how much did not arrive.
type readCheck struct {
	// checked is the first slot that has not been looked at. None may be reused
	// before it has.
	checked uint32
	// sound counts the completions, not yet polled, from before any short Read.
	sound int
	short bool
}

// checkReads looks at the slots that the kernel has finished with.
func (qp *queuePair) checkReads() {
	k := &qp.reads
	for done := atomic.LoadUint32(&qp.send.header.ConsumerIndex) & qp.send.mask; k.checked != done; k.checked = (k.checked + 1) & qp.send.mask {
		wqe := (*abi.RxeSendWqe)(qp.send.slot(k.checked))
		k.short = k.short || wqe.Wr.Opcode == abi.IB_UVERBS_WR_RDMA_READ && wqe.Dma.Resid != 0
		if !k.short && (qp.spec.SignalAll || wqe.Wr.SendFlags&uint32(work.Signaled) != 0) {
			k.sound++
		}
	}
	runtime.KeepAlive(qp)
}

// sendRoom is the number of requests that the send queue can take now.
func (qp *queuePair) sendRoom() int {
	qp.checkReads()
	return int((qp.reads.checked - qp.send.next - 1) & qp.send.mask)
}

// confirm follows each success of a send queue. One that comes after a short
// Read fails too, since it would vouch for that Read.
func (cq *completionQueue) confirm(c *work.Completion) {
	if cq.lastSender == nil || cq.lastSender.number != c.QPNum {
		found, ok := cq.context.qps.Load(c.QPNum)
		if !ok {
			return
		}
		cq.lastSender = found.(*queuePair)
	}
	qp := cq.lastSender
	if qp.checkReads(); qp.reads.sound > 0 {
		qp.reads.sound--
	} else if qp.reads.short {
		c.Status = work.StatusBadResponse
	}
}
