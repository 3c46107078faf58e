package rpcrdma

import (
	"context"
	"time"

	"github.com/verbena-rdma/verbena/internal/recordmark"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// streamCall is a call on its way through a stream. Its handler waits until the
// server has both read all of it and answered it, in either order.
type streamCall struct {
	x     *exchange
	ctx   context.Context // ends when no client can get the reply any more
	begun time.Duration
	// parts are what is left to read: the record mark, the call up to the data
	// of its bulk item, and the rest.
	parts [3][]byte
	mark  [recordmark.Len]byte

	answered bool
	record   []byte // the reply so far, in the server's arena
	err      error
	finished chan struct{}
}

// exchange has the server answer a call, whose bulk item starts at itemOffset.
// It returns the reply in a buffer of the server's arena.
func (s *stream) exchange(ctx context.Context, x *exchange, itemOffset int) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil || s.clientGone {
		return nil, oncrpc.ErrNotRun
	}
	call := s.spareCalls.take()
	if call == nil {
		call = &streamCall{finished: make(chan struct{}, 1)}
	}
	call.x, call.ctx = x, ctx
	call.parts = [...][]byte{recordmark.Append(call.mark[:0], len(x.message)), x.message[:itemOffset], x.message[itemOffset:]}
	if s.unread.len() == 0 {
		s.unreadSince = time.Since(epoch)
	}
	s.unread.push(call)
	if !s.patrolling {
		s.patrolling = true
		s.patrol.Reset(s.replyTimeout)
	}
	s.readable.Broadcast()

	s.mu.Unlock()
	<-call.finished
	s.mu.Lock()

	record, err := call.record, call.err
	*call = streamCall{finished: call.finished}
	s.spareCalls.put(call)
	return record, err
}

// beginCall makes the next call the one to read, if there is one. A call waits
// for an earlier one with its XID, since their replies would look alike.
func (s *stream) beginCall() bool {
	if s.unread.len() == 0 || s.unanswered[s.unread.first().x.request.XID] != nil {
		return false
	}
	call := s.unread.pop()
	call.begun = time.Since(epoch)
	s.reading, s.unanswered[call.x.request.XID], s.unreadSince = call, call, call.begun
	return true
}

// readCall stops before a bulk item. A buffered reader is then empty when the
// server asks for the data, and has it copied straight to its place.
func (s *stream) readCall(p []byte) (n int) {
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
		s.endIfForsaken()
	}
	return n
}

// answer ends the wait for a call's reply: with its record, or else with err.
func (s *stream) answer(call *streamCall, err error) {
	if err != nil {
		// The arena's own buffer, freed once.
		_ = s.conn.server.arena.Free(call.record)
		call.record = nil
	}
	call.answered, call.err = true, err
	delete(s.unanswered, call.x.request.XID)
	if s.unread.len() > 0 {
		s.readable.Broadcast()
	}
	s.finishIfDone(call)
}

func (s *stream) finishIfDone(call *streamCall) {
	if call.answered && s.reading != call {
		call.finished <- struct{}{}
	}
}

func (s *stream) withdrawUnread() {
	for s.unread.len() > 0 {
		call := s.unread.pop()
		call.err = oncrpc.ErrNotRun
		call.finished <- struct{}{}
	}
}
