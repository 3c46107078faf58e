package mlx5

import (
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// controlSegments is the byte of a control segment that counts its request's segments.
const controlSegments = 7

type sendQueue struct {
	gate provider.Gate
	// head, tail and depth count requests.
	head, tail, depth uint16
	// carried is afterUMR or 0.
	carried    work.SendFlags
	maxMessage uint32
	bell       doorbell // its source is the ring, and its count is of blocks
	numBits    uint64
	forms      *formTable
	controls   *controlTable
	// slots has an element for each block, set for those where a request begins.
	slots *sendSlot
}

// sendSlot is what a poll needs to know about a request.
type sendSlot struct {
	id uint64
	// retires is the tail once this request has completed, and with it all
	// earlier ones that were not signalled.
	retires uint16
	op      work.Opcode
}

func (s *sendQueue) init(q *QP, shape *geometry, bell register, signalAll bool) {
	s.depth, s.maxMessage = uint16(shape.caps.SendDepth), shape.caps.MaxMessage
	blocks := q.memory.ring.Bytes()[shape.sendOffset():shape.size()]
	s.bell = doorbell{register: bell, record: q.memory.word(recordSendBlocks), source: unsafe.Pointer(&blocks[0]), mask: uintptr(len(blocks) - 1)}
	s.numBits, s.forms, s.controls = uint64(q.num)<<8, forms[q.transport], &signalOnRequest
	if signalAll {
		s.controls = &signalAlways
	}
	s.slots = &make([]sendSlot, shape.sendBlocks)[0]
}

// next is the offset at which the next request begins.
func (s *sendQueue) next() uintptr { return uintptr(s.bell.count) * blockSize & s.bell.mask }

// at returns the ring's memory at an offset.
func (s *sendQueue) at(offset uintptr) unsafe.Pointer {
	return unsafe.Add(s.bell.source, offset&s.bell.mask)
}

// slotAt returns the slot of the block at an offset within the ring.
func (s *sendQueue) slotAt(offset uintptr) *sendSlot {
	return (*sendSlot)(unsafe.Add(unsafe.Pointer(s.slots), offset/(blockSize/unsafe.Sizeof(sendSlot{}))))
}

// burst is how much of the last request goes to the register. A lone one that
// fits goes whole, which saves the adapter a read.
func (s *sendQueue) burst(posted int, size uintptr) uintptr {
	if posted > 1 || size == segmentSize || size > s.bell.half {
		return 0
	}
	return size
}

// retire takes the counter of a completion, which is its request's first block.
func (s *sendQueue) retire(counter uint16, out *work.Completion) work.Opcode {
	slot := s.slotAt(uintptr(counter) * blockSize & s.bell.mask)
	s.tail, out.ID = slot.retires, slot.id
	return slot.op
}
