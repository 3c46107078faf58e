package connectx

import "github.com/verbena-rdma/verbena/internal/emulator/extent"

// request is a send queue entry, taken apart. The Fabric has one, which it
// reuses, and its slices are valid only while that entry is worked on.
type request struct {
	opcode  uint8
	flags   uint8
	blocks  uint16
	general uint32

	remoteAddress uint64
	remoteKey     uint32
	swapOrAdd     uint64
	compare       uint64
	address       []byte // the address vector of a datagram
	rest          []byte // data segments, or the body of a UMR

	local   [][]byte // what the data segments name, once resolved
	length  int
	fetched int // the part of length that the adapter reads from memory

	entry [MaxSendEntry]byte
}

func (r *request) signalled() bool { return r.flags&flagSignal != 0 }
func (r *request) solicited() bool { return r.flags&flagSolicited != 0 }
func (r *request) isAtomic() bool  { return r.opcode == wqeCompareSwap || r.opcode == wqeFetchAdd }

// fetches tells whether the request brings bytes back into local memory.
func (r *request) fetches() bool { return r.opcode == wqeRead || r.isAtomic() }

// take removes n bytes from the front of rest.
func (r *request) take(n int) (segment []byte, ok bool) {
	if len(r.rest) < n {
		return nil, false
	}
	segment, r.rest = r.rest[:n], r.rest[n:]
	return segment, true
}

func entrySize(control []byte) int {
	return int(control[ctrlSegments]&segmentCountMask) * segmentSize
}

func entryBlocks(size int) uint16 { return uint16((max(size, 1) + blockSize - 1) / blockSize) }

// parse reads the next entry of q. It returns what is wrong with it, if anything.
func (r *request) parse(q *QP) (problem string) {
	entry := q.sq.fetch(q.sq.next, &r.entry)
	r.opcode, r.flags, r.general = entry[ctrlOpcode], entry[ctrlFlags], be.Uint32(entry[ctrlGeneral:])
	r.blocks, r.rest = entryBlocks(len(entry)), entry[segmentSize:]
	r.local, r.length, r.fetched, r.remoteKey = r.local[:0], 0, 0, 0

	switch published := q.sq.published - q.sq.next; {
	case r.blocks > published:
		r.blocks = published
		return "it ends beyond the doorbell record"
	case entrySize(entry) == 0:
		return "it has no segments"
	case be.Uint16(entry[ctrlIndex:]) != q.sq.next:
		return "its index is not its place in the queue"
	case be.Uint32(entry[ctrlQPNumber:])>>8 != q.num:
		return "it names another queue pair"
	case q.transport == Ethernet:
	case !q.transport.allows(r.opcode):
		return "this kind of queue pair has no such opcode"
	case !r.parseTransport(q.transport):
		return "it is too short for its opcode"
	}
	return ""
}

func (r *request) parseTransport(transport Transport) (ok bool) {
	if transport.sendsDatagrams() && r.opcode != wqeNop {
		r.address, ok = r.take(addressVectorSize)
		return ok
	}
	if r.opcode == wqeWrite || r.opcode == wqeWriteImm || r.fetches() {
		remote, ok := r.take(segmentSize)
		if !ok {
			return false
		}
		r.remoteAddress, r.remoteKey = be.Uint64(remote), be.Uint32(remote[remoteKeyOffset:])
	}
	if r.isAtomic() {
		operands, ok := r.take(segmentSize)
		if !ok {
			return false
		}
		r.swapOrAdd, r.compare = be.Uint64(operands), be.Uint64(operands[compareOffset:])
	}
	return true
}

// gather resolves data segments into r.local.
func (q *QP) gather(r *request, segments []byte) syndrome {
	need := LocalRead | LocalWrite.When(r.fetches())
	for r.local = r.local[:0]; len(segments) > 0; {
		if count := be.Uint32(segments); count&inlineFlag != 0 {
			end := inlineData + int(count&^inlineFlag)
			if end > len(segments) || r.fetches() {
				q.violate(MalformedEntry, "%d inline bytes in %d, opcode %#x", end-inlineData, len(segments), r.opcode)
				return localOperation
			}
			r.local, r.length = append(r.local, segments[inlineData:end]), r.length+end-inlineData
			segments = segments[extent.RoundUp(end, segmentSize):]
			continue
		}
		length := segmentLength(segments)
		var ok bool
		if r.local, ok = q.appendLocal(r.local, q.context.Domain, segments, length, need); !ok {
			return localProtection
		}
		if r.length, segments = r.length+length, segments[segmentSize:]; !r.fetches() {
			r.fetched += length
		}
	}
	if r.length > MaxMessage {
		q.violate(BadLength, "a message of %d bytes", r.length)
		return localLength
	}
	return succeeded
}

// segmentLength reads the length of a data segment, in which zero is 2 GiB.
func segmentLength(segment []byte) int { return int((be.Uint32(segment)-1)&^inlineFlag) + 1 }

// appendLocal appends the first length bytes that a data segment names.
func (q *QP) appendLocal(pieces [][]byte, domain uint32, segment []byte, length int, need Rights) (_ [][]byte, ok bool) {
	if q.strict && be.Uint32(segment) == 0 {
		q.violate(MalformedEntry, "a data segment of length 0, which means 2 GiB")
		return nil, false
	}
	a := access{
		key: be.Uint32(segment[dataKey:]), domain: domain, qp: q.num,
		address: be.Uint64(segment[dataAddress:]), length: uint64(length), need: need, direct: q.strict,
	}
	pieces, problem := q.adapter.keys.translate(pieces, a)
	if problem != "" {
		q.violate(LocalProtection, "%d bytes at %#x by key %#x: %s", a.length, a.address, a.key, problem)
	}
	return pieces, problem == ""
}

// copyPieces copies one scattered message into another, as far as both reach.
func copyPieces(to, from [][]byte) {
	var room, data []byte
	for {
		for len(data) == 0 {
			if len(from) == 0 {
				return
			}
			data, from = from[0], from[1:]
		}
		for len(room) == 0 {
			if len(to) == 0 {
				return
			}
			room, to = to[0], to[1:]
		}
		n := copy(room, data)
		room, data = room[n:], data[n:]
	}
}
