package responder

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
)

var (
	errPosition = errors.New("a Read chunk's position is not a word within the call")
	errNoReads  = errors.New("the call has a Read chunk, and the client allowed no RDMA Reads")
)

// checkChunks checks a call's chunks, and works out its whole size.
func (r *Responder) checkChunks(x *Exchange) error {
	h, limit := &x.header, int64(r.config.MaxMessage)
	if len(h.Reads) > 0 && !r.config.CanRead {
		return errNoReads
	}
	if r.config.Invalidate {
		x.key = onlyKey(h)
	}
	if len(h.Reads) == 0 && h.Type == wire.Message {
		return nil
	}
	slices.SortStableFunc(h.Reads, func(a, b wire.ReadSegment) int { return cmp.Compare(a.Position, b.Position) })
	size, err := x.assemble(nil)
	if err != nil {
		return err
	}
	if size > limit {
		return fmt.Errorf("%w: the call has %d bytes, and MaxMessage is %d", oncrpc.ErrTooLarge, size, limit)
	}
	x.size = int(size)
	return nil
}

// onlyKey returns the key of a call that has just one, and otherwise zero. One
// of several might be the padding buffer that Linux shares among its calls.
func onlyKey(h *wire.Header) uint32 {
	var key uint32
	several := false
	see := func(s wire.Segment) {
		if s.Len > 0 {
			several = several || key != 0 && key != s.Key
			key = s.Key
		}
	}
	for _, read := range h.Reads {
		see(read.Segment)
	}
	for _, chunk := range h.Writes {
		for _, s := range chunk {
			see(s)
		}
	}
	for _, s := range h.Reply {
		see(s)
	}
	if several {
		return 0
	}
	return key
}

// assembly lays a call out as it would be over TCP (RFC 8166, section 3.4.5).
type assembly struct {
	x     *Exchange
	whole []byte // nil when only measuring
	size  int64

	// The reduced stream is inline, or else in the position-zero chunk.
	inline   []byte
	segments []wire.ReadSegment
	used     uint32 // of segments[0]
	left     int64
}

// assemble returns the size of the whole call. Given that much room, it also
// copies the inline bytes there, and lists the moves that fetch the rest. The
// Read list is sorted by position.
func (x *Exchange) assemble(whole []byte) (int64, error) {
	reads := x.header.Reads
	a := assembly{x: x, whole: whole}
	for len(reads) > len(a.segments) && reads[len(a.segments)].Position == 0 {
		a.left += int64(reads[len(a.segments)].Len)
		a.segments = reads[:len(a.segments)+1]
	}
	reads = reads[len(a.segments):]
	if x.header.Type == wire.Message {
		a.inline, a.left = x.message, int64(len(x.message))
	}
	if a.left == 0 || x.header.Type == wire.Message && len(a.segments) > 0 {
		return 0, ErrNoRPC
	}
	for len(reads) > 0 {
		position := reads[0].Position
		gap := int64(position) - a.size
		if position%4 != 0 || gap < 0 || gap > a.left {
			return 0, errPosition
		}
		a.takeStream(gap)
		for ; len(reads) > 0 && reads[0].Position == position; reads = reads[1:] {
			a.fetch(reads[0].Segment)
		}
		a.place(oncrpc.Padding(int(a.size % 4)))
	}
	a.takeStream(a.left)
	a.place(oncrpc.Padding(int(a.size % 4)))
	return a.size, nil
}

func (a *assembly) place(bytes []byte) {
	if a.whole != nil {
		copy(a.whole[a.size:], bytes)
	}
	a.size += int64(len(bytes))
}

func (a *assembly) fetch(s wire.Segment) {
	if a.whole != nil && s.Len > 0 {
		a.x.moves = append(a.x.moves, move{a.whole[a.size:][:s.Len], s.Key, s.Offset})
	}
	a.size += int64(s.Len)
}

func (a *assembly) takeStream(n int64) {
	a.left -= n
	if len(a.segments) == 0 {
		a.place(a.inline[:n])
		a.inline = a.inline[n:]
		return
	}
	for n > 0 {
		s := a.segments[0].Segment
		part := uint32(min(int64(s.Len-a.used), n))
		a.fetch(wire.Segment{Key: s.Key, Len: part, Offset: s.Offset + uint64(a.used)})
		n -= int64(part)
		a.used += part
		if a.used == s.Len {
			a.segments, a.used = a.segments[1:], 0
		}
	}
}
