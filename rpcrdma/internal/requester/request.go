package requester

import (
	"fmt"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// state is where a call is. [request.enter] makes every transition.
//
//	free ─▶ queued ─▶ sent ───────────▶ answered ─▶ free
//	          │        ├─▶ cancelling ─▶ reclaiming ─▶ free
//	          │        │       ▼
//	          │        ├─▶ abandoned ──▶ answered
//	          ▼        └─▶ declined ───▶ queued
//	      withdrawn ─▶ free
//
// A reply with no keys to end leads from sent to free, and so does a refusal from queued.
// A cancellation also leads from answered or declined to reclaiming, and back to
// answered if the caller leaves. The end of the connection leads from each of its states
// to free, and from sent to queued.
type state uint8

const (
	free       state = iota
	queued           // not sent yet, or to be sent again
	withdrawn        // cancelled in the queue, where it still takes a place
	sent             // holds a credit, and its caller waits
	cancelling       // holds a credit, and its caller waits to get its own buffers back
	abandoned        // holds a credit, and its caller has left
	answered         // its keys are being ended
	reclaiming       // so are they, and its caller has cancelled
	declined         // so are they, since a server that goes away will not run it
	states
)

var transitions = [states]uint16{
	free:       1 << queued,
	queued:     1<<sent | 1<<withdrawn | 1<<free,
	withdrawn:  1 << free,
	sent:       1<<answered | 1<<cancelling | 1<<abandoned | 1<<declined | 1<<queued | 1<<free,
	cancelling: 1<<reclaiming | 1<<abandoned | 1<<free,
	abandoned:  1<<answered | 1<<free,
	answered:   1<<reclaiming | 1<<free,
	reclaiming: 1<<answered | 1<<free,
	declined:   1<<reclaiming | 1<<queued | 1<<free,
}

// census counts requests by state. All other counts follow from it.
type census [states]int32

func (c *census) holdingCredits() int { return int(c[sent] + c[cancelling] + c[abandoned]) }

// live counts those whose callers want an answer, and awaiting those whose callers
// want their buffers.
func (c *census) live() int     { return int(c[sent] + c[answered] + c[declined]) }
func (c *census) awaiting() int { return int(c[cancelling] + c[reclaiming]) }

// request is the transport's side of a call. It may outlive the call: one that is
// abandoned keeps its credit and its scratch buffers until the reply. It fills one cache line.
type request struct {
	state   state
	risk    risk
	chunked bool
	// resent says that it was sent before, and copies how many of those may have run.
	resent bool
	copies int32
	losses int32 // of connections that this side did not end itself
	xid    uint32
	// ordinal counts the calls that its connection sent before it.
	ordinal    uint32
	ownerIndex int32

	call     *oncrpc.Call // nil once handed back
	owner    *Owner
	on       *Requester // nil while queued
	sameHash *request
	chunks   *chunks // kept for reuse
}

// enter moves r to another state, and from one census to another.
func (r *request) enter(next state, from, to *census) {
	if transitions[r.state]&(1<<next) == 0 {
		panic(badTransition{r.state, next})
	}
	from[r.state]--
	to[next]++
	r.state = next
}

// badTransition is a panic's value. Unlike a message, it lets enter be inlined.
type badTransition struct{ from, to state }

func (b badTransition) Error() string {
	return fmt.Sprintf("rpcrdma: a call cannot go from state %d to %d", b.from, b.to)
}

func (r *request) lends() bool { return r.chunked && r.chunks.lent }
