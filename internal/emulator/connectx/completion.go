package connectx

import "slices"

// Event is something that the adapter tells its driver.
type Event uint8

// The events, with the firmware's values.
const (
	EventCompletion   Event = 0x00
	EventEstablished  Event = 0x02
	EventCQError      Event = 0x04
	EventQPFatal      Event = 0x05
	EventRequestError Event = 0x10
	EventAccessError  Event = 0x11
	EventLastReceive  Event = 0x13
	EventSRQLimit     Event = 0x14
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

// layOut fills all of an entry but its last word, and returns that word's flags.
func (c *completion) layOut(b *[cqeSize]byte, q *QP) (flags uint8) {
	*(*[cqeCounter]byte)(b[:]) = [cqeCounter]byte{}
	be.PutUint16(b[cqeSourceLID:], c.sourceLID)
	be.PutUint32(b[cqeSource:], c.source)
	be.PutUint32(b[cqeUserIndex:], q.userIndex)
	be.PutUint32(b[cqeImmediate:], c.immediate)
	be.PutUint32(b[cqeByteCount:], c.length)
	b[cqeSyndrome] = byte(c.syndrome)
	be.PutUint32(b[cqeQPNumber:], uint32(c.opcode)<<24|q.num)
	if c.solicited {
		flags = cqeSolicited
	}
	return c.kind<<4 | flags
}

// reporter carries one work queue's completions to its CQ, in order.
type reporter struct {
	cq        *CQ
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

func (r *reporter) report(q *QP, entry *completion) {
	if r.duplicate {
		r.duplicate = false
		r.report(q, entry)
	}
	if !r.holding {
		r.cq.write(q, entry)
		return
	}
	// A copy of the whole would make every completion escape to the heap.
	r.held = append(r.held, completion{
		entry.kind, entry.opcode, entry.syndrome, entry.solicited, entry.counter, entry.sourceLID,
		entry.source, entry.immediate, entry.length, slices.Clone(entry.payload),
	})
}

func (r *reporter) release(q *QP) {
	for i := range r.held {
		r.cq.write(q, &r.held[i])
	}
	r.holding, r.held = false, nil
}
