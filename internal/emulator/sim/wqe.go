package sim

// request is a send queue entry, taken apart. The Kernel has one, which it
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

	local  [][]byte // what the data segments name, once resolved
	length int

	unwrapped [maxSendEntry]byte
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

// entry returns the bytes of the entry at a block index, in one piece.
func (s *sendQueue) entry(index uint16, spare []byte) []byte {
	tail := s.ring[int(index&(s.blocks-1))*blockSize:]
	size := max(entrySize(tail), segmentSize)
	if size <= len(tail) {
		return tail[:size]
	}
	n := copy(spare, tail)
	copy(spare[n:size], s.ring)
	return spare[:size]
}

// parse reads the next entry of q. It returns what is wrong with it, if anything.
func (r *request) parse(q *qp) (problem string) {
	entry := q.sq.entry(q.sq.next, r.unwrapped[:])
	r.opcode, r.flags, r.general = entry[ctrlOpcode], entry[ctrlFlags], be.Uint32(entry[ctrlGeneral:])
	r.blocks, r.rest = entryBlocks(len(entry)), entry[segmentSize:]
	r.local, r.length, r.remoteKey = r.local[:0], 0, 0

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
	case !q.kind.allows(r.opcode):
		return "this kind of queue pair has no such opcode"
	case !r.parseTransport(q.kind):
		return "it is too short for its opcode"
	}
	return ""
}

func (r *request) parseTransport(kind qpKind) (ok bool) {
	if kind == datagram && r.opcode != wqeNop {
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

// gather resolves the data segments into r.local.
func (k *Kernel) gather(q *qp, r *request) syndrome {
	var need access
	if r.fetches() {
		need = mayWriteLocally
	}
	for rest := r.rest; len(rest) > 0; {
		var piece []byte
		if count := be.Uint32(rest); count&inlineFlag != 0 {
			end := inlineData + int(count&^inlineFlag)
			if end > len(rest) || r.fetches() {
				k.violate(MalformedEntry, q.num, "%d inline bytes in %d, opcode %#x", end-inlineData, len(rest), r.opcode)
				return localOperation
			}
			piece, rest = rest[inlineData:end], rest[roundUp(end, segmentSize):]
		} else {
			if piece = k.localBuffer(q, q.pd, rest, need); piece == nil {
				return localProtection
			}
			rest = rest[segmentSize:]
		}
		r.local = append(r.local, piece)
		r.length += len(piece)
	}
	if r.length > maxMessage {
		k.violate(BadLength, q.num, "a message of %d bytes", r.length)
		return localLength
	}
	return succeeded
}

// localBuffer returns the memory that a data segment names, or nil.
func (k *Kernel) localBuffer(q *qp, domain *pd, segment []byte, need access) []byte {
	length, key, address := be.Uint32(segment), be.Uint32(segment[dataKey:]), be.Uint64(segment[dataAddress:])
	if length == 0 {
		k.violate(MalformedEntry, q.num, "a data segment of length 0, which means 2 GiB")
		return nil
	}
	buffer, problem := q.dev.keys.local(key, domain, address, uint64(length), need)
	if buffer == nil {
		k.violate(LocalProtection, q.num, "%d bytes at %#x by key %#x: %s", length, address, key, problem)
	}
	return buffer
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
