package responder

import (
	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/queue"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// maxBeingPulled is how much of a connection's arguments is fetched at once. It
// is far more than keeps a link busy, and lets a few buffers serve many calls.
const maxBeingPulled = 2 << 20

// admission holds calls with chunks, in order, until there is memory for their arguments.
// The room that a call offers for results costs nothing until a handler uses it.
type admission struct {
	memory    *quota.Account // nil on a client, which takes no chunks
	events    *trace.Recorder
	maxUnsent int64

	waiting             queue.FIFO[*Exchange]
	beingPulled, unsent int64
	stalled             bool // calls wait for memory, and that has been noted
}

// exempts tells whether a call has nothing to wait for.
func (a *admission) exempts(x *Exchange) bool {
	return len(x.header.Reads) == 0 && !a.pending() && a.unsent <= a.maxUnsent
}

func (a *admission) add(x *Exchange) {
	x.enter(admitting)
	a.waiting.Push(x)
}

func (a *admission) pending() bool { return a.waiting.Len() > 0 }

// next charges the first call and returns it, or nil if it must wait. One must be pending.
func (a *admission) next() *Exchange {
	x := a.waiting.First()
	pulls, size := len(x.header.Reads) > 0, int64(x.size)
	switch {
	case pulls && a.beingPulled >= maxBeingPulled:
		return nil
	case a.unsent > a.maxUnsent:
		a.memory.Leave() // this connection cannot use its turn
		a.noteStall(x)
		return nil
	case pulls && !a.memory.Try(&x.memory, size):
		a.noteStall(x)
		return nil
	case pulls:
		a.beingPulled += size
	}
	a.stalled = false
	a.waiting.Drop()
	return x
}

func (a *admission) noteStall(x *Exchange) {
	if !a.stalled {
		a.stalled = true
		a.events.Note(trace.MemoryStall, x.xid, 0, 0, nil)
	}
}

// These follow a call's bytes: its arguments have come, its results wait, and they have left.

func (a *admission) pulled(x *Exchange)   { a.beingPulled -= int64(x.size) }
func (a *admission) replying(x *Exchange) { a.unsent += int64(x.placed) }
func (a *admission) replied(x *Exchange)  { a.unsent -= int64(x.placed) }

// dropCancelled forgets the calls that have been answered as cancelled.
func (a *admission) dropCancelled() {
	if a.pending() && a.waiting.First().cancelled {
		a.memory.Leave() // the next call may need no memory, and so never ask
	}
	a.waiting.Keep(func(x *Exchange) bool { return !x.cancelled })
}

// end passes on the calls that wait.
func (a *admission) end(release func(*Exchange)) {
	if a.pending() {
		a.memory.Leave()
	}
	for a.pending() {
		release(a.waiting.Pop())
	}
}
