package mlx5

import (
	"math/bits"
	"unsafe"

	"github.com/verbena-rdma/verbena/uverbs/work"
)

// A send queue is a ring of blocks. A work queue entry (WQE) begins on a block
// and is a run of segments, which may wrap around the ring's end.
const (
	blockSize        = 64
	segmentSize      = 16
	segmentsPerBlock = blockSize / segmentSize

	// max24 bounds queue numbers, user indexes and a CQ's consumer index.
	max24 = 1<<24 - 1
)

// A queue's doorbell record is two 32-bit words.
const (
	recordSize = 8

	recordRecvCount  = 0 // requests, 16 bits; also an SRQ's
	recordSendBlocks = 4 // blocks, not requests, 16 bits
	recordConsumer   = 0 // a CQ's entries, 24 bits
	recordArm        = 4
)

// segment is 16 bytes that the adapter reads. This file assumes a
// little-endian host, as both architectures with a doorbell routine are.
type segment [2]uint64

// block is the unit of a send queue.
type block [segmentsPerBlock]segment

// set stores two big-endian words.
func (s *segment) set(first, second uint64) {
	s[0], s[1] = bits.ReverseBytes64(first), bits.ReverseBytes64(second)
}

// setData makes s name a buffer. The length must not be 0, which the adapter
// takes for 2 GiB.
func (s *segment) setData(sge *work.SGE) {
	// Length and key lie side by side, so in this order one load fetches both.
	s.set(bits.RotateLeft64(join(sge.LKey, sge.Len), 32), sge.Addr)
}

// join makes one big-endian word of two fields.
func join(first, second uint32) uint64 { return uint64(first)<<32 | uint64(second) }

func load32(base unsafe.Pointer, offset uintptr) uint32 {
	return bits.ReverseBytes32(*(*uint32)(unsafe.Add(base, offset)))
}

func load16(base unsafe.Pointer, offset uintptr) uint16 {
	return bits.ReverseBytes16(*(*uint16)(unsafe.Add(base, offset)))
}

func load8(base unsafe.Pointer, offset uintptr) uint8 { return *(*uint8)(unsafe.Add(base, offset)) }

// table is a Go array whose length is a power of two, indexed by a counter
// that wraps. The mask stands in for a bounds check.
type table[T any] struct {
	first *T
	mask  int
}

func newTable[T any](length int) table[T] {
	return table[T]{first: &make([]T, length)[0], mask: length - 1}
}

func (t *table[T]) at(counter uint16) *T { return nth(t.first, int(counter)&t.mask) }

// nth is an element of the array that begins at first. It checks no bounds.
func nth[T any](first *T, i int) *T {
	return (*T)(unsafe.Add(unsafe.Pointer(first), uintptr(i)*unsafe.Sizeof(*first)))
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// powerOfTwo returns the smallest that is at least n, and at least 1.
func powerOfTwo(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }
