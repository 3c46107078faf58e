package connectx

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// readsInFlight are the reads and atomics that a card could still be working
// on. The simulated adapter ends each at once, but an entry that was posted
// before then cannot know that, unless it has a fence.
type readsInFlight struct {
	count   int
	horizon uint16 // entries before this block overlap with the reads
	targets []extent.Span
	keys    []uint32
}

// These bound the work of checking one entry.
const trackedReads, trackedPieces = 64, 256

func (q *QP) checkFences(r *request) {
	if !q.strict {
		return
	}
	s, reads, fence := &q.sq, &q.sq.reads, r.flags&fenceMask
	if s.afterUMR && fence == 0 {
		q.violate(UnfencedUMR, "entry %d, opcode %#x", s.next, r.opcode)
	}
	s.afterUMR = r.opcode == wqeUMR

	if reads.count > 0 && (fence > fenceSmall || int16(reads.horizon-s.next) <= 0) {
		reads.count, reads.targets, reads.keys = 0, reads.targets[:0], reads.keys[:0]
	}
	switch {
	case r.fetches():
		reads.add(r, s.published)
	case reads.count > 0 && reads.feed(r):
		q.violate(UnfencedRead, "entry %d, opcode %#x", s.next, r.opcode)
	}
}

func (f *readsInFlight) add(r *request, published uint16) {
	if f.count++; f.count == 1 {
		f.horizon = published
	}
	if f.count <= trackedReads {
		f.keys = append(f.keys, r.remoteKey)
		for _, piece := range r.local[:min(len(r.local), trackedPieces-len(f.targets))] {
			f.targets = append(f.targets, extent.Of(piece))
		}
	}
}

// feed tells whether r sends what the reads bring, or ends a key that they use.
func (f *readsInFlight) feed(r *request) bool {
	for _, piece := range r.local {
		if slices.ContainsFunc(f.targets, extent.Of(piece).Overlaps) {
			return true
		}
	}
	return r.opcode == wqeSendInvalidate && slices.Contains(f.keys, r.general)
}

// withinReadDepth tells whether peer has room for the read that q now issues.
// Only a strict queue pair counts its reads, since a card's overlap by chance.
func (q *QP) withinReadDepth(peer *QP) bool {
	initiator, responder := q.context.InitiatorDepth, peer.context.ResponderResources
	concurrent := min(q.sq.reads.count, extent.CeilPowerOfTwo(initiator))
	fits := responder > 0 && concurrent <= extent.CeilPowerOfTwo(responder)
	if !fits || initiator == 0 {
		q.violate(ReadDepth, "%d reads at once, with initiator depth %d and %d responder resources", concurrent, initiator, responder)
	}
	return fits
}
