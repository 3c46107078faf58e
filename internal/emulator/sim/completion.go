package sim

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// completion is a completion queue entry before it is laid out.
type completion struct {
	kind      uint8
	opcode    uint8
	syndrome  syndrome
	solicited bool
	counter   uint16
	sourceLID uint16
	source    uint32
	immediate uint32
	length    uint32
	payload   []byte // travels in the entry instead of the posted buffers
}

// reporter carries one work queue's completions to its CQ, in order.
type reporter struct {
	cq        *cq
	duplicate bool // the next one
	holding   bool
	held      []completion
}

// absorb takes the faults that concern a completion, and returns any other.
func (r *reporter) absorb(fault Fault) Fault {
	switch fault {
	case Duplicate:
		r.duplicate = true
	case HoldCompletion:
		r.holding = true
	default:
		return fault
	}
	return NoFault
}

func (k *Kernel) report(q *qp, r *reporter, entry *completion) {
	if r.duplicate {
		r.duplicate = false
		k.report(q, r, entry)
	}
	if r.holding {
		r.held = append(r.held, completion{
			entry.kind, entry.opcode, entry.syndrome, entry.solicited, entry.counter, entry.sourceLID,
			entry.source, entry.immediate, entry.length, slices.Clone(entry.payload),
		})
		return
	}
	k.writeCompletion(q, r.cq, entry)
}

func (k *Kernel) releaseCompletions(q *qp, r *reporter) {
	for i := range r.held {
		k.writeCompletion(q, r.cq, &r.held[i])
	}
	r.holding, r.held = false, nil
}

// scatterLimit is the largest payload that fits in one of c's entries.
func (c *cq) scatterLimit() int { return c.stride / 2 }

func (k *Kernel) writeCompletion(q *qp, c *cq, entry *completion) {
	if !k.hasRoom(c) {
		return
	}
	slot := c.ring.bytes[int(c.produced&(c.entries-1))*c.stride:][:c.stride]
	b := (*[cqeSize]byte)(slot[c.stride-cqeSize:])
	*(*[cqeCounter]byte)(b[:]) = [cqeCounter]byte{}
	be.PutUint16(b[cqeSourceLID:], entry.sourceLID)
	be.PutUint32(b[cqeSource:], entry.source)
	be.PutUint32(b[cqeUserIndex:], q.userIndex)
	be.PutUint32(b[cqeImmediate:], entry.immediate)
	be.PutUint32(b[cqeByteCount:], entry.length)
	b[cqeSyndrome] = byte(entry.syndrome)
	be.PutUint32(b[cqeQPNumber:], uint32(entry.opcode)<<24|q.num)

	opOwn := uint32(entry.kind) << 4
	if c.produced&c.entries != 0 {
		opOwn |= 1
	}
	if entry.solicited {
		opOwn |= cqeSolicited
	}
	if n := len(entry.payload); n > cqeSize/2 {
		opOwn |= cqeScatter64
		copy(slot, entry.payload)
	} else if n > 0 {
		opOwn |= cqeScatter32
		copy(b[:], entry.payload)
	}
	sys.RaceRelease()
	storeWord(b[:], cqeCounter, uint32(entry.counter)<<16|opOwn)

	c.produced++
	urgent := entry.solicited || entry.syndrome != succeeded
	if urgent {
		c.lastSolicited, c.everSolicited = c.produced, true
	}
	if c.armed && (urgent || !c.solicitedOnly) {
		c.notify()
	}
}

// hasRoom fails c and its queue pairs if it is full.
func (k *Kernel) hasRoom(c *cq) bool {
	if c.overrun {
		return false
	}
	if c.ignoreOverrun || (c.produced-c.consumed)&mask24 < c.entries {
		return true
	}
	c.consumed = loadWord(c.record.bytes, recordConsumer)
	if (c.produced-c.consumed)&mask24 < c.entries {
		return true
	}
	c.overrun = true
	k.violate(CQOverrun, 0, "CQ %#x has %d entries, and none is free", c.num, c.entries)
	c.events.raise(EventCQError)
	for _, q := range k.ordered {
		if (q.sq.cq == c || q.receipts.cq == c) && q.state != stateReset {
			q.events.raise(EventQPFatal)
			k.fail(q)
		}
	}
	return false
}

// arm acts on an arm word. One whose sequence number is behind does nothing:
// the adapter has sent an event that software has not counted.
func (c *cq) arm(word uint32) (current bool) {
	if word>>armSequenceShift&armSequenceMask != c.sequence&armSequenceMask {
		return false
	}
	solicitedOnly := word&armSolicited != 0
	c.solicitedOnly = solicitedOnly && (!c.armed || c.solicitedOnly)
	c.armed = true
	unseen := (c.produced - word) & mask24
	if unseen > 0 && (!solicitedOnly || c.everSolicited && c.produced-c.lastSolicited < unseen) {
		c.notify()
	}
	return true
}

func (c *cq) notify() {
	c.armed = false
	c.sequence++
	if c.channel != nil {
		c.channel.push(queuedEvent{element: c.events.element, source: &c.completions})
	}
}
