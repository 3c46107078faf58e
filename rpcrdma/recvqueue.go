package rpcrdma

import "github.com/verbena-rdma/verbena/uverbs"

// A receive's ID is receiveID, its slot's generation, then its slot's index.
const (
	receiveID     = 1 << 62
	slotIndexBits = 16
)

// slot is one receive buffer.
type slot struct {
	buffer []byte
	sges   [1]uverbs.SGE
	id     uint64
	posted bool
}

// recvQueue keeps the receive buffers posted.
type recvQueue struct {
	slotSize int
	slots    []*slot
	batch    []uverbs.RecvWR // to post before the next send
	posted   int             // with the device, or in batch
}

// stride sets the slots a cache line further apart than their size. Messages
// are mostly short, and would otherwise all compete for the same cache sets.
func (q *recvQueue) stride() int { return q.slotSize + cacheLine }

// adopt cuts registered memory into slots.
func (q *recvQueue) adopt(mr *uverbs.MR, memory []byte) {
	slots := make([]slot, len(memory)/q.stride())
	for i := range slots {
		s := &slots[i]
		s.buffer = memory[i*q.stride():][:q.slotSize:q.slotSize]
		s.sges[0], s.id = mr.SGE(s.buffer), receiveID|uint64(len(q.slots))
		q.slots = append(q.slots, s)
		q.repost(s)
	}
}

func (q *recvQueue) repost(s *slot) {
	s.id = (s.id+1<<slotIndexBits)&(receiveID-1) | receiveID
	s.posted = true
	q.posted++
	request := extend(&q.batch)
	request.ID, request.SGEs = s.id, s.sges[:]
}

// take returns the slot of a completion, or nil if the completion is a repeat:
// what the slot holds by then must not pass for a new message.
func (q *recvQueue) take(id uint64) *slot {
	index := int(id & (1<<slotIndexBits - 1))
	if index >= len(q.slots) {
		return nil
	}
	s := q.slots[index]
	if !s.posted || s.id != id {
		return nil
	}
	s.posted = false
	q.posted--
	return s
}

func (q *recvQueue) flush(qp *uverbs.QP) error {
	n, err := qp.PostRecv(q.batch)
	q.batch = q.batch[:copy(q.batch, q.batch[n:])]
	return err
}

// outstanding counts the completions that the device still owes.
func (q *recvQueue) outstanding() int { return q.posted - len(q.batch) }
