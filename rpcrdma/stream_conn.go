package rpcrdma

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

const streamNetwork = "rdma"

var errReplyTimeout = errors.New("the server left a call unread or unanswered for longer than ReplyTimeout")

// stream is the [net.Conn] of one connection. It has no buffer of its own: the
// handler of each call waits while Read takes the call from where RDMA put it,
// and until Write has put the reply where RDMA can take it.
type stream struct {
	conn          *conn
	local, remote net.Addr
	ended         chan struct{} // closed when err is set

	// mu may be taken before the connection's lock, and never after.
	mu       sync.Mutex
	readable sync.Cond
	// err is why the stream ended. From then on it holds no call.
	err        error
	closed     bool // by Close
	clientGone bool

	readDeadline, writeDeadline time.Time
	readTimer                   *time.Timer

	unread     fifo[*streamCall]
	reading    *streamCall
	unanswered map[uint32]*streamCall // by XID, from the first byte read
	incoming   replyParser
	spareCalls spares[streamCall]

	replyTimeout time.Duration
	patrol       *time.Timer
	patrolling   bool
	// unreadSince is when the server last began to read a call, or had none left.
	unreadSince time.Duration
}

func newStream(c *conn, replyTimeout time.Duration) *stream {
	s := &stream{
		conn: c, local: net.TCPAddrFromAddrPort(c.cm.LocalAddr()), remote: net.TCPAddrFromAddrPort(c.peer),
		ended: make(chan struct{}), unanswered: map[uint32]*streamCall{}, replyTimeout: replyTimeout,
	}
	s.readable.L = &s.mu
	s.readTimer, s.patrol = stoppedTimer(s.wakeReaders), stoppedTimer(s.inspect)
	return s
}

func stoppedTimer(f func()) *time.Timer {
	timer := time.AfterFunc(time.Hour, f)
	timer.Stop()
	return timer
}

func (s *stream) wakeReaders() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readable.Broadcast()
}

func (s *stream) LocalAddr() net.Addr  { return s.local }
func (s *stream) RemoteAddr() net.Addr { return s.remote }

func (s *stream) opError(op string, err error) error {
	if err == io.EOF {
		if op == "read" {
			return err
		}
		err = io.ErrClosedPipe
	}
	return &net.OpError{Op: op, Net: streamNetwork, Source: s.local, Addr: s.remote, Err: err}
}

// obstacle returns why a Read or a Write cannot go on, if so.
func (s *stream) obstacle(deadline time.Time) error {
	switch {
	case s.closed:
		return net.ErrClosed
	case !deadline.IsZero() && time.Until(deadline) <= 0:
		return os.ErrDeadlineExceeded
	}
	return s.err
}

func (s *stream) Read(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		if err := s.obstacle(s.readDeadline); err != nil {
			return 0, s.opError("read", err)
		}
		if len(p) == 0 {
			return 0, nil
		}
		if s.reading != nil || s.beginCall() {
			return s.readCall(p), nil
		}
		if !s.readDeadline.IsZero() {
			s.readTimer.Reset(time.Until(s.readDeadline))
		}
		s.readable.Wait()
	}
}

func (s *stream) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.obstacle(s.writeDeadline); err != nil {
		return 0, s.opError("write", err)
	}
	for rest := p; len(rest) > 0 && s.err == nil; {
		rest = s.parse(rest)
	}
	return len(p), nil
}

func (s *stream) SetDeadline(t time.Time) error {
	return s.setDeadlines(t, &s.readDeadline, &s.writeDeadline)
}
func (s *stream) SetReadDeadline(t time.Time) error  { return s.setDeadlines(t, &s.readDeadline) }
func (s *stream) SetWriteDeadline(t time.Time) error { return s.setDeadlines(t, &s.writeDeadline) }

func (s *stream) setDeadlines(t time.Time, deadlines ...*time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.opError("set", net.ErrClosed)
	}
	for _, deadline := range deadlines {
		*deadline = t
	}
	s.readable.Broadcast()
	return nil
}

// Close lets the replies that were written reach the client, as TCP does.
func (s *stream) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.opError("close", net.ErrClosed)
	}
	s.closed = true
	s.end(net.ErrClosed)
	return nil
}

func (s *stream) abort(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.end(cause)
}

// end gives up every call, and has the connection close.
func (s *stream) end(cause error) {
	if s.err != nil {
		return
	}
	s.err = cause
	s.withdrawUnread()
	s.incoming = replyParser{}
	if call := s.reading; call != nil {
		s.reading = nil
		s.finishIfDone(call)
	}
	for _, call := range s.unanswered {
		// It may have run, so a client that sends it again learns only that.
		s.answer(call, oncrpc.ErrSystem)
	}
	s.patrol.Stop()
	s.readTimer.Stop()
	s.readable.Broadcast()
	close(s.ended)

	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	s.conn.beginDrain()
}

// loseClient keeps the stream open only for the calls that the server has seen.
func (s *stream) loseClient() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clientGone = true
	s.withdrawUnread()
	s.endIfForsaken()
}

func (s *stream) endIfForsaken() {
	if s.clientGone && s.reading == nil && len(s.unanswered) == 0 {
		s.end(io.EOF)
	}
}

// inspect ends the connection of a server that has stalled (RFC 8166, section
// 4.5.4). The stream stays open while the client's resend could get a late reply.
func (s *stream) inspect() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.patrolling = s.unread.len() > 0 || s.reading != nil || len(s.unanswered) > 0; !s.patrolling {
		return
	}
	oldest := s.unreadSince
	for _, call := range s.unanswered {
		oldest = min(oldest, call.begun)
	}
	if s.reading != nil {
		oldest = min(oldest, s.reading.begun)
	}
	if left := oldest + s.replyTimeout - time.Since(epoch); left > 0 {
		s.patrol.Reset(left)
		return
	}
	s.conn.mu.Lock()
	s.conn.fail(errReplyTimeout)
	s.conn.mu.Unlock()
	if s.replyIsWanted() {
		s.patrol.Reset(s.replyTimeout)
	} else {
		s.end(errReplyTimeout)
	}
}

func (s *stream) replyIsWanted() bool {
	for _, call := range s.unanswered {
		if call.ctx.Err() == nil {
			return true
		}
	}
	return false
}
