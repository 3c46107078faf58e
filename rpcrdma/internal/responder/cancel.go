package responder

import (
	"errors"
	"slices"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/control"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

var errCallerLeft = errors.New("the caller has cancelled the call")

// Cancel ends the calls with these XIDs, which are in ascending order. Each is answered
// as soon as this side has stopped using its chunks. A reply that is ready stands.
func (r *Responder) Cancel(xids []uint32) {
	// Those that are added meanwhile only carry answers.
	for _, x := range r.exchanges[:len(r.exchanges):len(r.exchanges)] {
		if _, named := slices.BinarySearch(xids, x.xid); !named || x.cancelled || x.state == free || x.state > running {
			continue
		}
		r.events.Note(trace.CancelReceived, x.xid, 0, 0, nil)
		x.cancelled = true
		x.cancel(errCallerLeft)
		switch {
		case x.state == pulling:
			x.cutMovesShort()
		case x.state != running || r.dispatcher.withdraw(x):
			r.answerUnrun(x)
		default:
			r.orphan(x)
		}
	}
	r.admission.dropCancelled()
	r.starting.Keep(func(x *Exchange) bool { return !x.cancelled })
	if r.starting.Len() == 0 {
		r.config.Handlers.Leave()
	}
}

// cutMovesShort drops the reads that are not yet posted, but for one byte: the last read
// is the one whose completion moves the exchange on.
func (x *Exchange) cutMovesShort() {
	if x.moved < len(x.moves) {
		x.moves = x.moves[:x.moved+1]
		x.moves[x.moved].local = x.moves[x.moved].local[:1]
	}
}

func (r *Responder) answerUnrun(x *Exchange) {
	x.header.ClearChunks()
	x.answerAsCancelled(control.CancelledUnrun)
	r.queueReply(x)
}

// orphan answers a call whose handler runs on, which keeps its buffers. Another exchange
// carries the answer, and gives the credit back.
func (r *Responder) orphan(x *Exchange) {
	if x.inSlot && !r.grant.holdSlot() {
		return // the handler's own reply must do
	}
	answer := r.take(x.xid)
	answer.key, answer.refusal = x.key, nil
	if !x.inSlot {
		answer.slot, x.slot = x.slot, nil
	}
	answer.answerAsCancelled(control.CancelledRunning)
	x.enter(orphaned)
	r.queueReply(answer)
}

func (x *Exchange) answerAsCancelled(how oncrpc.AuthError) {
	x.reply.Refuse(how)
	x.SetHeadFromReply()
	x.plan()
}
