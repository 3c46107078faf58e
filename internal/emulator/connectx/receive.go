package connectx

import "github.com/verbena-rdma/verbena/internal/sys"

// receiveRing is the adapter's place in a receive queue, private or shared.
type receiveRing struct {
	QueueMemory
	entries  int
	stride   int
	posted   uint16 // the doorbell record, as last read
	consumed uint16
}

func validStride(stride int) bool {
	return isPowerOfTwo(stride) && stride >= segmentSize && stride <= MaxReceiveEntry
}

// available returns how many receives wait in the ring for q.
func (r *receiveRing) available(q *QP) int {
	if r.entries > 0 && r.posted == r.consumed {
		r.readRecord(q)
	}
	return int(r.posted - r.consumed)
}

func (r *receiveRing) readRecord(q *QP) {
	r.posted = uint16(loadWord(r.Record, recordReceive))
	sys.RaceAcquire()
	if waiting := int(r.posted - r.consumed); waiting > r.entries {
		q.violate(QueueOverrun, "%d receives are outstanding in a queue of %d", waiting, r.entries)
		r.posted = r.consumed
	}
}

// consume copies the entry at an index out of the ring, for q.
func (r *receiveRing) consume(q *QP, index uint16) []byte {
	entry := q.adapter.fabric.scratch.receive[:r.stride]
	r.Ring.read(entry, int(index)&(r.entries-1)*r.stride)
	r.consumed++
	q.counts.ReceiveEntryBytes += uint64(r.stride)
	return entry
}

// receive is an entry that a message uses up.
type receive struct {
	counter  uint16
	segments []byte
	domain   uint32 // of their keys
}

func (q *QP) hasReceive() bool {
	if q.srq != nil {
		return q.srq.available(q) > 0
	}
	return q.rq.available(q) > 0
}

func (q *QP) takeReceive() receive {
	if q.srq != nil {
		return q.srq.take(q)
	}
	counter := q.rq.consumed
	return receive{counter, q.rq.consume(q, counter), q.context.Domain}
}

// flushReceive leaves a shared queue's receives to its other users.
func (q *QP) flushReceive() bool {
	if q.srq != nil || !q.hasReceive() {
		return false
	}
	if faults := &q.adapter.fabric.faults; faults.Active() {
		q.receipts.absorb(faults.Decide(Work{Op: OpReceive, QP: q.num, Flushed: true}))
	}
	q.receipts.report(q, &completion{kind: cqeResponderError, syndrome: flushed, counter: q.takeReceive().counter})
	return true
}

// arrival is a message that needs a receive.
type arrival struct {
	pieces [][]byte
	length int
	target [][]byte // where a Write with immediate data goes

	// These describe a datagram, as a completion words it.
	source       uint32
	sourceLID    uint16
	partitionKey uint16
}

// deliver completes a receive of q, and returns the answer that the sender gets.
func (q *QP) deliver(sender *QP, r *request, message *arrival) syndrome {
	if !q.hasReceive() {
		if sender.sq.stall.reason != rnrRetriesExceeded {
			sender.violate(ReceiverNotReady, "QP %#x has no receive for %d bytes", q.num, message.length)
		}
		return notYet
	}
	fault := NoFault
	if faults := &q.adapter.fabric.faults; faults.Active() {
		work := r.describe(sender)
		work.Op, work.QP, work.Peer = OpReceive, q.num, sender.num
		fault = q.receipts.absorb(faults.Decide(work))
	}
	if fault == Drop {
		return succeeded
	}

	entry := completion{
		solicited: r.solicited(), length: uint32(message.length),
		source: message.source, sourceLID: message.sourceLID, immediate: uint32(message.partitionKey),
	}
	into := q.takeReceive()
	var answer syndrome
	switch fault {
	case Flush:
		entry.syndrome, answer = flushed, retriesExceeded
	case Fail:
		entry.syndrome, answer = localProtection, remoteOperation
	default:
		entry.syndrome, answer = q.accept(r, message, into, &entry)
		if fault == FlushApplied && answer == succeeded {
			entry.syndrome = flushed
		}
	}
	if entry.syndrome != succeeded {
		entry = completion{kind: cqeResponderError, syndrome: entry.syndrome}
		q.fail()
	}
	entry.counter = into.counter
	q.receipts.report(q, &entry)
	return answer
}

// accept places a message and fills in its completion. It returns how the
// receive ends, and how the send does.
func (q *QP) accept(r *request, message *arrival, into receive, entry *completion) (own, answer syndrome) {
	if r.opcode == wqeWriteImm {
		copyPieces(message.target, message.pieces)
		entry.kind, entry.immediate = cqeWriteImm, r.general
		return succeeded, succeeded
	}
	if own, answer = q.findRoom(into, message.length); own != succeeded {
		return own, answer
	}
	scratch := &q.adapter.fabric.scratch
	if q.scatterReceives && message.length <= q.receipts.cq.scatterLimit() {
		entry.payload = scratch.small[:message.length]
		scratch.scatter = append(scratch.scatter[:0], entry.payload)
	}
	copyPieces(scratch.scatter, message.pieces)

	switch r.opcode {
	case wqeSend:
		entry.kind = cqeSend
	case wqeSendImm:
		entry.kind, entry.immediate = cqeSendImm, r.general
	case wqeSendInvalidate:
		if !q.revokeForPeer(r.general) {
			return localOperation, remoteInvalidRequest
		}
		entry.kind, entry.immediate = cqeSendInvalidate, r.general
	}
	return succeeded, succeeded
}

// findRoom resolves as many of a receive's segments as a message needs, into
// the scratch list. On a strict queue pair, the last of them must be valid to its end.
func (q *QP) findRoom(into receive, length int) (own, answer syndrome) {
	scratch := &q.adapter.fabric.scratch
	scratch.scatter = scratch.scatter[:0]
	for room, segments := 0, into.segments; room < length; segments = segments[segmentSize:] {
		if len(segments) < segmentSize || be.Uint32(segments[dataKey:]) == terminatorKey {
			q.violate(BadLength, "a message of %d bytes for a receive of %d", length, room)
			return localLength, remoteInvalidRequest
		}
		size := segmentLength(segments)
		if !q.strict {
			size = min(size, length-room)
		}
		var ok bool
		if scratch.scatter, ok = q.appendLocal(scratch.scatter, into.domain, segments, size, LocalWrite); !ok {
			return localProtection, remoteOperation
		}
		room += size
	}
	return succeeded, succeeded
}
