package connectx

import (
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// CQRing is the shape and memory of a completion queue's entries.
type CQRing struct {
	Ring    Ring
	Entries uint32 // a power of two
	Stride  int    // 64 or 128
}

func (r *CQRing) valid() bool {
	return isPowerOfTwo(int(r.Entries)) && r.Entries <= MaxCQEntries && (r.Stride == cqeSize || r.Stride == 2*cqeSize) &&
		r.Ring.size >= int(r.Entries)*r.Stride && extent.Of(r.Ring.first).Start%blockSize == 0
}

// entry returns the last 64 bytes of a slot, which are all of a short one.
func (r *CQRing) entry(index uint32) *[cqeSize]byte {
	return (*[cqeSize]byte)(r.Ring.From((int(index&(r.Entries-1))+1)*r.Stride - cqeSize))
}

// CQSpec describes a new completion queue.
type CQSpec struct {
	CQRing
	Record        []byte
	UAR           *UAR
	IgnoreOverrun bool
	Strict        bool
	// Clock, if set, gives the stamp of each successful entry.
	Clock func() uint64
	// Notify is called for EventCompletion and EventCQError.
	Notify func(Event)
	// CaughtUp, if set, tells whether software has read every EventCompletion.
	CaughtUp func() bool
}

// CQ is a completion queue.
type CQ struct {
	spec      CQSpec
	adapter   *Adapter
	num       uint32
	users     int
	placement placement

	produced uint32
	consumed uint32 // the doorbell record, as last read
	overrun  bool
	latest   *QP // whose completion an event would announce

	moderation    moderation
	arming        arming
	sequence      uint32 // events sent
	lastSolicited uint32 // produced, after the last entry that would wake a solicited-only waiter
	everSolicited bool
}

// arming is which completion raises the next event.
type arming uint8

const (
	disarmed arming = iota
	armedForSolicited
	armedForAny
)

// CreateCQ makes a completion queue.
func (a *Adapter) CreateCQ(spec CQSpec) (*CQ, error) {
	memory := QueueMemory{spec.Ring, spec.Record}
	switch {
	case !spec.valid() || !memory.fits(0):
		return nil, BadParameter
	case spec.UAR == nil:
		return nil, BadResource
	case len(a.fabric.cqs) >= MaxCQs || !a.budget.affords(spec.Ring.cost()):
		return nil, LimitExceeded
	}
	c := &CQ{spec: spec, adapter: a, num: a.fabric.nextNumber(), placement: a.place(&memory, 2)}
	for i := range spec.Entries {
		if spec.entry(i)[cqeOpOwn]>>4 != cqeInvalid {
			c.placement.note("entry %d of the new CQ %#x looks valid", i, c.num)
			break
		}
	}
	if spec.Strict {
		c.makeStrict()
	}
	a.fabric.cqs[c.num] = c
	return c, nil
}

func (c *CQ) makeStrict() {
	c.spec.Strict, c.spec.UAR.strict = true, true
	c.placement.enforce()
}

// Number names the queue in commands and doorbells.
func (c *CQ) Number() uint32 { return c.num }

// Destroy ends a queue that no queue pair uses.
func (c *CQ) Destroy() error {
	if c.users > 0 {
		return InUse
	}
	c.placement.release()
	c.moderation.stop()
	delete(c.adapter.fabric.cqs, c.num)
	return nil
}

// Resize moves the queue to another ring. An entry of its own kind tells
// software where the old one ends.
func (c *CQ) Resize(to CQRing) error {
	switch {
	case !to.valid() || !c.hasRoom(min(to.Entries, c.spec.Entries)):
		return BadParameter
	case !c.adapter.budget.affords(to.Ring.cost()):
		return LimitExceeded
	}
	c.placement.charge(&to.Ring)
	c.publish(c.spec.entry(c.produced), 0, cqeResize<<4)
	c.spec.CQRing = to
	return nil
}

// scatterLimit is the largest payload that fits in an entry.
func (c *CQ) scatterLimit() int { return c.spec.Stride / 2 }

func (c *CQ) hasRoom(entries uint32) bool {
	if (c.produced-c.consumed)&mask24 >= entries {
		c.consumed = loadWord(c.spec.Record, recordConsumer)
	}
	return (c.produced-c.consumed)&mask24 < entries
}

// overflow fails the queue and its queue pairs.
func (c *CQ) overflow() {
	f := c.adapter.fabric
	if c.overrun = true; c.spec.Strict {
		f.Violate(CQOverrun, 0, "CQ %#x has %d entries, and none is free", c.num, c.spec.Entries)
	}
	c.spec.Notify(EventCQError)
	for _, q := range f.ordered {
		if (q.sq.cq == c || q.receipts.cq == c) && q.context.State != StateReset {
			q.notify(EventQPFatal)
			q.fail()
		}
	}
}

// write reports a completion of q.
func (c *CQ) write(q *QP, entry *completion) {
	if !c.overrun && !c.spec.IgnoreOverrun && !c.hasRoom(c.spec.Entries) {
		c.overflow()
	}
	if c.overrun {
		return
	}
	b := c.spec.entry(c.produced)
	flags := entry.layOut(b, q)
	if c.spec.Clock != nil && entry.syndrome == succeeded {
		be.PutUint64(b[cqeTimestamp:], c.spec.Clock())
	}
	if n := len(entry.payload); n > cqeSize/2 {
		flags |= cqeScatter64
		copy(c.spec.Ring.From(int(c.produced&(c.spec.Entries-1))*c.spec.Stride), entry.payload)
	} else if n > 0 {
		flags |= cqeScatter32
		copy(b[:], entry.payload)
	}
	c.publish(b, entry.counter, flags)
	c.latest = q
	q.counts.Completions++

	urgent := entry.solicited || entry.syndrome != succeeded
	if urgent {
		c.lastSolicited, c.everSolicited = c.produced, true
	}
	if c.arming == armedForAny || c.arming == armedForSolicited && urgent {
		c.announce(1)
	}
}

// publish hands an entry to software, by its last word.
func (c *CQ) publish(entry *[cqeSize]byte, counter uint16, flags uint8) {
	if c.produced&c.spec.Entries != 0 {
		flags |= cqeOwner
	}
	sys.RaceRelease()
	storeWord(entry[:], cqeCounter, uint32(counter)<<16|uint32(flags))
	c.produced++
}

// arm acts on an arm word. One whose sequence number is behind does nothing:
// the adapter has sent an event that software has not counted.
func (c *CQ) arm(word uint32) (current bool) {
	if word>>armSequenceShift&armSequenceMask != c.sequence&armSequenceMask {
		return false
	}
	wanted := armedForAny
	if word&armSolicited != 0 {
		wanted = armedForSolicited
	}
	c.arming = max(c.arming, wanted)
	unseen := (c.produced - word) & mask24
	if unseen > 0 && (wanted == armedForAny || c.everSolicited && c.produced-c.lastSolicited < unseen) {
		c.announce(int(unseen))
	}
	return true
}

func (c *CQ) fire() {
	c.arming = disarmed
	c.moderation.stop()
	c.sequence++
	if c.latest != nil {
		c.latest.counts.Interrupts++
	}
	c.spec.Notify(EventCompletion)
}
