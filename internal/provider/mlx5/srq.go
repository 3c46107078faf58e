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

// SRQ is a shared receive queue. Its entries complete in any order, so each names
// the next, and one is always held for that. A post takes the nearest free entry, and
// not the one that was freed first: the adapter is several times faster on a list that
// runs straight through the ring. It is safe for concurrent use.
type SRQ struct {
	gate   provider.Gate
	caps   provider.Caps
	memory *placement
	stride uintptr

	mu           sync.Mutex
	held, posted uint16
	slots        table[srqSlot]
	free         []uint64 // a bit for each entry that is neither posted nor held
	freeCount    int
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
		free:   make([]uint64, (length+63)/64),
	}
	for index := 1; index < length; index++ {
		s.markFree(uint16(index))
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
func (s *SRQ) PostRecv(first *work.RecvWR, count int) (posted int, err error) {
	requests := unsafe.Slice(first, count)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.gate.Err(); err != nil {
		return 0, err
	}
	for ; posted < len(requests); posted++ {
		wr, entry := &requests[posted], s.entry(s.held)
		if s.freeCount == 0 || !writeList(unsafe.Add(entry, segmentSize), wr.SGEs, s.stride-segmentSize) {
			err = refuseReceive(wr, &s.caps)
			break
		}
		*s.slots.at(s.held) = srqSlot{id: wr.ID, busy: true}
		s.held = s.takeAfter(s.held)
		*(*uint16)(unsafe.Add(entry, srqNext)) = bits.ReverseBytes16(s.held)
		s.posted++
	}
	publishReceives(s.memory.word(recordRecvCount), s.posted)
	return posted, err
}

func (s *SRQ) entry(index uint16) unsafe.Pointer {
	return unsafe.Add(s.memory.ring.Base(), uintptr(int(index)&s.slots.mask)*s.stride)
}

func (s *SRQ) markFree(index uint16) {
	s.free[index/64] |= 1 << (index % 64)
	s.freeCount++
}

// takeAfter takes the first free entry after index, round the ring. There must be one.
func (s *SRQ) takeAfter(index uint16) uint16 {
	word := int(index / 64)
	candidates := s.free[word] >> (index % 64) << (index % 64)
	for candidates == 0 {
		word = (word + 1) & (len(s.free) - 1)
		candidates = s.free[word]
	}
	bit := bits.TrailingZeros64(candidates)
	s.free[word] &^= 1 << bit
	s.freeCount--
	return uint16(word*64 + bit)
}

// retire frees an entry that has completed, and returns its request's ID. The
// caller holds mu. A repeated completion must not free it twice.
func (s *SRQ) retire(index uint16) uint64 {
	slot := s.slots.at(index)
	if slot.busy {
		slot.busy = false
		s.markFree(index & uint16(s.slots.mask))
	}
	return slot.id
}
