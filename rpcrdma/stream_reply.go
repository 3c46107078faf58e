package rpcrdma

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	markLen      = 4
	lastFragment = 1 << 31
	// peekLen is enough of a message for [oncrpc.Peek].
	peekLen = 8
)

var errStrayRecord = errors.New("the server wrote a record that is not the reply to a call in progress")

// replyParser is the state of the record that the server is writing, which may
// come cut at any byte.
type replyParser struct {
	mark       [markLen]byte
	markFilled int
	left       int // of the fragment, once its mark is whole
	last       bool

	start [peekLen]byte
	size  int64       // of the record so far
	call  *streamCall // that it answers; nil until start is whole, or if none
}

// parse takes some bytes from the front of p, and returns the rest.
func (s *stream) parse(p []byte) []byte {
	r := &s.incoming
	var n int
	switch {
	case r.markFilled < markLen:
		n = copy(r.mark[r.markFilled:], p)
		if r.markFilled += n; r.markFilled < markLen {
			return p[n:]
		}
		mark := binary.BigEndian.Uint32(r.mark[:])
		r.left, r.last = int(mark&^lastFragment), mark&lastFragment != 0
	case r.size < peekLen:
		n = copy(r.start[r.size:], p[:min(len(p), r.left)])
		if r.size, r.left = r.size+int64(n), r.left-n; r.size == peekLen {
			if xid, direction := oncrpc.Peek(r.start[:]); direction == oncrpc.ReplyMessage {
				r.call = s.unanswered[xid]
			}
			s.gather(r.start[:])
		}
	default:
		n = min(len(p), r.left)
		r.size, r.left = r.size+int64(n), r.left-n
		s.gather(p[:n])
	}
	if r.left == 0 {
		if r.markFilled = 0; r.last {
			s.endRecord()
		}
	}
	return p[n:]
}

// gather adds bytes, already counted, to the reply that they belong to. This is
// the only copy of its data.
func (s *stream) gather(p []byte) {
	r, call, server := &s.incoming, s.incoming.call, s.conn.server
	if call == nil {
		return
	}
	needed, limit := r.size+int64(r.left), int64(server.config.MaxMessage)
	if needed > limit {
		s.dropRecord(call)
		return
	}
	if needed > int64(cap(call.record)) {
		if !r.last {
			// The room that the client offered is the best guess at the size.
			needed = min(max(2*needed, call.x.cost+int64(s.conn.sendLimit)), limit)
		}
		larger := append(server.arena.Alloc(int(needed))[:0], call.record...)
		s.dropRecord(call)
		call.record = larger
	}
	call.record = append(call.record, p...)
}

func (s *stream) endRecord() {
	r := s.incoming
	s.incoming = replyParser{}
	switch limit := s.conn.server.config.MaxMessage; {
	case r.call == nil:
		xid, _ := oncrpc.Peek(r.start[:])
		s.conn.mu.Lock()
		s.conn.note(Dropped, xid, 0, int(r.size), errStrayRecord)
		s.conn.mu.Unlock()
	case r.size > int64(limit):
		s.answer(r.call, fmt.Errorf("%w: the reply has %d bytes, and MaxMessage is %d", oncrpc.ErrTooLarge, r.size, limit))
	case r.size%4 != 0:
		s.answer(r.call, fmt.Errorf("%w: the reply has %d bytes, which are not whole words", oncrpc.ErrBadXDR, r.size))
	default:
		s.answer(r.call, nil)
	}
	s.endIfForsaken()
}
