package stream

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/transport/recordmark"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// peekLen is enough of a message for [oncrpc.Peek].
const peekLen = 8

var errStrayRecord = errors.New("the server wrote a record that is not the reply to a call in progress")

// replyParser is the state of the record that the server is writing, which may
// come cut at any byte.
type replyParser struct {
	mark       [recordmark.Len]byte
	markFilled int
	left       int // of the fragment, once its mark is whole
	last       bool

	start [peekLen]byte
	size  int64       // of the record so far
	call  *streamCall // that it answers; nil until start is whole, or if none
}

// parse takes some bytes from the front of p, and returns the rest.
func (s *Conn) parse(p []byte) []byte {
	r := &s.incoming
	var n int
	switch {
	case r.markFilled < recordmark.Len:
		n = copy(r.mark[r.markFilled:], p)
		r.markFilled += n
		if r.markFilled < recordmark.Len {
			return p[n:]
		}
		r.left, r.last = recordmark.Parse(r.mark[:])
	case r.size < peekLen:
		n = copy(r.start[r.size:], p[:min(len(p), r.left)])
		r.size, r.left = r.size+int64(n), r.left-n
		if r.size == peekLen {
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
		r.markFilled = 0
		if r.last {
			s.endRecord()
		}
	}
	return p[n:]
}

// gather adds bytes, already counted, to the reply that they belong to. This is
// the only copy of its data.
func (s *Conn) gather(p []byte) {
	r, call := &s.incoming, s.incoming.call
	if call == nil {
		return
	}
	size := r.size + int64(r.left)
	if size > call.x.Room() {
		return
	}
	if call.record == nil {
		if !r.last {
			size = call.x.Room()
		}
		call.record = call.x.Alloc(int(size))[:0]
	}
	call.record = append(call.record, p...)
}

func (s *Conn) endRecord() {
	r := s.incoming
	s.incoming = replyParser{}
	switch {
	case r.call == nil:
		xid, _ := oncrpc.Peek(r.start[:])
		s.transport.NoteDropped(xid, int(r.size), errStrayRecord)
	case r.size > r.call.x.Room():
		s.answer(r.call, fmt.Errorf("%w: the reply has %d bytes, and the call's chunks and MaxMessage leave room for at most %d",
			oncrpc.ErrTooLarge, r.size, r.call.x.Room()))
	case r.size%4 != 0:
		s.answer(r.call, fmt.Errorf("%w: the reply has %d bytes, which are not whole words", oncrpc.ErrBadXDR, r.size))
	default:
		s.answer(r.call, nil)
	}
	s.endIfClientGone()
}
