package mlx5

import (
	"math/bits"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// srqNext is the offset of the next entry's index, in an entry's first segment.
const srqNext = 2

// SRQ is a shared receive queue. Its entries complete in any order, so they
// form a linked list, whose last entry is a spare that is never posted. It is
// safe for concurrent use.
type SRQ struct {
	gate   provider.Gate
	caps   provider.Caps
	memory *placement
	stride uintptr

	mu                 sync.Mutex
	head, tail, posted uint16
	slots              table[srqSlot]
}

type srqSlot struct {
	id   uint64
	busy bool
}

func (c *context) CreateSRQ(depth, sges int, create provider.SRQCommand) (provider.SRQ, error) {
	if most := c.limits.srqLength - 1; depth > most {
		return nil, tooLarge("Depth", depth, most)
	}
	if most := c.limits.recvEntry/segmentSize - 1; sges > most {
		return nil, tooLarge("SGEs", sges, most)
	}
	length, segments := powerOfTwo(max(depth, 1)+1), powerOfTwo(max(sges, 1)+1)
	memory, err := c.memory.place(length * segments * segmentSize)
	if err != nil {
		return nil, err
	}
	s := &SRQ{
		caps:   provider.Caps{RecvDepth: length - 1, RecvSGEs: segments - 1},
		memory: memory,
		stride: uintptr(segments * segmentSize),
		slots:  newTable[srqSlot](length),
	}
	for index := 1; index < length; index++ {
		s.link(uint16(index))
	}
	request := abi.Mlx5IbCreateSrq{BufAddr: memory.ringAddress(), DbAddr: memory.recordAddress()}
	var response abi.Mlx5IbCreateSrqResp
	if _, _, err := create(s.caps.RecvDepth, s.caps.RecvSGEs, abi.Bytes(&request), abi.Bytes(&response)); err != nil {
		return nil, memory.abandon(err)
	}
	return s, nil
}

// Gate stands before PostRecv.
func (s *SRQ) Gate() *provider.Gate { return &s.gate }

// Caps returns the sizes that were granted.
func (s *SRQ) Caps() provider.Caps { return s.caps }

// Release frees the ring of a queue that the kernel has destroyed.
func (s *SRQ) Release() error { return s.memory.release() }

// PostRecv publishes requests up to the first that is refused.
func (s *SRQ) PostRecv(requests []work.RecvWR) (posted int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.gate.Err(); err != nil {
		return 0, err
	}
	for ; posted < len(requests); posted++ {
		wr, entry := &requests[posted], s.entry(s.head)
		if s.head == s.tail || !writeList(unsafe.Add(entry, segmentSize), wr.SGEs, s.stride-segmentSize) {
			err = refuseReceive(wr, &s.caps)
			break
		}
		*s.slots.at(s.head) = srqSlot{id: wr.ID, busy: true}
		s.head = load16(entry, srqNext)
		s.posted++
	}
	publishReceives(s.memory.word(recordRecvCount), s.posted)
	return posted, err
}

func (s *SRQ) entry(index uint16) unsafe.Pointer {
	return unsafe.Add(s.memory.ring.Base(), uintptr(index&s.slots.mask)*s.stride)
}

// link makes an entry the last of the list.
func (s *SRQ) link(index uint16) {
	*(*uint16)(unsafe.Add(s.entry(s.tail), srqNext)) = bits.ReverseBytes16(index)
	s.tail = index
}

// retire frees an entry that has completed, and returns its request's ID. The
// caller holds mu. A repeated completion must not tie a loop into the list.
func (s *SRQ) retire(index uint16) uint64 {
	slot := s.slots.at(index)
	if slot.busy {
		slot.busy = false
		s.link(index & s.slots.mask)
	}
	return slot.id
}
