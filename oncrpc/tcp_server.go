package oncrpc

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/internal/transport/quota"
)

const (
	defaultMaxConnections = 1024
	defaultStallTimeout   = 30 * time.Second
	defaultIdleTimeout    = 6 * time.Minute // Linux's client leaves after five
	// maxEndedConns bounds the connections that have ended and whose handlers still run.
	maxEndedConns = 4096
)

// TCPServer answers calls over TCP. Set its fields before Serve; a zero limit
// means the default. Its methods are safe for concurrent use.
type TCPServer struct {
	Handler Handler
	// MaxConnections is the most connections: 1,024. One more is closed at once.
	MaxConnections int
	// MaxCalls is the most calls of one connection that run at once: 128. Others
	// wait. A connection is not read while its calls hold over MaxMessage bytes.
	MaxCalls int
	// MaxMessage is the largest call or reply: [DefaultMaxMessage]. A larger call
	// ends its connection, and a larger reply becomes [ErrSystem].
	MaxMessage int
	// MaxBuffered bounds the replies that are being built or are not yet sent:
	// 512 MiB, and an eighth of it for one connection. Beyond that, [Reply.Buffer]
	// waits, and so do the further calls of a client with unread replies.
	MaxBuffered int64
	// StallTimeout is how long a peer may take to begin its first call, to finish
	// a message that it has begun, or to take a reply: 30 seconds.
	StallTimeout time.Duration
	// IdleTimeout is how long a connection may stay unused: six minutes.
	IdleTimeout time.Duration

	mu        sync.Mutex
	closed    bool
	listeners map[*net.Listener]struct{}
	conns     map[*tcpConn]struct{}
	connected int           // those of conns that have not ended; the others still have handlers
	gone      chan struct{} // closed when the server is closed and conns is empty
	replies   *quota.Pool
	life      context.Context // ends when the server is closed and no client is connected
	end       context.CancelCauseFunc
}

// Serve accepts connections on listener, and closes it on return. After
// [TCPServer.Shutdown] or [TCPServer.Close] it returns [ErrServerClosed].
func (s *TCPServer) Serve(listener net.Listener) error {
	defer func() { _ = listener.Close() }()
	if s.Handler == nil {
		return errors.New("a TCPServer has no Handler")
	}
	if min(s.MaxConnections, s.MaxCalls, s.MaxMessage) < 0 || s.MaxBuffered < 0 || min(s.StallTimeout, s.IdleTimeout) < 0 || s.MaxMessage > math.MaxInt32/2 {
		return errors.New("a TCPServer has a negative limit, or a MaxMessage of 1 GiB or more")
	}
	if !s.whileOpen(func() { s.listeners[&listener] = struct{}{} }) {
		return ErrServerClosed
	}
	defer s.whileOpen(func() { delete(s.listeners, &listener) })
	var pauses backoff.Backoff
	for {
		socket, err := listener.Accept()
		switch {
		case err == nil:
			pauses.Reset()
			s.admit(socket)
		case !s.whileOpen(func() {}):
			return ErrServerClosed
		case errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE):
			_ = pauses.Wait(context.Background()) // until a connection ends
		default:
			return err
		}
	}
}

// whileOpen runs f under the lock, unless the server is closed.
func (s *TCPServer) whileOpen(f func()) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return false
	}
	if s.gone == nil {
		s.listeners, s.conns, s.gone = map[*net.Listener]struct{}{}, map[*tcpConn]struct{}{}, make(chan struct{})
		s.replies = newReplyMemory(cmp.Or(s.MaxBuffered, defaultMaxBuffered))
		s.life, s.end = context.WithCancelCause(context.Background())
	}
	f()
	return true
}

func (s *TCPServer) admit(socket net.Conn) {
	var conn *tcpConn
	s.whileOpen(func() {
		if s.connected >= cmp.Or(s.MaxConnections, defaultMaxConnections) || len(s.conns)-s.connected >= maxEndedConns {
			return
		}
		s.connected++
		limits := tcpLimits{
			message: cmp.Or(s.MaxMessage, DefaultMaxMessage), calls: cmp.Or(s.MaxCalls, defaultMaxCalls),
			stall: cmp.Or(s.StallTimeout, defaultStallTimeout), idle: cmp.Or(s.IdleTimeout, defaultIdleTimeout), replies: s.replies,
		}
		conn = newTCPConn(s.life, socket, limits, newTCPCalls(limits.message), s.Handler)
		s.conns[conn] = struct{}{}
	})
	if conn == nil {
		_ = socket.Close()
		return
	}
	go func() {
		conn.calls.close(conn.run())
		s.mu.Lock()
		s.connected--
		s.endIfUnreachable()
		s.mu.Unlock()
		conn.inbox.workers.Wait()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.conns, conn)
		if s.closed && len(s.conns) == 0 {
			close(s.gone)
		}
	}()
}

// endIfUnreachable ends the calls that a cache keeps running, once no resend can come.
func (s *TCPServer) endIfUnreachable() {
	if s.closed && s.connected == 0 {
		s.end(ErrServerClosed)
	}
}

// Shutdown stops accepting connections and calls, and returns once the calls
// that it has received are answered and the connections are closed. If ctx ends
// first it returns that error, and [TCPServer.Close] ends the rest.
func (s *TCPServer) Shutdown(ctx context.Context) error {
	s.stop(func(conn *tcpConn) { conn.inbox.drain() })
	select {
	case <-s.gone:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close ends every listener and connection, and with them the handlers'
// contexts. It does not wait for handlers.
func (s *TCPServer) Close() error {
	s.stop(func(conn *tcpConn) {
		conn.end(ErrServerClosed)
		_ = conn.socket.Close()
	})
	s.end(ErrServerClosed)
	return nil
}

func (s *TCPServer) stop(end func(*tcpConn)) {
	s.whileOpen(func() {
		s.closed = true
		for listener := range s.listeners {
			_ = (*listener).Close()
		}
		s.endIfUnreachable()
		if len(s.conns) == 0 {
			close(s.gone)
		}
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	for conn := range s.conns {
		end(conn)
	}
}
