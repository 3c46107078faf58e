package sim

import (
	"slices"
	"unsafe"
)

// readsInFlight are the reads and atomics that a card could still be working
// on. The simulated adapter ends each at once, but an entry that was posted
// before then cannot know that, unless it has a fence.
type readsInFlight struct {
	count   int
	horizon uint16 // entries before this block overlap with the reads
	targets []span
	keys    []uint32
}

type span struct{ start, end uintptr }

func spanOf(b []byte) span {
	start := uintptr(unsafe.Pointer(unsafe.SliceData(b)))
	return span{start, start + uintptr(len(b))}
}

func (s span) overlaps(other span) bool { return s.start < other.end && other.start < s.end }

// trackedReads bounds the work of checking one entry.
const trackedReads = 64

func (k *Kernel) checkFences(q *qp, r *request) {
	s, reads, fence := &q.sq, &q.sq.reads, r.flags&fenceMask
	if s.afterUMR && fence == 0 {
		k.violate(UnfencedUMR, q.num, "entry %d, opcode %#x", s.next, r.opcode)
	}
	s.afterUMR = r.opcode == wqeUMR

	if reads.count > 0 && (fence > fenceSmall || int16(reads.horizon-s.next) <= 0) {
		reads.count, reads.targets, reads.keys = 0, reads.targets[:0], reads.keys[:0]
	}
	switch {
	case r.fetches():
		reads.add(r, s.published)
	case reads.count > 0 && reads.feed(r):
		k.violate(UnfencedRead, q.num, "entry %d, opcode %#x", s.next, r.opcode)
	}
}

func (f *readsInFlight) add(r *request, published uint16) {
	if f.count++; f.count == 1 {
		f.horizon = published
	}
	if f.count <= trackedReads {
		f.keys = append(f.keys, r.remoteKey)
		for _, piece := range r.local {
			f.targets = append(f.targets, spanOf(piece))
		}
	}
}

// feed tells whether r sends what the reads bring, or ends a key that they use.
func (f *readsInFlight) feed(r *request) bool {
	for _, piece := range r.local {
		if slices.ContainsFunc(f.targets, spanOf(piece).overlaps) {
			return true
		}
	}
	return r.opcode == wqeSendInvalidate && slices.Contains(f.keys, r.general)
}

// withinReadDepth tells whether peer has room for the read that q now issues.
// The driver rounds both depths up to a power of two.
func (k *Kernel) withinReadDepth(q, peer *qp) bool {
	initiator, responder := int(q.attr.MaxRdAtomic), int(peer.attr.MaxDestRdAtomic)
	concurrent := min(q.sq.reads.count, ceilPowerOfTwo(initiator))
	fits := responder > 0 && concurrent <= ceilPowerOfTwo(responder)
	if !fits || initiator == 0 {
		k.violate(ReadDepth, q.num, "%d reads at once, with initiator depth %d and %d responder resources",
			concurrent, initiator, responder)
	}
	return fits
}
