package sim

import "github.com/verbena-rdma/verbena/internal/sys"

// receiveRing is the adapter's view of a receive queue, private or shared.
type receiveRing struct {
	ring     []byte
	record   []byte
	entries  int
	stride   int
	posted   uint16 // the doorbell record, as last read
	consumed uint16
}

// available returns how many receives wait in the ring.
func (k *Kernel) available(q *qp, r *receiveRing) int {
	if r.entries == 0 {
		return 0
	}
	if r.posted == r.consumed {
		k.readReceiveRecord(q, r)
	}
	return int(r.posted - r.consumed)
}

func (k *Kernel) readReceiveRecord(q *qp, r *receiveRing) {
	r.posted = uint16(loadWord(r.record, recordReceive))
	sys.RaceAcquire()
	if waiting := int(r.posted - r.consumed); waiting > r.entries {
		k.violate(QueueOverrun, q.num, "%d receives are outstanding in a queue of %d", waiting, r.entries)
		r.consumed = r.posted
	}
}

func (r *receiveRing) entry(index uint16) []byte {
	return r.ring[int(index)&(r.entries-1)*r.stride:][:r.stride]
}

func (k *Kernel) hasReceive(q *qp) bool {
	if q.srq != nil {
		return k.available(q, &q.srq.receiveRing) > 0
	}
	return k.available(q, &q.rq) > 0
}

// takeReceive consumes a receive, and returns its counter, its data segments
// and the domain of their keys.
func (k *Kernel) takeReceive(q *qp) (counter uint16, segments []byte, domain *pd) {
	if q.srq != nil {
		counter, segments = k.takeShared(q, q.srq)
		return counter, segments, q.srq.pd
	}
	counter = q.rq.consumed
	q.rq.consumed++
	return counter, q.rq.entry(counter), q.pd
}

func (k *Kernel) flushReceive(q *qp) bool {
	if k.available(q, &q.rq) == 0 {
		return false
	}
	if k.faults.watchesWork() {
		q.receipts.absorb(k.faults.forWork(Work{Op: OpReceive, QP: q.num, Flushed: true}))
	}
	counter, _, _ := k.takeReceive(q)
	k.report(q, &q.receipts, &completion{kind: cqeResponderError, syndrome: flushed, counter: counter})
	return true
}

// arrival is a message that needs a receive.
type arrival struct {
	pieces [][]byte
	length int
	target []byte // where a Write with immediate data goes

	source    uint32 // the sender of a datagram, as a completion words it
	sourceLID uint16
}

// deliver completes a receive of peer, and returns the answer that q gets.
func (k *Kernel) deliver(q, peer *qp, r *request, message *arrival) syndrome {
	if !k.hasReceive(peer) {
		if q.sq.stall.reason != rnrRetriesExceeded {
			k.violate(ReceiverNotReady, q.num, "QP %#x has no receive for %d bytes", peer.num, message.length)
		}
		return notYet
	}
	fault := NoFault
	if k.faults.watchesWork() {
		work := r.describe(q)
		work.Op, work.QP, work.Peer = OpReceive, peer.num, q.num
		fault = peer.receipts.absorb(k.faults.forWork(work))
	}
	if fault == Drop {
		return succeeded
	}

	entry := completion{
		solicited: r.solicited(), length: uint32(message.length),
		source: message.source, sourceLID: message.sourceLID,
	}
	counter, segments, domain := k.takeReceive(peer)
	var answer syndrome
	switch fault {
	case Flush:
		entry.syndrome, answer = flushed, retriesExceeded
	case Fail:
		entry.syndrome, answer = localProtection, remoteOperation
	default:
		entry.syndrome, answer = k.accept(peer, r, message, segments, domain, &entry)
		if fault == FlushApplied && answer == succeeded {
			entry.syndrome = flushed
		}
	}
	if entry.syndrome != succeeded {
		entry = completion{kind: cqeResponderError, syndrome: entry.syndrome}
		k.fail(peer)
	}
	entry.counter = counter
	k.report(peer, &peer.receipts, &entry)
	return answer
}

// accept places a message and fills in its completion. It returns how the
// receive ends, and how the send does.
func (k *Kernel) accept(peer *qp, r *request, message *arrival, segments []byte, domain *pd, entry *completion) (own, answer syndrome) {
	if r.opcode == wqeWriteImm {
		copyPieces([][]byte{message.target}, message.pieces)
		entry.kind, entry.immediate = cqeWriteImm, r.general
		return succeeded, succeeded
	}

	k.scatter = k.scatter[:0]
	for room := 0; room < message.length; segments = segments[segmentSize:] {
		if len(segments) < segmentSize || be.Uint32(segments[dataKey:]) == terminatorKey {
			k.violate(BadLength, peer.num, "a message of %d bytes for a receive of %d", message.length, room)
			return localLength, remoteInvalidRequest
		}
		buffer := k.localBuffer(peer, domain, segments, mayWriteLocally)
		if buffer == nil {
			return localProtection, remoteOperation
		}
		k.scatter = append(k.scatter, buffer)
		room += len(buffer)
	}
	if peer.scatterReceives && message.length <= peer.receipts.cq.scatterLimit() {
		entry.payload = k.small[:message.length]
		k.scatter = append(k.scatter[:0], entry.payload)
	}
	copyPieces(k.scatter, message.pieces)

	switch r.opcode {
	case wqeSend:
		entry.kind = cqeSend
	case wqeSendImm:
		entry.kind, entry.immediate = cqeSendImm, r.general
	case wqeSendInvalidate:
		if !k.invalidate(peer, r.general) {
			return localOperation, remoteInvalidRequest
		}
		entry.kind, entry.immediate = cqeSendInvalidate, r.general
	}
	return succeeded, succeeded
}
