package connectx

import (
	"encoding/binary"
	"math/bits"
	"sync/atomic"
	"unsafe"
)

// The layouts that a ConnectX reads and writes, after include/linux/mlx5/qp.h
// and device.h. All of it is big-endian.
var be = binary.BigEndian

// Send queue entries.
const (
	blockSize   = 64
	segmentSize = 16

	ctrlIndex    = 1 // 16 bits
	ctrlOpcode   = 3
	ctrlQPNumber = 4 // 24 bits, then the segment count
	ctrlSegments = 7
	ctrlFlags    = 11
	ctrlGeneral  = 12 // immediate data, or a key

	segmentCountMask = 0x3f

	flagSolicited = 0x02
	flagSignal    = 0x08
	fenceMask     = 0xe0
	fenceSmall    = 0x20

	wqeNop            = 0x00
	wqeSendInvalidate = 0x01
	wqeWrite          = 0x08
	wqeWriteImm       = 0x09
	wqeSend           = 0x0a
	wqeSendImm        = 0x0b
	wqeRead           = 0x10
	wqeCompareSwap    = 0x11
	wqeFetchAdd       = 0x12
	wqeUMR            = 0x25

	remoteKeyOffset = 8
	compareOffset   = 8
	atomicSize      = 8

	dataKey     = 4
	dataAddress = 8
	inlineFlag  = 1 << 31
	inlineData  = 4
	// terminatorKey ends a receive list that is shorter than its entry.
	terminatorKey = 0x100

	srqNextIndex = 2
)

// Completion queue entries.
const (
	cqeSize = 64

	cqeSourceLID = 22
	cqeSource    = 24
	cqeUserIndex = 32
	cqeImmediate = 36
	cqeByteCount = 44
	cqeTimestamp = 48
	cqeSyndrome  = 55
	cqeQPNumber  = 56
	cqeCounter   = 60 // shares a word with op_own
	cqeOpOwn     = 63

	cqeRequester      = 0
	cqeWriteImm       = 1
	cqeSend           = 2
	cqeSendImm        = 3
	cqeSendInvalidate = 4
	cqeResize         = 5
	cqeRequesterError = 13
	cqeResponderError = 14
	cqeInvalid        = 15

	cqeOwner     = 0x01
	cqeSolicited = 0x02
	cqeScatter32 = 0x04
	cqeScatter64 = 0x08

	sourceLevelShift = 24
	sourceHasGRH     = 1 << 28
)

// Doorbell records and user access regions.
const (
	RecordSize     = 8
	recordReceive  = 0
	recordSend     = 4
	recordConsumer = 0
	recordArm      = 4
	CacheLine      = 64

	armSolicited     = 1 << 24
	armSequenceShift = 28
	armSequenceMask  = 3

	doorbellSize  = 8
	UARSize       = 4096
	UARArm        = 0x20
	UARBlueFlame  = 0x800
	BlueFlameSize = 512
	BlueFlameHalf = BlueFlameSize / 2

	mask24 = 1<<24 - 1
)

// syndrome is why the adapter failed a request. Zero is success.
type syndrome uint8

const (
	succeeded            syndrome = 0x00
	localLength          syndrome = 0x01
	localOperation       syndrome = 0x02
	localProtection      syndrome = 0x04
	flushed              syndrome = 0x05
	bindFailed           syndrome = 0x06
	remoteInvalidRequest syndrome = 0x12
	remoteAccess         syndrome = 0x13
	remoteOperation      syndrome = 0x14
	retriesExceeded      syndrome = 0x15
	rnrRetriesExceeded   syndrome = 0x16

	// notYet never reaches a completion: the request is to be tried again.
	notYet syndrome = 0xff
)

// loadWord reads a word that software may be writing. Like the adapter's own
// reads, it is ordered before the reads of what the word publishes.
func loadWord(b []byte, offset int) uint32 {
	return bits.ReverseBytes32(atomic.LoadUint32((*uint32)(unsafe.Pointer(&b[offset]))))
}

// storeWord publishes all earlier writes with one word.
func storeWord(b []byte, offset int, value uint32) {
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&b[offset])), bits.ReverseBytes32(value))
}

func isPowerOfTwo(n int) bool { return n > 0 && n&(n-1) == 0 }
