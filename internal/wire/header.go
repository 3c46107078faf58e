// Package wire reads and writes what RPC-over-RDMA version 1 puts on the wire:
// the transport header of RFC 8166 and the private data of RFC 8797.
package wire

import (
	"encoding/binary"
	"errors"
	"slices"
)

// Version is the only version of the transport.
const Version = 1

// Sizes on the wire.
const (
	word = 4
	// FixedLen is the part that every version shares (RFC 8166, section 4.2).
	FixedLen = 4 * word
	// MinLen is a header with three empty lists.
	MinLen = FixedLen + 3*word
	// SegmentLen is one plain segment.
	SegmentLen = 4 * word
	// ReadLen is what one entry adds to the Read list.
	ReadLen = 2*word + SegmentLen
	// WriteLen is what a Write chunk of one segment adds to the Write list.
	WriteLen = 2*word + SegmentLen
	// ReplyLen is what a Reply chunk of one segment adds.
	ReplyLen = word + SegmentLen
)

// Limits on a header that is parsed. RFC 8267, section 6.4.2, asks for one
// Write chunk and 16 segments in each chunk.
const (
	MaxWriteChunks = 32
	MaxSegments    = 512
)

// Type is rdma_proc (RFC 8166, section 4.2.4).
type Type uint32

// The types. Padded and Done are reserved.
const (
	Message Type = iota
	NoMessage
	Padded
	Done
	Error
)

// ErrorCode is rdma_err (RFC 8166, section 4.5).
type ErrorCode uint32

// The codes.
const (
	ErrVers  ErrorCode = 1
	ErrChunk ErrorCode = 2
)

// The failures of [Header.Parse]. With any but ErrShort, the fixed fields are set.
var (
	ErrShort     = errors.New("the message is shorter than a transport header")
	ErrVersion   = errors.New("the transport version is not 1")
	ErrType      = errors.New("the message type is reserved or unknown")
	ErrMalformed = errors.New("the transport header is malformed")
	ErrLimit     = errors.New("the transport header has too many chunks or segments")
)

// Segment is a run of the requester's memory.
type Segment struct {
	Key, Len uint32
	Offset   uint64
}

// ReadSegment is a part of the Read chunk that belongs at Position.
type ReadSegment struct {
	Position uint32
	Segment
}

// Chunk is a Write chunk or a Reply chunk.
type Chunk []Segment

// Size returns the sum of the segments' lengths.
func (c Chunk) Size() int64 {
	var size int64
	for _, s := range c {
		size += int64(s.Len)
	}
	return size
}

// Header is a transport header. Parsing into a used one reuses its memory.
type Header struct {
	XID, Version, Credits uint32
	Type                  Type

	Reads    []ReadSegment
	Writes   []Chunk
	Reply    Chunk
	HasReply bool // a Reply chunk may have no segment

	// Code is set if Type is Error. Low and High are set with ErrVers.
	Code      ErrorCode
	Low, High uint32
}

// HasChunks tells whether any of the three lists is present.
func (h *Header) HasChunks() bool { return len(h.Reads)|len(h.Writes) != 0 || h.HasReply }

// ClearChunks empties the three lists.
func (h *Header) ClearChunks() {
	h.Reads, h.Writes, h.Reply, h.HasReply = h.Reads[:0], h.Writes[:0], h.Reply[:0], false
}

// Take makes h the call's header that from is, and leaves from the old memory of
// h's lists.
func (h *Header) Take(from *Header) {
	h.XID, h.Version, h.Credits, h.Type, h.HasReply = from.XID, from.Version, from.Credits, from.Type, from.HasReply
	h.Reads, from.Reads = from.Reads, h.Reads
	h.Writes, from.Writes = from.Writes, h.Writes
	h.Reply, from.Reply = from.Reply, h.Reply
}

// AddWrite appends an empty Write chunk and returns it.
func (h *Header) AddWrite() *Chunk {
	n := len(h.Writes)
	h.Writes = slices.Grow(h.Writes, 1)[:n+1]
	h.Writes[n] = h.Writes[n][:0]
	return &h.Writes[n]
}

// Len returns the size on the wire of a Message or NoMessage header.
func (h *Header) Len() int {
	n := MinLen + len(h.Reads)*ReadLen
	for _, chunk := range h.Writes {
		n += 2*word + len(chunk)*SegmentLen
	}
	if h.HasReply {
		n += word + len(h.Reply)*SegmentLen
	}
	return n
}

// Append appends h. It spells out the lists that [isOneWrite] knows.
func (h *Header) Append(dst []byte) []byte {
	const size = FixedLen + oneWriteLen
	if len(h.Writes) != 1 || len(h.Writes[0]) != 1 || len(h.Reads) > 0 || h.HasReply || h.Type == Error || cap(dst)-len(dst) < size {
		return h.appendAny(dst)
	}
	dst = dst[:len(dst)+size]
	b, s := (*[size]byte)(dst[len(dst)-size:]), &h.Writes[0][0]
	putPair(b[:], h.XID, h.Version)
	putPair(b[2*word:], h.Credits, uint32(h.Type))
	putPair(b[FixedLen:], absent, present)
	binary.BigEndian.PutUint32(b[FixedLen+2*word:], 1)
	putPair(b[FixedLen+3*word:], s.Key, s.Len)
	binary.BigEndian.PutUint64(b[FixedLen+5*word:], s.Offset)
	putPair(b[FixedLen+7*word:], absent, absent)
	return dst
}

func putPair(dst []byte, first, second uint32) {
	binary.BigEndian.PutUint64(dst, uint64(first)<<32|uint64(second))
}

func appendPair(dst []byte, first, second uint32) []byte {
	return binary.BigEndian.AppendUint64(dst, uint64(first)<<32|uint64(second))
}

func appendSegment(dst []byte, s Segment) []byte {
	return binary.BigEndian.AppendUint64(appendPair(dst, s.Key, s.Len), s.Offset)
}

func appendChunk(dst []byte, chunk Chunk) []byte {
	dst = appendPair(dst, present, uint32(len(chunk)))
	for _, s := range chunk {
		dst = appendSegment(dst, s)
	}
	return dst
}

// The markers of XDR optional data.
const (
	absent  = 0
	present = 1
)

// BeginPlain begins a Message that has no chunks in space, which has room for a header.
func BeginPlain(space []byte, xid, credits uint32) []byte {
	b := (*[MinLen]byte)(space[:MinLen])
	putPair(b[:], xid, Version)
	putPair(b[2*word:], credits, uint32(Message))
	*(*[noChunksLen]byte)(b[FixedLen:]) = [noChunksLen]byte{}
	return space[:MinLen]
}

func (h *Header) appendAny(dst []byte) []byte {
	dst = appendPair(appendPair(dst, h.XID, h.Version), h.Credits, uint32(h.Type))
	if h.Type == Error {
		if dst = binary.BigEndian.AppendUint32(dst, uint32(h.Code)); h.Code == ErrVers {
			dst = appendPair(dst, h.Low, h.High)
		}
		return dst
	}
	for _, read := range h.Reads {
		dst = appendSegment(appendPair(dst, present, read.Position), read.Segment)
	}
	dst = binary.BigEndian.AppendUint32(dst, absent)
	for _, chunk := range h.Writes {
		dst = appendChunk(dst, chunk)
	}
	if dst = binary.BigEndian.AppendUint32(dst, absent); h.HasReply {
		return appendChunk(dst, h.Reply)
	}
	return binary.BigEndian.AppendUint32(dst, absent)
}
