package mlx5

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/uverbs/work"
)

// The fields of a completion queue entry.
const (
	cqePathBits     = 17
	cqeSourceLID    = 22
	cqeSource       = 24 // GRH bits, SL and the sender's queue pair
	cqeUserIndex    = 32
	cqeImm          = 36
	cqeByteCount    = 44
	cqeTimestamp    = 48
	cqeVendorError  = 54
	cqeSyndrome     = 55
	cqeQP           = 56
	cqeCounter      = 60
	cqeKindAndOwner = 63
	cqeSize         = 64
)

// ownerBit is in an entry's last word.
const ownerBit = 1 << 24

// The kinds of entry.
const (
	cqeSent           = 0
	cqeWriteImm       = 1
	cqeRecv           = 2
	cqeRecvImm        = 3
	cqeRecvInvalidate = 4
	cqeSendError      = 13
	cqeRecvError      = 14
	cqeInvalid        = 15
)

func isReceive(kind uint32) bool { return kind != cqeSent && kind != cqeSendError }

func (c *CQ) entry(index uint32) unsafe.Pointer {
	return unsafe.Add(c.ring, uintptr(index&c.mask)*cqeSize)
}

// lastWord loads the counter, the kind and the owner bit, which the adapter
// writes last. The load is atomic so that it stays inside a polling loop.
func lastWord(entry unsafe.Pointer) uint32 {
	return atomic.LoadUint32((*uint32)(unsafe.Add(entry, cqeCounter)))
}

func kindOf(last uint32) uint32    { return last >> 28 }
func counterOf(last uint32) uint16 { return bits.ReverseBytes16(uint16(last)) }

// isWritten tells whether an entry is of the lap that index is on. The owner
// bit changes with each lap.
func (c *CQ) isWritten(last, index uint32) bool {
	return kindOf(last) != cqeInvalid && (last^index*c.toOwnerBit)&ownerBit == 0
}

// receipt is how one kind of successful receive is reported.
type receipt struct {
	op      work.Opcode
	flags   work.CompletionFlags
	immMask uint32
}

var receipts = [cqeInvalid + 1]receipt{
	cqeWriteImm:       {work.OpRecvWriteImm, work.WithImm, whole},
	cqeRecv:           {work.OpRecv, 0, 0},
	cqeRecvImm:        {work.OpRecv, work.WithImm, whole},
	cqeRecvInvalidate: {work.OpRecv, work.WithInvalidate, whole},
}

var syndromes = map[uint8]work.Status{
	0x01: work.StatusLocalLength,
	0x02: work.StatusLocalQPOperation,
	0x04: work.StatusLocalProtection,
	0x05: work.StatusFlushed,
	0x06: work.StatusBind,
	0x10: work.StatusBadResponse,
	0x11: work.StatusLocalAccess,
	0x12: work.StatusRemoteInvalidRequest,
	0x13: work.StatusRemoteAccess,
	0x14: work.StatusRemoteOperation,
	0x15: work.StatusRetryExceeded,
	0x16: work.StatusRNRRetryExceeded,
	0x22: work.StatusRemoteAbort,
}

// decodeFailure leaves opcode and length alone: a failed entry has neither.
func decodeFailure(entry unsafe.Pointer, out *work.Completion) {
	status, known := syndromes[load8(entry, cqeSyndrome)]
	if !known {
		status = work.StatusGeneral
	}
	out.Status, out.VendorError = status, load8(entry, cqeVendorError)
}

func decodeReceipt(entry unsafe.Pointer, kind uint32, out *work.Completion) {
	r := &receipts[kind%(cqeInvalid+1)]
	out.Op, out.Flags = r.op, r.flags
	out.Len, out.Imm = load32(entry, cqeByteCount), load32(entry, cqeImm)&r.immMask
}

func decodeSender(entry unsafe.Pointer, out *work.Completion) {
	const slShift, slMask, grhBits = 24, 0xf, 3 << 28
	source := load32(entry, cqeSource)
	out.SourceQP, out.SL = source&max24, uint8(source>>slShift&slMask)
	out.SourceLID, out.PathBits = load16(entry, cqeSourceLID), load8(entry, cqePathBits)&pathBitsMask
	if source&grhBits != 0 {
		out.Flags |= work.WithGRH
	}
}
