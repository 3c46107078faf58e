package link

import (
	"errors"
	"slices"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/uverbs"
)

// A receive's ID is receiveID, a generation, then its slot's index.
const (
	receiveID     = 1 << 62
	slotIndexBits = 16
	slotIndexMask = 1<<slotIndexBits - 1

	// refusalsPerTry keeps a connection that cannot grow off the process-wide budget.
	refusalsPerTry = 256
)

// Slot is one receive buffer.
type Slot struct {
	buffer []byte
	sges   [1]uverbs.SGE
	id     uint64
	posted bool
	// leaving is its group, while that is being given back.
	leaving *slotGroup
}

// Message returns what a completion has put in the slot.
func (s *Slot) Message(completion *uverbs.Completion) []byte {
	return s.buffer[:min(int(completion.Len), len(s.buffer))]
}

// slotGroup is slots that were added together, beyond the first ones. A posted receive
// cannot be withdrawn, so a group leaves slot by slot, as messages use them up.
type slotGroup struct {
	memory   *frwr.Spare
	slots    []Slot
	withheld []*Slot // not posted again
}

// recvQueue keeps a receive posted, or in use, for each that the parts have claimed.
type recvQueue struct {
	domain   *frwr.Domain
	slotSize int
	maxSlots int

	byIndex         []*Slot // nil where a group has left
	staying         []*slotGroup
	leaving         []*slotGroup
	usable, claimed int
	refusals        int // of more slots, before the budget is asked again

	generation uint64
	batch      []uverbs.RecvWR // to post before the next send
	posted     int             // with the device, or in batch
}

// SlotCost is the memory of one slot. They lie a cache line further apart than their
// size: messages are mostly short, and would all compete for the same cache sets.
func (q *recvQueue) SlotCost() int { return q.slotSize + cacheLine }

// adopt cuts registered memory into slots, and posts them.
func (q *recvQueue) adopt(mr *uverbs.MR, memory []byte) []Slot {
	slots, index := make([]Slot, len(memory)/q.SlotCost()), 0
	q.batch = slices.Grow(q.batch, len(q.byIndex)+len(slots)) // so that Repost always finds room
	for i := range slots {
		for index < len(q.byIndex) && q.byIndex[index] != nil {
			index++
		}
		if index == len(q.byIndex) {
			q.byIndex = append(q.byIndex, nil)
		}
		s := &slots[i]
		s.buffer = memory[i*q.SlotCost():][:q.slotSize:q.slotSize]
		s.sges[0], s.id, q.byIndex[index] = mr.SGE(s.buffer), uint64(index), s
		q.Repost(s)
	}
	q.usable += len(slots)
	return slots
}

// Claim gets n more receives, if locked memory allows.
func (q *recvQueue) Claim(n int) bool {
	for len(q.leaving) > 0 && q.usable < q.claimed+n {
		q.recall()
	}
	if missing := q.claimed + n - q.usable; n <= 0 || missing > 0 && !q.addGroup(missing) {
		return false
	}
	q.claimed += n
	return true
}

func (q *recvQueue) addGroup(n int) bool {
	q.refusals--
	if q.usable+n > q.maxSlots || q.refusals > 0 {
		return false
	}
	memory := q.domain.TryAllocate(n*q.SlotCost(), uverbs.LocalWrite)
	if memory == nil {
		q.refusals = refusalsPerTry
		return false
	}
	q.staying = append(q.staying, &slotGroup{memory: memory, slots: q.adopt(memory.MR, memory.Bytes())})
	return true
}

// Unclaim gives n receives back. Their memory follows as messages use them up.
func (q *recvQueue) Unclaim(n int) {
	q.claimed -= n
	for i, g := range slices.Backward(q.staying) {
		if q.usable-len(g.slots) >= q.claimed {
			g.mark(g)
			q.staying, q.leaving, q.usable = slices.Delete(q.staying, i, i+1), append(q.leaving, g), q.usable-len(g.slots)
		}
	}
}

func (g *slotGroup) mark(leaving *slotGroup) {
	for i := range g.slots {
		g.slots[i].leaving = leaving
	}
}

// recall keeps the group that last began to leave.
func (q *recvQueue) recall() {
	last := len(q.leaving) - 1
	g := q.leaving[last]
	q.leaving, q.staying, q.usable = q.leaving[:last], append(q.staying, g), q.usable+len(g.slots)
	g.mark(nil)
	for _, s := range g.withheld {
		q.Repost(s)
	}
	g.withheld = nil
}

// HasSurplus tells whether further messages would free memory.
func (q *recvQueue) HasSurplus() bool {
	for _, g := range q.leaving {
		for i := range g.slots {
			if g.slots[i].posted {
				return true
			}
		}
	}
	return false
}

// Repost hands a slot back.
func (q *recvQueue) Repost(s *Slot) {
	if s.leaving != nil {
		q.withhold(s)
		return
	}
	q.generation += 1 << slotIndexBits
	s.id, s.posted = receiveID|q.generation&(receiveID-1)|s.id&slotIndexMask, true
	q.posted++
	q.batch = q.batch[:len(q.batch)+1]
	request := &q.batch[len(q.batch)-1]
	request.ID, request.SGEs = s.id, s.sges[:]
}

func (q *recvQueue) withhold(s *Slot) {
	g := s.leaving
	g.withheld = append(g.withheld, s)
	// Memory that cannot be unpinned now stays listed, for close to try again.
	if len(g.withheld) < len(g.slots) || g.memory.Close() != nil {
		return
	}
	for _, s := range g.withheld {
		q.byIndex[s.id&slotIndexMask] = nil
	}
	q.leaving = slices.DeleteFunc(q.leaving, func(other *slotGroup) bool { return other == g })
}

// take returns the slot of a completion, or nil if the completion is a repeat:
// what the slot holds by then must not pass for a new message.
func (q *recvQueue) take(id uint64) *Slot {
	index := int(id & slotIndexMask)
	if index >= len(q.byIndex) {
		return nil
	}
	s := q.byIndex[index]
	if s == nil || !s.posted || s.id != id {
		return nil
	}
	s.posted = false
	q.posted--
	return s
}

func (q *recvQueue) postReceives(qp *uverbs.QP) error {
	n, err := qp.PostRecv(q.batch)
	q.batch = q.batch[:copy(q.batch, q.batch[n:])]
	return err
}

// Outstanding counts the receives whose completions the device still owes.
func (q *recvQueue) Outstanding() int { return q.posted - len(q.batch) }

func (q *recvQueue) closeGroups() (err error) {
	for _, g := range slices.Concat(q.staying, q.leaving) {
		err = errors.Join(err, queues.CloseTwice(g.memory))
	}
	return err
}
