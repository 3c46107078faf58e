package rxe

import (
	"math"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

const (
	recvSize = unsafe.Sizeof(abi.RxeRecvWqe{})
	sgeSize  = unsafe.Sizeof(abi.RxeSge{})
)

// receiveQueue is a queue pair's own, or the inside of a shared one.
type receiveQueue struct {
	gate provider.Gate
	ring
	sges int
}

func (q *receiveQueue) open(c *context, where abi.Mminfo, sges int) (err error) {
	q.sges = sges
	q.ring, err = c.mapRing(where, recvSize+uintptr(sges)*sgeSize)
	return err
}

func (q *receiveQueue) post(requests []work.RecvWR) (n int, err error) {
	if err := q.gate.Err(); err != nil {
		return 0, err
	}
	for room := q.room(); n < len(requests); n++ {
		wr := &requests[n]
		if err = provider.CheckSGEs(wr.SGEs, q.sges); err != nil {
			break
		}
		if n == room {
			err = provider.ErrQueueFull
			break
		}
		wqe := (*abi.RxeRecvWqe)(q.slot(q.next + uint32(n)))
		*wqe = abi.RxeRecvWqe{WrId: wr.ID}
		putSGEs(&wqe.Dma, wr.SGEs)
	}
	q.produce(n)
	return n, err
}

// after returns the room that follows a request's DMA block in its slot.
func after(dma *abi.RxeDmaInfo) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(dma), unsafe.Sizeof(*dma))
}

// putSGEs fills a zeroed DMA block.
func putSGEs(dma *abi.RxeDmaInfo, list []work.SGE) {
	var length uint64
	for _, sge := range list {
		if sge.Len != 0 {
			*(*abi.RxeSge)(unsafe.Add(after(dma), uintptr(dma.NumSge)*sgeSize)) = abi.RxeSge{Addr: sge.Addr, Length: sge.Len, Lkey: sge.LKey}
			dma.NumSge++
			length += uint64(sge.Len)
		}
	}
	// The kernel counts down the remainder in an int.
	dma.Length = uint32(min(length, math.MaxInt32))
	dma.Resid = dma.Length
}

type sharedQueue struct {
	mu sync.Mutex
	receiveQueue
}

func (c *context) CreateSRQ(depth, sges int, create provider.SRQCommand) (provider.SRQ, error) {
	var response abi.RxeCreateSrqResp
	_, sges, err := create(depth, sges, nil, abi.Bytes(&response))
	if err != nil {
		return nil, err
	}
	srq := new(sharedQueue)
	if err := srq.open(c, response.Mi, sges); err != nil {
		return nil, err
	}
	return srq, nil
}

func (s *sharedQueue) Gate() *provider.Gate { return &s.gate }
func (s *sharedQueue) Release() error       { return s.mapping.Release() }

func (s *sharedQueue) Caps() provider.Caps {
	return provider.Caps{RecvDepth: s.capacity(), RecvSGEs: s.sges}
}

func (s *sharedQueue) PostRecv(first *work.RecvWR, count int) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.post(unsafe.Slice(first, count))
}
