package requester

import (
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/verbena-rdma/verbena/internal/transport/polling"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/queue"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// Owner is where calls end: that of one blocking call, or of a pipeline.
type Owner struct {
	waiter   polling.Waiter
	ended    queue.FIFO[*oncrpc.Call]
	requests []*request      // outstanding, in no order
	ctx      context.Context // of a blocking call
	past     Past
}

// Bind gives the owner the context of its one call, or takes it away with nil.
func (o *Owner) Bind(ctx context.Context) { o.ctx = ctx }

func (o *Owner) canCancel() bool { return o.ctx == nil || o.ctx.Done() != nil }

// Waiter is ready when a call has ended since its Reset.
func (o *Owner) Waiter() *polling.Waiter { return &o.waiter }

func (o *Owner) Outstanding() int { return len(o.requests) }
func (o *Owner) Ended() int       { return o.ended.Len() }

// Next returns the call that ended first. There must be one.
func (o *Owner) Next() *oncrpc.Call { return o.ended.Pop() }

// Queue holds the calls that wait for a connection or for room on it, and hands ended
// ones back. It outlives connections. Its endpoint's lock guards it and them.
type Queue struct {
	events *trace.Recorder
	role   *polling.Role
	// describe names the peer in an error. unsent says that the call never left.
	describe func(cause error, unsent bool) error

	waiting queue.FIFO[*request]
	census  census
	nextXID uint32
	closed  error
	spare   queue.Spares[request]
	copying copying
	mtu     mtuRecord
}

func NewQueue(events *trace.Recorder, role *polling.Role, describe func(cause error, unsent bool) error) Queue {
	// A server's cache of replies must not mistake a new process for an old one.
	return Queue{events: events, role: role, describe: describe, nextXID: rand.Uint32()}
}

// Len counts the calls that wait.
func (q *Queue) Len() int { return int(q.census[queued]) }

func (q *Queue) NewXID() uint32 {
	q.nextXID++
	return q.nextXID
}

// SetNextXID moves the count.
func (q *Queue) SetNextXID(xid uint32) { q.nextXID = xid - 1 }

// Submit queues a call, or ends it at once.
func (q *Queue) Submit(call *oncrpc.Call, owner *Owner) {
	r := q.spare.Take()
	if r == nil {
		r = new(request)
	}
	r.call, r.owner, r.ownerIndex, r.xid = call, owner, int32(len(owner.requests)), q.NewXID()
	r.resent, r.copies, r.losses, call.Resent = false, 0, 0, false
	owner.requests = append(owner.requests, r)
	r.enter(queued, &q.census, &q.census)
	err := q.closed
	if err == nil {
		err = call.Check()
	}
	if err != nil {
		q.refuse(r, err)
	} else {
		q.waiting.Push(r)
	}
}

// first returns the next call to send. Len must not be zero.
func (q *Queue) first() *request {
	for q.census[withdrawn] > 0 && q.waiting.First().state == withdrawn {
		q.recycle(q.waiting.Pop(), &q.census)
	}
	return q.waiting.First()
}

// take removes what first returned.
func (q *Queue) take() { q.waiting.Drop() }

// putBack queues a request that a connection has let go, ahead of the others.
func (q *Queue) putBack(r *request, from *census) {
	r.enter(queued, from, &q.census)
	if q.closed != nil {
		q.refuse(r, q.closed)
	} else {
		q.waiting.PushFirst(r)
	}
}

// Cancel ends an owner's calls early. One whose own buffers are open to the peer ends
// only when they are closed.
func (q *Queue) Cancel(owner *Owner, cause error) {
	// From the back, since a call that ends gives its place to the last.
	for i := len(owner.requests) - 1; i >= 0; i-- {
		r := owner.requests[i]
		q.events.Note(trace.CallCancelled, r.xid, 0, 0, cause)
		if r.state == queued {
			q.withdraw(r, cause)
		} else {
			r.on.cancel(r, cause)
		}
	}
}

// withdraw leaves the request in the queue, since finding it there would make
// cancelling n calls cost n squared.
func (q *Queue) withdraw(r *request, cause error) {
	q.fail(r, cause)
	r.enter(withdrawn, &q.census, &q.census)
	if q.census[withdrawn] > q.census[queued] {
		q.waiting.Keep(func(r *request) bool {
			if r.state == withdrawn {
				q.recycle(r, &q.census)
			}
			return r.state == queued
		})
	}
}

// RefuseAll ends the calls that wait.
func (q *Queue) RefuseAll(cause error) {
	for q.Len() > 0 {
		r := q.first()
		q.take()
		q.refuse(r, cause)
	}
}

// Close is RefuseAll, and for later calls too, with the first cause that it was given.
func (q *Queue) Close(cause error) {
	if q.closed == nil {
		q.closed = cause
	}
	q.RefuseAll(q.closed)
}

// Closed returns the cause given to Close, or nil.
func (q *Queue) Closed() error { return q.closed }

// refuse ends a queued request that has no place in the queue.
func (q *Queue) refuse(r *request, cause error) {
	q.fail(r, cause)
	q.recycle(r, &q.census)
}

func (q *Queue) recycle(r *request, from *census) {
	r.enter(free, from, &q.census)
	q.spare.Put(r)
}

// setError gives a call the failure of one that the peer did not answer.
func (q *Queue) setError(r *request, cause error) {
	if r.copies > 0 {
		cause = fmt.Errorf("%w; %w", cause, oncrpc.ErrOutcomeUnknown)
	}
	r.call.SetError(q.describe(cause, r.copies == 0))
}

func (q *Queue) fail(r *request, cause error) {
	q.setError(r, cause)
	q.deliver(r)
}

// deliver hands a call back. From here on it is the caller's.
func (q *Queue) deliver(r *request) {
	q.events.Note(trace.CallEnded, r.xid, 0, 0, r.call.Err)
	q.handBack(r)
}

func (q *Queue) handBack(r *request) {
	o := r.owner
	last := len(o.requests) - 1
	moved := o.requests[last]
	o.requests[r.ownerIndex], moved.ownerIndex = moved, r.ownerIndex
	o.requests = o.requests[:last]
	o.ended.Push(r.call)
	r.call, r.owner = nil, nil
	q.role.Notify(&o.waiter)
}
