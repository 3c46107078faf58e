package fakemlx5

import (
	"encoding/binary"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// Kind is that of a completion queue entry.
type Kind uint8

// The kinds.
const (
	Sent           Kind = 0
	RecvWriteImm   Kind = 1
	Recv           Kind = 2
	RecvImm        Kind = 3
	RecvInvalidate Kind = 4
	SendError      Kind = 13
	RecvError      Kind = 14
)

// Entry is a completion queue entry. [CQ.Produce] sets the fields that say
// which request it is for, and the rest are the caller's.
type Entry [EntrySize]byte

// The offsets of an entry's fields.
const (
	entryIndex       = 32
	EntryApplication = 40
	EntryByteCount   = 44
	EntryTimestamp   = 48
	EntryVendorError = 54
	EntrySyndrome    = 55
	EntryOpcode      = 56
	entryCounter     = 60
	entryKind        = 63
)

// Room is how many more entries the ring can take.
func (cq *CQ) Room() int { return int(cq.entries) - 1 - int((cq.Produced-cq.Record.Word(0))&noIndex) }

// Produce writes the completion of the request that has a counter.
func (cq *CQ) Produce(qp *QP, kind Kind, counter uint16, rest *Entry) {
	entry := (*Entry)(cq.Ring[cq.Produced&(cq.entries-1)*EntrySize:])
	*entry = *rest
	index := qp.recvIndex
	if kind == Sent || kind == SendError {
		index = qp.sendIndex
	}
	binary.BigEndian.PutUint32(entry[entryIndex:], uint32(rest[entryIndex])<<24|index)
	binary.BigEndian.PutUint32(entry[EntryOpcode:], uint32(rest[EntryOpcode])<<24|qp.Num)
	binary.BigEndian.PutUint16(entry[entryCounter:], counter)
	entry[entryKind] = uint8(kind)<<4 | uint8(cq.Produced/cq.entries%2)
	cq.Produced++
}

// Notify raises an event, which must be read before the next.
func (cq *CQ) Notify() {
	cq.events++
	cq.channel.events <- abi.Bytes(&cq.cookie)
}
