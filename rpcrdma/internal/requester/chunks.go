package requester

import (
	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/uverbs"
)

// offer is one buffer that a call opens to the server.
type offer struct {
	memory   []byte
	scratch  bool   // memory is the client's own
	original []byte // the caller's buffer, if memory stands in for it
	item     int    // its index among the arguments' bulk items
	access   uverbs.Access

	region  *frwr.Region // nil if the buffer is empty, or once the key is dead
	segment wire.Segment
}

// bounce returns the stand-in for the caller's buffer, if there is one.
func (o *offer) bounce() []byte { return o.memory[:len(o.original)] }

// written returns how much the server says it wrote, if the chunk is the one offered.
func (o *offer) written(chunk wire.Chunk) (int, error) {
	size := chunk.Size()
	if size > int64(len(o.memory)) || size > 0 && (len(chunk) != 1 || chunk[0].Key != o.segment.Key || chunk[0].Offset != o.segment.Offset) {
		return 0, Violation("the reply returns %d bytes in %+v, and the call offered %+v", size, chunk, o.segment)
	}
	return int(size), nil
}

// chunks is all that one request has open.
type chunks struct {
	offers        []offer // reads, writes, then the reply if hasReply
	reads, writes []offer
	hasReply      bool
	lent          bool  // some of it is the caller's own memory
	ours          bool  // some of it is scratch memory
	keys          int   // those not dead yet
	lost          error // why a result did not reach the caller's buffer

	// Only a call with chunks outlasts its cancellation with its caller waiting.
	cancelled  error // the cause
	cancelTick int   // of the grace timer

	placed    []int // bytes that the server put in each of writes
	longReply int   // and in the reply
}

func (k *chunks) reply() *offer { return &k.offers[len(k.offers)-1] }

func (k *chunks) free(scratch *frwr.Arena) {
	for i := range k.offers {
		if k.offers[i].scratch {
			// The arena's own buffer, freed once.
			_ = scratch.Free(k.offers[i].memory)
		}
		// A region leads to all the buffers of its connection, which may end.
		o := &k.offers[i]
		o.memory, o.original, o.region, o.scratch, o.segment = nil, nil, nil, false, wire.Segment{}
	}
	k.offers, k.lost, k.cancelled = k.offers[:0], nil, nil
	k.lent, k.ours, k.keys, k.placed, k.longReply = false, false, 0, k.placed[:0], 0
}

// checkReply holds the lists of a reply against what was offered.
func (k *chunks) checkReply(h *wire.Header) (placed []int, err error) {
	if len(h.Reads) > 0 || len(h.Writes) > len(k.writes) || h.HasReply && !k.hasReply {
		return nil, Violation("the reply has chunks that the call did not offer")
	}
	placed = k.placed
	for i, chunk := range h.Writes {
		n, err := k.writes[i].written(chunk)
		if err != nil {
			return nil, err
		}
		placed = append(placed, n)
	}
	long := 0
	if h.HasReply {
		if long, err = k.reply().written(h.Reply); err != nil {
			return nil, err
		}
	}
	if (long > 0) != (h.Type == wire.NoMessage) {
		return nil, Violation("the reply is both inline and in the Reply chunk, or in neither")
	}
	k.placed, k.longReply = placed, long
	return placed, nil
}

// received returns how many bytes the server has placed.
func (k *chunks) received() (n int) {
	for _, placed := range k.placed {
		n += placed
	}
	return n + k.longReply
}

func (k *chunks) needsCollecting() bool { return k.ours || k.lost != nil }

// collect reads what the server wrote into the client's own buffers. It runs
// only when their keys are dead (RFC 8166, section 4.4.1).
func (k *chunks) collect(call *oncrpc.Call, xid uint32) error {
	if k.lost != nil {
		return k.lost
	}
	for i, n := range k.placed {
		if o := &k.writes[i]; o.scratch {
			copy(o.original, o.memory[:n])
		}
	}
	if k.longReply == 0 {
		return nil
	}
	message := k.reply().memory[:k.longReply]
	if inner, direction := oncrpc.Peek(message); inner != xid || direction != oncrpc.ReplyMessage {
		return Violation("the Reply chunk holds no reply to this call")
	}
	call.SetReply(message, k.placed)
	return nil
}
