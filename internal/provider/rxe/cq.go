package rxe

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

type completionQueue struct {
	gate provider.Gate
	ring
	context    *context
	lastSender *queuePair // saves most look-ups

	// The queue pairs whose entries the owner is to drop before it next polls.
	hasGone atomic.Bool
	goneMu  sync.Mutex
	gone    []uint32
}

func (c *context) CreateCQ(depth int, create provider.CQCommand) (provider.CQ, error) {
	var response abi.RxeCreateCqResp
	if err := create(depth, nil, abi.Bytes(&response)); err != nil {
		return nil, err
	}
	ring, err := c.mapRing(response.Mi, unsafe.Sizeof(abi.IbUverbsWc{}))
	if err != nil {
		return nil, err
	}
	return &completionQueue{ring: ring, context: c}, nil
}

func (cq *completionQueue) Gate() *provider.Gate { return &cq.gate }
func (cq *completionQueue) Depth() int           { return cq.capacity() }
func (*completionQueue) Arm(bool) bool           { return false }
func (*completionQueue) Notified()               {}
func (cq *completionQueue) Release() error       { return cq.mapping.Release() }

// entry returns the completion that is n places from the oldest.
func (cq *completionQueue) entry(n int) *abi.IbUverbsWc {
	return (*abi.IbUverbsWc)(cq.slot(cq.next + uint32(n)))
}

func (cq *completionQueue) Poll(first *work.Completion, room int) (int, error) {
	into := unsafe.Slice(first, room)
	if err := cq.gate.Err(); err != nil {
		return 0, err
	}
	if cq.hasGone.Load() {
		cq.dropGone()
	}
	n := min(cq.filled(), len(into))
	if n == 0 {
		return 0, nil
	}
	for i := range into[:n] {
		decode(&into[i], cq.entry(i))
		if into[i].Status != work.Success {
			cq.noteFailure(&into[i])
		} else if cq.entry(i).Opcode&wcRecv == 0 {
			cq.confirm(&into[i])
		} else if into[i].Flags&work.WithInvalidate != 0 {
			_ = cq.context.invalidate(into[i].Imm) // the window may have been closed since
		}
	}
	cq.consume(n)
	if err := cq.gate.Err(); err != nil {
		return 0, err
	}
	sys.RaceAcquire()
	return n, nil
}

// The kernel's ib_wc_opcode for receives, which the UAPI headers leave out.
const (
	wcRecv         = 1 << 7
	wcRecvWriteImm = wcRecv + 1
)

var completedOps = [256]work.Opcode{
	abi.IB_UVERBS_WC_SEND:       work.OpSend,
	abi.IB_UVERBS_WC_RDMA_WRITE: work.OpWrite,
	abi.IB_UVERBS_WC_RDMA_READ:  work.OpRead,
	abi.IB_UVERBS_WC_COMP_SWAP:  work.OpCompareSwap,
	abi.IB_UVERBS_WC_FETCH_ADD:  work.OpFetchAdd,
	abi.IB_UVERBS_WC_BIND_MW:    work.OpBind,
	abi.IB_UVERBS_WC_LOCAL_INV:  work.OpLocalInvalidate,
	wcRecv:                      work.OpRecv,
	wcRecvWriteImm:              work.OpRecvWriteImm,
}

func decode(c *work.Completion, entry *abi.IbUverbsWc) {
	*c = work.Completion{
		ID: entry.WrId, Len: entry.ByteLen, QPNum: entry.QpNum,
		Status: work.Status(entry.Status), Op: completedOps[uint8(entry.Opcode)],
	}
	if entry.Opcode&wcRecv == 0 {
		return
	}
	// rxe claims a routing header for every receive; only a datagram has one.
	c.Flags = work.CompletionFlags(entry.WcFlags) & (work.WithImm | work.WithInvalidate)
	if c.SourceQP = entry.SrcQp; c.SourceQP != 0 {
		c.Flags |= work.WithGRH
	}
	if c.Imm = entry.Ex; c.Flags&work.WithImm != 0 {
		c.Imm = bits.ReverseBytes32(c.Imm)
	}
}

// forget has the owner drop a queue pair's entries, as a card's provider must.
func (cq *completionQueue) forget(qpNum uint32) {
	cq.goneMu.Lock()
	defer cq.goneMu.Unlock()
	cq.gone = append(cq.gone, qpNum)
	cq.hasGone.Store(true)
}

// dropGone moves the entries that stay towards the producer, over the others.
func (cq *completionQueue) dropGone() {
	cq.goneMu.Lock()
	defer cq.goneMu.Unlock()
	slices.Sort(cq.gone)
	dropped := 0
	for i := cq.filled() - 1; i >= 0; i-- {
		if _, gone := slices.BinarySearch(cq.gone, cq.entry(i).QpNum); gone {
			dropped++
		} else {
			*cq.entry(i + dropped) = *cq.entry(i)
		}
	}
	cq.consume(dropped)
	cq.gone, cq.lastSender = cq.gone[:0], nil
	cq.hasGone.Store(false)
}
