package link

import "github.com/verbena-rdma/verbena/uverbs"

const (
	// sendDepth requests with wantedInline bytes fill 32 KiB on mlx5.
	sendDepth = 102
	// batchSize is the most requests behind one doorbell. With signalEvery and
	// the most keys of one call, it leaves no run of unsignaled requests that
	// could fill the queue.
	batchSize   = 32
	signalEvery = 16
	// wantedInline covers a call or reply with one chunk and a few words.
	wantedInline = 124

	smallestRing = 32 << 10
	// RingPiece is the most that RingSpace is sure to give.
	RingPiece = smallestRing / 4
	cacheLine = 64

	// A send's ID is its number, then the ring's head when it was added.
	ringPositionBits = 24
	ringPositionMask = 1<<ringPositionBits - 1
)

// sendQueue builds requests in batches, and messages in a ring of registered
// memory. Ring space returns only with a completion: a reply does not prove
// that the device has finished reading the call.
type sendQueue struct {
	ring       []byte // its length is a power of two
	ringSGE    uverbs.SGE
	head, tail uint32 // positions in the ring that do not wrap with it
	maxInline  int

	added, retired uint32 // numbers of requests
	quiet          int    // requests since the last signaled one
	signalDue      bool
	signaledHead   uint32
	signaled       uint32 // the number of the last signaled request

	batch         [batchSize]uverbs.SendWR
	sges          [batchSize]uverbs.SGE
	first, length int  // batch[first:length] is not posted yet
	full          bool // the device's queue took only a part of the batch
}

// place returns where the next n bytes go, as a position and as an offset in the
// ring. They skip the ring's end rather than wrap around it.
func (q *sendQueue) place(n int) (head, at uint32) {
	size := uint32(len(q.ring))
	at = q.head & (size - 1)
	if at+uint32(n) > size {
		return q.head + size - at, 0
	}
	return q.head, at
}

// RingSpace returns the next n bytes of the ring with a length of zero, or nil if
// they are still in use. n is at most a quarter of the ring, so that space is
// sure to return: a request is signaled at least once in each quarter.
func (q *sendQueue) RingSpace(n int) []byte {
	head, at := q.place(n)
	if head+uint32(n)-q.tail > uint32(len(q.ring)) {
		return nil
	}
	return q.ring[at : at : at+uint32(n)]
}

// add appends a request to the batch, for the caller to complete.
func (q *sendQueue) add(op uverbs.Opcode) *uverbs.SendWR {
	request := &q.batch[q.length]
	q.length++
	q.added++
	request.ID = uint64(q.added)<<ringPositionBits | uint64(q.head&ringPositionMask)
	request.Op, request.Flags = op, 0
	return request
}

// signalIfDue follows each add.
func (q *sendQueue) signalIfDue(wanted bool) {
	q.quiet++
	if wanted || q.quiet >= signalEvery || q.head-q.signaledHead >= uint32(len(q.ring))/4 {
		q.signalLast()
	}
}

func (q *sendQueue) signalLast() {
	q.batch[q.length-1].Flags = uverbs.Signaled
	q.quiet, q.signaledHead, q.signaled, q.signalDue = 0, q.head, q.added, false
}

// SignalSoon asks for a completion of the last request, or of a later one in
// the same batch.
func (q *sendQueue) SignalSoon() { q.signalDue = true }

// AddMemory appends a request for memory outside the ring.
func (q *sendQueue) AddMemory(op uverbs.Opcode, memory uverbs.SGE, signal bool) *uverbs.SendWR {
	sges := q.sges[q.length:][:1]
	sges[0] = memory
	request := q.add(op)
	request.SGEs, request.Inline = sges, nil
	q.signalIfDue(signal)
	return request
}

// AddRing appends a request for the filled part of what RingSpace last returned.
func (q *sendQueue) AddRing(op uverbs.Opcode, filled []byte, signal bool) *uverbs.SendWR {
	head, at := q.place(cap(filled))
	q.head = head + uint32(len(filled)+cacheLine-1)&^(cacheLine-1)
	if op == uverbs.OpRead || len(filled) > q.maxInline {
		return q.AddMemory(op, uverbs.SGE{Addr: q.ringSGE.Addr + uint64(at), Len: uint32(len(filled)), LKey: q.ringSGE.LKey}, signal)
	}
	request := q.add(op)
	request.SGEs, request.Inline = nil, filled
	q.signalIfDue(signal)
	return request
}

// retire notes a completion, which stands for all earlier requests too. One
// that comes late or twice changes nothing.
func (q *sendQueue) retire(id uint64) {
	if number := uint32(id >> ringPositionBits); !q.Done(number) {
		q.retired = number
		q.tail += (uint32(id) - q.tail) & ringPositionMask
	}
}

// Added returns the number of the latest request, and Retired that of the latest one
// known to have completed.
func (q *sendQueue) Added() uint32   { return q.added }
func (q *sendQueue) Retired() uint32 { return q.retired }

// Settled tells whether every signaled request has completed.
func (q *sendQueue) Settled() bool { return q.Done(q.signaled) }

// CountUnsignaled counts requests that others put in the same queue.
func (q *sendQueue) CountUnsignaled(n int) { q.quiet += n }

// Done tells whether a request has completed.
func (q *sendQueue) Done(number uint32) bool { return int32(number-q.retired) <= 0 }
