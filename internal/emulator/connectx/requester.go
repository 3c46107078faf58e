package connectx

import "github.com/verbena-rdma/verbena/internal/sys"

// sendRing is the memory of a send queue, which starts at base.
type sendRing struct {
	QueueMemory
	base   int
	blocks uint16
}

func (s *sendRing) block(index uint16) *[blockSize]byte {
	return (*[blockSize]byte)(s.Ring.From(s.base + int(index&(s.blocks-1))*blockSize))
}

// fetch copies the entry at a block index out of the ring.
func (s *sendRing) fetch(index uint16, into *[MaxSendEntry]byte) []byte {
	*(*[blockSize]byte)(into[:]) = *s.block(index)
	size := max(entrySize(into[:]), segmentSize)
	for i := uint16(1); i < entryBlocks(size); i++ {
		*(*[blockSize]byte)(into[i*blockSize:]) = *s.block(index + i)
	}
	return into[:size]
}

// sendQueue is the adapter's place in a send ring. Indices count blocks.
type sendQueue struct {
	reporter
	sendRing

	published uint16 // the doorbell record, as last read
	next      uint16 // the entry to work on
	retired   uint16 // the end of the last entry that had a completion

	payload  []byte // fetched bytes that travel in the completion
	afterUMR bool
	reads    readsInFlight
	stall    stall

	// The entry at next is offered to the fault hooks once, however often it stalls.
	offered bool
	fault   Fault
}

// readSendRecord learns how much software has posted.
func (q *QP) readSendRecord() {
	s := &q.sq
	record := uint16(loadWord(s.Record, recordSend))
	if record == s.published || q.context.State == StateReset || s.blocks == 0 {
		return
	}
	sys.RaceAcquire()
	q.counts.SendEntryBytes += uint64(record-s.published) * blockSize
	s.published = record
	if q.context.State < StateRTS {
		q.violate(WrongState, "a send was posted in state %v", q.context.State)
	}
	outstanding := record - s.next
	if q.strict {
		outstanding = max(outstanding, record-s.retired)
	}
	if outstanding > s.blocks {
		q.violate(QueueOverrun, "%d blocks are outstanding in a send queue of %d", outstanding, s.blocks)
		s.next, s.retired = record, record
		q.fail()
	}
}

// advance does the next piece of q's work, and tells whether there was any.
func (q *QP) advance() bool {
	state := q.context.State
	if q.adapter.fabric.halted.Load() {
		return false
	}
	if state == StateError && q.flushReceive() {
		return true
	}
	if q.sq.next == q.sq.published || state < StateRTS {
		return false
	}
	r := &q.adapter.fabric.request
	switch problem := r.parse(q); {
	case state != StateRTS:
		q.flushSend(r)
	case problem != "":
		q.violate(MalformedEntry, "entry %d, opcode %#x: %s", q.sq.next, r.opcode, problem)
		q.finish(r, localOperation)
	default:
		q.sq.payload = nil
		result := q.attempt(r)
		if result == notYet {
			return false
		}
		q.finish(r, result)
	}
	return true
}

// attempt carries a request out, or does instead what a test asked for.
func (q *QP) attempt(r *request) syndrome {
	if q.transport == Ethernet {
		return succeeded
	}
	if r.opcode != wqeUMR && r.opcode != wqeNop {
		if result := q.gather(r, r.rest); result != succeeded {
			return result
		}
	}
	if faults := &q.adapter.fabric.faults; !q.sq.offered {
		q.sq.offered = true
		if q.checkFences(r); faults.Active() {
			q.sq.fault = q.sq.absorb(faults.Decide(r.describe(q)))
		}
	}
	switch q.sq.fault {
	case Hold:
		return notYet
	case Flush:
		return flushed
	case Fail:
		return r.injectedSyndrome()
	case Drop:
		return succeeded
	}
	result := q.execute(r)
	if result != notYet {
		q.counts.DataBytes += uint64(r.fetched)
	}
	if q.sq.fault == FlushApplied && result == succeeded {
		return flushed
	}
	return result
}

func (q *QP) execute(r *request) syndrome {
	switch {
	case r.opcode == wqeNop:
		return succeeded
	case r.opcode == wqeUMR:
		return q.modifyKey(r)
	case q.transport.sendsDatagrams():
		return q.sendDatagram(r)
	case r.isAtomic() && r.length != atomicSize:
		q.violate(BadAtomic, "a result buffer of %d bytes", r.length)
		return localLength
	}
	peer := q.reach()
	switch {
	case q.transport == Unreliable:
		if peer != nil {
			peer.respond(q, r)
		}
		return succeeded
	case peer == nil:
		return q.retry()
	}
	result := peer.respond(q, r)
	switch result {
	case notYet:
		return q.retryNotReady(peer)
	case succeeded:
		packets := max(r.length-1, 0)>>(7+q.context.MTU) + 1
		q.context.SendPSN = (q.context.SendPSN + uint32(packets)) & mask24
		peer.context.ReceivePSN = q.context.SendPSN
	}
	return result
}

// reach returns the queue pair that would answer q, or nil if none would.
func (q *QP) reach() *QP {
	if q.peer == nil || q.peer.destroyed {
		q.peer = q.adapter.fabric.qps[q.context.RemoteQP]
	}
	peer := q.peer
	if peer == nil || q.cut || peer.cut || peer.transport != q.transport || !peer.context.State.receives() ||
		!q.adapter.reaches(peer.adapter, &q.context.Path) {
		return nil
	}
	// Without these the responder takes the packets for strays, or its answers go astray.
	if theirs := &peer.context; q.transport == Reliable &&
		(theirs.RemoteQP != q.num || theirs.ReceivePSN != q.context.SendPSN || !peer.adapter.reaches(q.adapter, &theirs.Path)) {
		return nil
	}
	return peer
}

func (q *QP) flushSend(r *request) {
	if faults := &q.adapter.fabric.faults; faults.Active() {
		work := r.describe(q)
		work.Flushed = true
		q.sq.absorb(faults.Decide(work))
	}
	q.finish(r, flushed)
}

// finish retires the entry at the head of the send queue.
func (q *QP) finish(r *request, result syndrome) {
	s := &q.sq
	entry := completion{kind: cqeRequester, opcode: r.opcode, counter: s.next}
	s.next += r.blocks
	s.offered, s.fault, s.stall.reason = false, NoFault, succeeded
	switch {
	case result != succeeded:
		entry.kind, entry.syndrome = cqeRequesterError, result
		q.failSend(result)
	case !r.signalled():
		return
	case r.fetches():
		entry.length, entry.payload = uint32(r.length), s.payload
	}
	s.retired = s.next
	s.report(q, &entry)
}

// failSend stops all of a reliable queue pair, and only the sends of another.
func (q *QP) failSend(result syndrome) {
	switch {
	case q.context.State != StateRTS:
	case result != flushed && (q.transport == Unreliable || q.transport.sendsDatagrams()):
		q.context.State = StateSendError
	default:
		q.fail()
	}
}
