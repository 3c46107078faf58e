package stream

import (
	"context"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/recordmark"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/responder"
)

// streamCall is a call on its way through a stream. Its handler waits until the
// server has both read all of it and answered it, in either order.
type streamCall struct {
	x     *responder.Exchange
	xid   uint32
	ctx   context.Context // ends when no client can get the reply any more
	begun time.Duration
	// parts are what is left to read: the record mark, the call up to the data
	// of its bulk item, and the rest.
	parts [3][]byte
	mark  [recordmark.Len]byte

	answered bool
	record   []byte // the reply so far, in memory of x
	err      error
	finished chan struct{}
}

// Exchange has the server answer a call, whose bulk item starts at itemOffset.
// It returns the reply in memory of x. A call that it has not begun to read ends with ctx.
func (s *Conn) Exchange(ctx context.Context, x *responder.Exchange, itemOffset int) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil || s.clientGone {
		return nil, oncrpc.ErrNotRun
	}
	call := s.spareCalls.Take()
	if call == nil {
		call = &streamCall{finished: make(chan struct{}, 1)}
	}
	call.x, call.xid, call.ctx = x, x.Request().XID, ctx
	message := x.Message()
	call.parts = [...][]byte{recordmark.Append(call.mark[:0], len(message)), message[:itemOffset], message[itemOffset:]}
	if s.unread.Len() == 0 {
		s.unreadSince = time.Since(epoch)
	}
	s.unread.Push(call)
	if !s.timing {
		s.timing = true
		s.replyTimer.Reset(s.replyTimeout)
	}
	s.readable.Broadcast()

	s.mu.Unlock()
	select {
	case <-call.finished:
	case <-ctx.Done():
		s.withdraw(call)
		<-call.finished
	}
	s.mu.Lock()

	record, err := call.record, call.err
	*call = streamCall{finished: call.finished}
	s.spareCalls.Put(call)
	return record, err
}

// beginCall makes the next call the one to read, if there is one. A call waits
// for an earlier one with its XID, since their replies would look alike.
func (s *Conn) beginCall() bool {
	if s.unread.Len() == 0 || s.unanswered[s.unread.First().xid] != nil {
		return false
	}
	call := s.unread.Pop()
	call.begun = time.Since(epoch)
	s.reading, s.unanswered[call.xid], s.unreadSince = call, call, call.begun
	return true
}

// readCall stops before a bulk item. A buffered reader is then empty when the
// server asks for the data, and has it copied straight to its place.
func (s *Conn) readCall(p []byte) (n int) {
	call := s.reading
	parts := call.parts[:2]
	if len(call.parts[1]) == 0 {
		parts = call.parts[2:]
	}
	for i, part := range parts {
		copied := copy(p[n:], part)
		parts[i], n = part[copied:], n+copied
	}
	if len(call.parts[1])+len(call.parts[2]) == 0 {
		s.reading = nil
		s.finishIfDone(call)
		s.endIfClientGone()
	}
	return n
}

// answer ends the wait for a call's reply: with its record, or else with err.
func (s *Conn) answer(call *streamCall, err error) {
	if err != nil {
		call.record = nil
	}
	call.answered, call.err = true, err
	delete(s.unanswered, call.xid)
	if s.unread.Len() > 0 {
		s.readable.Broadcast()
	}
	s.finishIfDone(call)
}

func (s *Conn) finishIfDone(call *streamCall) {
	if call.answered && s.reading != call {
		call.finished <- struct{}{}
	}
}

func (s *Conn) withdrawUnread() {
	for s.unread.Len() > 0 {
		s.unread.Pop().endUnrun()
	}
}

func (s *Conn) withdraw(call *streamCall) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unread.Keep(func(other *streamCall) bool {
		if other == call {
			call.endUnrun()
		}
		return other != call
	})
	s.readable.Broadcast() // the next may not have its XID
}

func (call *streamCall) endUnrun() {
	call.err = oncrpc.ErrNotRun
	call.finished <- struct{}{}
}
