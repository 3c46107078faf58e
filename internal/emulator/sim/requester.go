package sim

import (
	"github.com/verbena-rdma/verbena/internal/sys"
)

// sendQueue is the adapter's view of a send ring. Indices count blocks.
type sendQueue struct {
	reporter
	ring   []byte
	blocks uint16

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
func (k *Kernel) readSendRecord(q *qp) {
	s := &q.sq
	record := uint16(loadWord(q.record.bytes, recordSend))
	if record == s.published || q.state == stateReset {
		return
	}
	sys.RaceAcquire()
	s.published = record
	if q.state < stateRTS {
		k.violate(WrongState, q.num, "a send was posted in state %v", q.state)
	}
	if record-s.retired > s.blocks {
		k.violate(QueueOverrun, q.num, "%d blocks are outstanding in a send queue of %d", record-s.retired, s.blocks)
		s.next, s.retired = record, record
		k.fail(q)
	}
}

// advance does the next piece of q's work, and tells whether there was any.
func (k *Kernel) advance(q *qp) bool {
	if q.state == stateError && k.flushReceive(q) {
		return true
	}
	if q.sq.next == q.sq.published {
		return false
	}
	r := &k.request
	problem := r.parse(q)
	switch {
	case q.state == stateError || q.state == stateSendError:
		k.flushSend(q, r)
		return true
	case q.state != stateRTS:
		return false
	case problem != "":
		k.violate(MalformedEntry, q.num, "entry %d, opcode %#x: %s", q.sq.next, r.opcode, problem)
		k.finish(q, r, localOperation)
		return true
	}
	q.sq.payload = nil
	result := k.attempt(q, r)
	if result == notYet {
		return false
	}
	k.finish(q, r, result)
	return true
}

// attempt carries a request out, or does instead what a test asked for.
func (k *Kernel) attempt(q *qp, r *request) syndrome {
	if r.opcode != wqeUMR {
		if result := k.gather(q, r); result != succeeded {
			return result
		}
	}
	if !q.sq.offered {
		q.sq.offered = true
		k.checkFences(q, r)
		if k.faults.watchesWork() {
			q.sq.fault = q.sq.absorb(k.faults.forWork(r.describe(q)))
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
	result := k.execute(q, r)
	if q.sq.fault == FlushApplied && result == succeeded {
		return flushed
	}
	return result
}

func (k *Kernel) execute(q *qp, r *request) syndrome {
	switch {
	case r.opcode == wqeNop:
		return succeeded
	case r.opcode == wqeUMR:
		return k.modifyKey(q, r)
	case q.kind == datagram:
		return k.sendDatagram(q, r)
	case r.isAtomic() && r.length != atomicSize:
		k.violate(BadAtomic, q.num, "a result buffer of %d bytes", r.length)
		return localLength
	}
	peer := k.reach(q)
	if q.kind == unreliable {
		if peer != nil {
			k.respond(q, peer, r)
		}
		return succeeded
	}
	if peer == nil {
		return k.retry(q)
	}
	if result := k.respond(q, peer, r); result != notYet {
		return result
	}
	return k.retryNotReady(q, peer)
}

// reach returns the queue pair that would answer q, or nil if none would.
func (k *Kernel) reach(q *qp) *qp {
	peer := q.peer
	if peer == nil || peer.destroyed {
		if peer = k.qps[q.attr.DestQpNum]; peer == nil {
			return nil
		}
		q.peer = peer
	}
	if peer.dev != q.route || q.dev.down || peer.dev.down || q.cut || peer.cut ||
		peer.kind != q.kind || !peer.state.receives() {
		return nil
	}
	// Without these the responder takes the packets for strays, or its answers go astray.
	if q.kind == reliable && (peer.attr.DestQpNum != q.num || peer.route != q.dev || (peer.attr.RqPsn^q.attr.SqPsn)&mask24 != 0) {
		return nil
	}
	return peer
}

func (k *Kernel) flushSend(q *qp, r *request) {
	if k.faults.watchesWork() {
		work := r.describe(q)
		work.Flushed = true
		q.sq.absorb(k.faults.forWork(work))
	}
	k.finish(q, r, flushed)
}

// finish retires the entry at the head of the send queue.
func (k *Kernel) finish(q *qp, r *request, result syndrome) {
	s := &q.sq
	entry := completion{kind: cqeRequester, opcode: r.opcode, counter: s.next}
	s.next += r.blocks
	s.offered, s.fault, s.stall.reason = false, NoFault, succeeded
	switch {
	case result != succeeded:
		entry.kind, entry.syndrome = cqeRequesterError, result
		k.failSend(q, result)
	case !r.signalled():
		return
	case r.fetches():
		entry.length, entry.payload = uint32(r.length), s.payload
	}
	s.retired = s.next
	k.report(q, &s.reporter, &entry)
}

// failSend stops all of a reliable queue pair, and only the sends of another.
func (k *Kernel) failSend(q *qp, result syndrome) {
	switch {
	case q.state != stateRTS:
	case q.kind == reliable || result == flushed:
		k.fail(q)
	default:
		q.state = stateSendError
	}
}

// fail moves q to the error state. Its entries are flushed by later steps.
func (k *Kernel) fail(q *qp) {
	if q.state == stateError {
		return
	}
	q.state = stateError
	if q.srq != nil {
		q.events.raise(EventLastEntryReached)
	}
	k.watch(q)
	k.unsettled = true
}
