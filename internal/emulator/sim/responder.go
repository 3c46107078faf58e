package sim

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

// respond does at peer what q asked for, and returns the answer that q gets.
func (k *Kernel) respond(q, peer *qp, r *request) syndrome {
	if peer.state == stateRTR && !peer.established {
		peer.established = true
		peer.events.raise(EventEstablished)
	}
	switch r.opcode {
	case wqeWrite, wqeWriteImm:
		return k.write(q, peer, r)
	case wqeRead:
		return k.read(q, peer, r)
	case wqeCompareSwap, wqeFetchAdd:
		return k.update(q, peer, r)
	}
	return k.deliver(q, peer, r, &arrival{pieces: r.local, length: r.length})
}

// refuse ends a connection over a request that had no receive to fail with.
func (k *Kernel) refuse(peer *qp, answer syndrome) syndrome {
	if peer.kind == reliable {
		if answer == remoteAccess {
			peer.events.raise(EventAccessError)
		} else {
			peer.events.raise(EventRequestError)
		}
		k.fail(peer)
	}
	return answer
}

// remoteBuffer returns the memory at peer that r names.
func (k *Kernel) remoteBuffer(q, peer *qp, r *request, need access) ([]byte, syndrome) {
	if r.fetches() && !k.withinReadDepth(q, peer) {
		return nil, k.refuse(peer, remoteInvalidRequest)
	}
	if access(peer.attr.QpAccessFlags)&need == 0 {
		k.violate(RemoteProtection, q.num, "QP %#x does not allow opcode %#x", peer.num, r.opcode)
		return nil, k.refuse(peer, remoteInvalidRequest)
	}
	if r.length == 0 {
		return nil, succeeded // no key is checked for no bytes
	}
	buffer, problem := peer.dev.keys.remote(r.remoteKey, peer, r.remoteAddress, uint64(r.length), need)
	if buffer == nil {
		k.violate(RemoteProtection, q.num, "%d bytes at %#x by key %#x: %s", r.length, r.remoteAddress, r.remoteKey, problem)
		return nil, k.refuse(peer, remoteAccess)
	}
	return buffer, succeeded
}

func (k *Kernel) write(q, peer *qp, r *request) syndrome {
	target, result := k.remoteBuffer(q, peer, r, mayWrite)
	if result != succeeded {
		return result
	}
	if r.opcode == wqeWriteImm {
		return k.deliver(q, peer, r, &arrival{pieces: r.local, length: r.length, target: target})
	}
	copyPieces([][]byte{target}, r.local)
	return succeeded
}

func (k *Kernel) read(q, peer *qp, r *request) syndrome {
	source, result := k.remoteBuffer(q, peer, r, mayRead)
	if result == succeeded {
		k.bringBack(q, r, source)
	}
	return result
}

// update does an atomic operation, in the host's byte order as the driver sets it up.
func (k *Kernel) update(q, peer *qp, r *request) syndrome {
	if r.remoteAddress%atomicSize != 0 {
		k.violate(BadAtomic, q.num, "address %#x", r.remoteAddress)
		return k.refuse(peer, remoteInvalidRequest)
	}
	target, result := k.remoteBuffer(q, peer, r, mayUpdate)
	if result != succeeded {
		return result
	}
	if start := spanOf(target).start; start%atomicSize != 0 {
		k.violate(BadAtomic, q.num, "address %#x lies at %#x", r.remoteAddress, start)
		return k.refuse(peer, remoteInvalidRequest)
	}
	word := (*uint64)(unsafe.Pointer(&target[0]))
	old := atomic.LoadUint64(word)
	switch {
	case r.opcode == wqeFetchAdd:
		old = atomic.AddUint64(word, r.swapOrAdd) - r.swapOrAdd
	case old == r.compare:
		atomic.StoreUint64(word, r.swapOrAdd)
	}
	k.bringBack(q, r, binary.NativeEndian.AppendUint64(k.small[:0], old))
	return succeeded
}

// bringBack hands fetched bytes to the requester: in its buffers or, if it
// asked for that and they are few, only in the completion.
func (k *Kernel) bringBack(q *qp, r *request, data []byte) {
	if q.scatterSends && r.signalled() && len(data) <= q.sq.cq.scatterLimit() {
		q.sq.payload = data
		return
	}
	copyPieces(r.local, [][]byte{data})
}
