// Package stream is the net.Conn through which a server for TCP reads calls that came
// over RDMA, and writes their replies.
package stream

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/queue"
)

// Network is that of a Conn's errors.
const Network = "rdma"

var errReplyTimeout = errors.New("the server left a call unread or unanswered for longer than ReplyTimeout")

// Transport is the connection behind a Conn. Its methods take the connection's lock.
type Transport interface {
	// Drain ends it once the replies have arrived, and Fail at once.
	Drain()
	Fail(cause error)
	// NoteDropped reports a record that was ignored.
	NoteDropped(xid uint32, size int, cause error)
}

// Conn has no buffer of its own: the handler of each call waits while Read takes the
// call from where RDMA put it, and until Write has put the reply where RDMA can take it.
type Conn struct {
	transport     Transport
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

	unread     queue.FIFO[*streamCall]
	reading    *streamCall
	unanswered map[uint32]*streamCall // by XID, from the first byte read
	incoming   replyParser
	spareCalls queue.Spares[streamCall]

	replyTimeout time.Duration
	replyTimer   *time.Timer
	timing       bool // replyTimer runs
	// unreadSince is when the server last began to read a call, or had none left.
	unreadSince time.Duration
}

// epoch makes reading the clock one monotonic reading, where time.Now takes two.
var epoch = time.Now()

func New(transport Transport, local, remote netip.AddrPort, replyTimeout time.Duration) *Conn {
	s := &Conn{
		transport: transport, local: net.TCPAddrFromAddrPort(local), remote: net.TCPAddrFromAddrPort(remote),
		ended: make(chan struct{}), unanswered: map[uint32]*streamCall{}, replyTimeout: replyTimeout,
	}
	s.readable.L = &s.mu
	s.readTimer, s.replyTimer = queues.StoppedTimer(s.wakeReaders), queues.StoppedTimer(s.checkReplyTimeout)
	return s
}

// Ended is closed when the stream has ended.
func (s *Conn) Ended() <-chan struct{} { return s.ended }

func (s *Conn) wakeReaders() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readable.Broadcast()
}

func (s *Conn) LocalAddr() net.Addr  { return s.local }
func (s *Conn) RemoteAddr() net.Addr { return s.remote }

func (s *Conn) opError(op string, err error) error {
	if err == io.EOF {
		if op == "read" {
			return err
		}
		err = io.ErrClosedPipe
	}
	return &net.OpError{Op: op, Net: Network, Source: s.local, Addr: s.remote, Err: err}
}

// obstacle returns why a Read or a Write cannot go on, if so.
func (s *Conn) obstacle(deadline time.Time) error {
	switch {
	case s.closed:
		return net.ErrClosed
	case !deadline.IsZero() && time.Until(deadline) <= 0:
		return os.ErrDeadlineExceeded
	}
	return s.err
}

func (s *Conn) Read(p []byte) (int, error) {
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

func (s *Conn) Write(p []byte) (int, error) {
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

func (s *Conn) SetDeadline(t time.Time) error {
	return s.setDeadlines(t, &s.readDeadline, &s.writeDeadline)
}
func (s *Conn) SetReadDeadline(t time.Time) error  { return s.setDeadlines(t, &s.readDeadline) }
func (s *Conn) SetWriteDeadline(t time.Time) error { return s.setDeadlines(t, &s.writeDeadline) }

func (s *Conn) setDeadlines(t time.Time, deadlines ...*time.Time) error {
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
func (s *Conn) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.opError("close", net.ErrClosed)
	}
	s.closed = true
	s.end(net.ErrClosed)
	return nil
}

// Abort ends the stream at once.
func (s *Conn) Abort(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.end(cause)
}

// end gives up every call, and has the connection close.
func (s *Conn) end(cause error) {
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
	s.replyTimer.Stop()
	s.readTimer.Stop()
	s.readable.Broadcast()
	close(s.ended)
	s.transport.Drain()
}

// LoseClient keeps the stream open only for the calls that the server has seen.
func (s *Conn) LoseClient() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clientGone = true
	s.withdrawUnread()
	s.endIfClientGone()
}

func (s *Conn) endIfClientGone() {
	if s.clientGone && s.reading == nil && len(s.unanswered) == 0 {
		s.end(io.EOF)
	}
}

// checkReplyTimeout ends the connection of a server that has stalled (RFC 8166, section
// 4.5.4). The stream stays open while the client's resend could get a late reply.
func (s *Conn) checkReplyTimeout() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timing = s.unread.Len() > 0 || s.reading != nil || len(s.unanswered) > 0
	if !s.timing {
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
		s.replyTimer.Reset(left)
		return
	}
	s.transport.Fail(errReplyTimeout)
	if s.replyIsWanted() {
		s.replyTimer.Reset(s.replyTimeout)
	} else {
		s.end(errReplyTimeout)
	}
}

func (s *Conn) replyIsWanted() bool {
	for _, call := range s.unanswered {
		if call.ctx.Err() == nil {
			return true
		}
	}
	return false
}
