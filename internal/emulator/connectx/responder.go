package connectx

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// respond does at q what a sender asked for, and returns the answer that it gets.
func (q *QP) respond(sender *QP, r *request) syndrome {
	if q.context.State == StateRTR && !q.established {
		q.established = true
		q.notify(EventEstablished)
	}
	switch r.opcode {
	case wqeWrite, wqeWriteImm:
		return q.serveWrite(sender, r)
	case wqeRead:
		return q.serveRead(sender, r)
	case wqeCompareSwap, wqeFetchAdd:
		return q.serveAtomic(sender, r)
	}
	return q.deliver(sender, r, &arrival{pieces: r.local, length: r.length})
}

// refuse ends a connection over a request that had no receive to fail with.
func (q *QP) refuse(answer syndrome) syndrome {
	if q.transport == Reliable {
		if answer == remoteAccess {
			q.notify(EventAccessError)
		} else {
			q.notify(EventRequestError)
		}
		q.fail()
	}
	return answer
}

// remoteMemory returns the memory at q that a sender's request names.
func (q *QP) remoteMemory(sender *QP, r *request, need Rights) ([][]byte, syndrome) {
	if r.fetches() && !sender.withinReadDepth(q) {
		return nil, q.refuse(remoteInvalidRequest)
	}
	if q.context.Rights&need == 0 {
		sender.violate(RemoteProtection, "QP %#x does not allow opcode %#x", q.num, r.opcode)
		return nil, q.refuse(remoteInvalidRequest)
	}
	if r.length == 0 {
		return nil, succeeded // no key is checked for no bytes
	}
	scratch := &q.adapter.fabric.scratch
	memory, problem := q.adapter.keys.translate(scratch.remote[:0],
		access{key: r.remoteKey, domain: q.context.Domain, qp: q.num, address: r.remoteAddress, length: uint64(r.length), need: need})
	if problem != "" {
		sender.violate(RemoteProtection, "%d bytes at %#x by key %#x: %s", r.length, r.remoteAddress, r.remoteKey, problem)
		return nil, q.refuse(remoteAccess)
	}
	scratch.remote = memory
	return memory, succeeded
}

func (q *QP) serveWrite(sender *QP, r *request) syndrome {
	target, result := q.remoteMemory(sender, r, RemoteWrite)
	if result != succeeded {
		return result
	}
	if r.opcode == wqeWriteImm {
		return q.deliver(sender, r, &arrival{pieces: r.local, length: r.length, target: target})
	}
	copyPieces(target, r.local)
	return succeeded
}

func (q *QP) serveRead(sender *QP, r *request) syndrome {
	source, result := q.remoteMemory(sender, r, RemoteRead)
	if result == succeeded {
		q.counts.DataBytes += uint64(r.length)
		sender.bringBack(r, source)
	}
	return result
}

// serveAtomic works in the host's byte order, as the driver sets the adapter up.
func (q *QP) serveAtomic(sender *QP, r *request) syndrome {
	if r.remoteAddress%atomicSize != 0 {
		sender.violate(BadAtomic, "address %#x", r.remoteAddress)
		return q.refuse(remoteInvalidRequest)
	}
	target, result := q.remoteMemory(sender, r, RemoteAtomic)
	if result != succeeded {
		return result
	}
	if len(target) != 1 || extent.Of(target[0]).Start%atomicSize != 0 {
		sender.violate(BadAtomic, "address %#x is not aligned in memory", r.remoteAddress)
		return q.refuse(remoteInvalidRequest)
	}
	word := (*uint64)(unsafe.Pointer(&target[0][0]))
	old := atomic.LoadUint64(word)
	switch {
	case r.opcode == wqeFetchAdd:
		old = atomic.AddUint64(word, r.swapOrAdd) - r.swapOrAdd
	case old == r.compare:
		atomic.StoreUint64(word, r.swapOrAdd)
	}
	var fetched [atomicSize]byte
	binary.NativeEndian.PutUint64(fetched[:], old)
	sender.bringBack(r, [][]byte{fetched[:]})
	return succeeded
}

// bringBack hands fetched bytes to the requester: in its buffers or, if it
// asked for that and they are few, only in the completion.
func (q *QP) bringBack(r *request, data [][]byte) {
	if q.scatterSends && r.signalled() && r.length <= q.sq.cq.scatterLimit() {
		q.sq.payload = q.adapter.fabric.scratch.small[:r.length]
		copyPieces([][]byte{q.sq.payload}, data)
		return
	}
	copyPieces(r.local, data)
}
