package rxe

import (
	"math/bits"
	"runtime"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

const (
	sendSize = unsafe.Sizeof(abi.RxeSendWqe{})
	// sendInline is the kernel's IB_SEND_INLINE. The flags below it are work's.
	sendInline = 1 << 3
)

// The kernel trusts the opcode in a slot, and some of its own are dangerous
// there. Only these can be written.
var postedOps = [...]uint32{
	work.OpSend:            abi.IB_UVERBS_WR_SEND,
	work.OpSendImm:         abi.IB_UVERBS_WR_SEND_WITH_IMM,
	work.OpSendInvalidate:  abi.IB_UVERBS_WR_SEND_WITH_INV,
	work.OpWrite:           abi.IB_UVERBS_WR_RDMA_WRITE,
	work.OpWriteImm:        abi.IB_UVERBS_WR_RDMA_WRITE_WITH_IMM,
	work.OpRead:            abi.IB_UVERBS_WR_RDMA_READ,
	work.OpCompareSwap:     abi.IB_UVERBS_WR_ATOMIC_CMP_AND_SWP,
	work.OpFetchAdd:        abi.IB_UVERBS_WR_ATOMIC_FETCH_AND_ADD,
	work.OpBind:            abi.IB_UVERBS_WR_BIND_MW,
	work.OpLocalInvalidate: abi.IB_UVERBS_WR_LOCAL_INV,
}

func (qp *queuePair) PostSend(first *work.SendWR, count int) (n int, err error) {
	requests := unsafe.Slice(first, count)
	if err := qp.sendGate.Err(); err != nil {
		return 0, err
	}
	for room := qp.sendRoom(); n < len(requests); n++ {
		wr := &requests[n]
		if err = provider.CheckSend(wr, qp.spec.Transport, &qp.spec.Caps); err != nil {
			break
		}
		if n == room {
			err = provider.ErrQueueFull
			break
		}
		if err = qp.encode((*abi.RxeSendWqe)(qp.send.slot(qp.send.next+uint32(n))), wr); err != nil {
			break
		}
	}
	if n > 0 {
		qp.send.produce(n)
		if failure := qp.spec.Kernel.Doorbell(); failure != nil {
			return n, failure
		}
	}
	runtime.KeepAlive(qp)
	return n, err
}

func (qp *queuePair) encode(wqe *abi.RxeSendWqe, wr *work.SendWR) error {
	*wqe = abi.RxeSendWqe{}
	header := &wqe.Wr
	header.WrId, header.Opcode, header.SendFlags = wr.ID, postedOps[wr.Op], uint32(wr.Flags)
	switch wr.Op {
	case work.OpSendImm:
		header.Ex = bits.ReverseBytes32(wr.Imm)
	case work.OpSendInvalidate, work.OpLocalInvalidate:
		if qp.spec.Transport != provider.RC {
			return provider.Invalid("rxe runs %v only on RC queue pairs", wr.Op)
		}
		if header.Ex = wr.RKey; wr.Op == work.OpLocalInvalidate {
			return qp.context.invalidate(wr.RKey)
		}
	case work.OpWrite, work.OpWriteImm, work.OpRead:
		header.Ex = bits.ReverseBytes32(wr.Imm)
		*header.Wr.Rdma() = abi.RxeSendWrWrRdma{RemoteAddr: wr.RemoteAddr, Rkey: wr.RKey}
		wqe.Iova = wr.RemoteAddr
	case work.OpCompareSwap:
		*header.Wr.Atomic() = abi.RxeSendWrWrAtomic{RemoteAddr: wr.RemoteAddr, Rkey: wr.RKey, CompareAdd: wr.Compare, Swap: wr.Operand}
		wqe.Iova = wr.RemoteAddr
	case work.OpFetchAdd:
		*header.Wr.Atomic() = abi.RxeSendWrWrAtomic{RemoteAddr: wr.RemoteAddr, Rkey: wr.RKey, CompareAdd: wr.Operand}
		wqe.Iova = wr.RemoteAddr
	case work.OpBind:
		*header.Wr.Mw() = abi.RxeSendWrWrMw{
			Addr: wr.Bind.Range.Addr, Length: uint64(wr.Bind.Range.Len), MrLkey: wr.Bind.Range.LKey,
			MwRkey: wr.RKey, Rkey: wr.Bind.NewKey, Access: uint32(wr.Bind.Access),
		}
		qp.context.bind(qp, wr.Bind.NewKey)
		return nil
	}
	putPayload(wqe, wr)
	if qp.spec.Transport == provider.UD {
		return qp.address(wqe, wr.To)
	}
	return nil
}

func putPayload(wqe *abi.RxeSendWqe, wr *work.SendWR) {
	dma := &wqe.Dma
	if len(wr.Inline) != 0 {
		wqe.Wr.SendFlags |= sendInline
		dma.Length = uint32(copy(unsafe.Slice((*byte)(after(dma)), len(wr.Inline)), wr.Inline))
		dma.Resid = dma.Length
	} else {
		putSGEs(dma, wr.SGEs)
	}
}

func (qp *queuePair) address(wqe *abi.RxeSendWqe, to *work.Destination) error {
	ah, ok := to.Path.(*addressHandle)
	if !ok || ah.context != qp.context {
		return provider.ErrForeignPath
	}
	if err := provider.CheckDatagram(uint64(wqe.Dma.Length), ah.mtu); err != nil {
		return err
	}
	ud := wqe.Wr.Wr.Ud()
	ud.RemoteQpn, ud.RemoteQkey, ud.AhNum = to.QPNum, to.QKey, ah.number
	return ah.gate.Err()
}
