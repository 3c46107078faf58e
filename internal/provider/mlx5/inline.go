package mlx5

import (
	"math/bits"
	"unsafe"
)

// Inline data follows a word that holds its length and inlineMark.
const (
	inlineHeader = 4
	inlineMark   = 1 << 31
)

// writeInline copies data to an offset in the ring, and returns the size of
// the segments that it takes.
//
// Unlike copy, it stores only aligned words. Those never straddle the ring's
// end, and the doorbell's loads get them from the store buffer with no stall.
func (s *sendQueue) writeInline(offset uintptr, data []byte) (size uintptr) {
	const wordSize = 8
	// Positions count from the header's start.
	end := inlineHeader + uintptr(len(data))
	source := func(position uintptr) unsafe.Pointer {
		return unsafe.Add(unsafe.Pointer(unsafe.SliceData(data)), position-inlineHeader)
	}
	ring, mask := s.bell.source, s.bell.mask
	target := func(position uintptr) unsafe.Pointer { return unsafe.Add(ring, (offset+position)&mask) }
	header := bits.ReverseBytes32(uint32(len(data)) | inlineMark)
	first := (*segment)(target(0))
	if end < segmentSize {
		*(*uint32)(unsafe.Pointer(first)) = header
		for i, b := range data {
			*(*byte)(unsafe.Add(unsafe.Pointer(first), inlineHeader+i)) = b
		}
		return segmentSize
	}
	first[0] = uint64(header) | uint64(*(*uint32)(source(inlineHeader)))<<32
	first[1] = *(*uint64)(source(wordSize))
	position := uintptr(segmentSize)
	for ; position+segmentSize <= end; position += segmentSize {
		*(*segment)(target(position)) = *(*segment)(source(position))
	}
	if position+wordSize <= end {
		*(*uint64)(target(position)) = *(*uint64)(source(position))
		position += wordSize
	}
	if rest := (end - position) * 8; rest != 0 {
		word := (*uint64)(target(position))
		*word = *word>>(rest%64)<<(rest%64) | *(*uint64)(source(end - wordSize))>>(-rest%64)
	}
	return (end + segmentSize - 1) &^ (segmentSize - 1)
}
