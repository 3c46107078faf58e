package requester

import (
	"fmt"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// Past is what a blocking call takes along when it moves to another queue.
type Past struct {
	Diverted bool

	resent         bool
	xid            uint32
	copies, losses int32
}

// Divert hands the blocking calls that wait back to their owners, with no outcome.
func (q *Queue) Divert() {
	q.waiting.Keep(func(r *request) bool {
		if r.state != queued || r.owner.ctx == nil {
			return true
		}
		r.owner.past = Past{Diverted: true, resent: r.resent, xid: r.xid, copies: r.copies, losses: r.losses}
		q.handBack(r)
		q.recycle(r, &q.census)
		return false
	})
}

// TakePast tells whether the call that came back was diverted.
func (o *Owner) TakePast() (past Past) {
	past, o.past = o.past, Past{}
	return past
}

// Resume follows the Submit of a diverted call. One that may have run keeps its XID, for a
// server's cache of replies.
func (o *Owner) Resume(call *oncrpc.Call, past Past) {
	if len(o.requests) == 0 { // the queue has refused it
		if past.copies > 0 {
			call.SetError(fmt.Errorf("%w; %w", call.Err, oncrpc.ErrOutcomeUnknown))
		}
		return
	}
	r := o.requests[0]
	if r.resent, r.copies, r.losses = past.resent, past.copies, past.losses; past.copies > 0 {
		r.xid = past.xid
	}
}
