package rpcrdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/responder"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// Server answers calls over RDMA. It opens none of its memory to clients. It is
// safe for concurrent use.
type Server struct {
	config  ServerConfig
	handler oncrpc.Handler
	// newRaw, if it is set, gives each connection what takes the place of handler.
	newRaw   func(*serverConn) responder.Raw
	listener *rdmacm.Listener
	// accepting ends with Shutdown or Close, handshakes with Close, and life when the
	// server has stopped and no client is connected.
	accepting, handshakes, life        context.Context
	stopAccepting, stopHandshakes, end context.CancelFunc

	arena                      *frwr.Arena
	domains                    sharedDomains
	memory, handlers, receives *quota.Pool

	// mu may be taken before a connection's lock, and never after.
	mu       sync.Mutex
	events   trace.Recorder // for refusals, and the counts of connections that have ended
	conns    map[*serverConn]struct{}
	open     int // with those still connecting
	stopped  bool
	finished chan struct{} // closed when stopped and nothing is open
}

// Listen binds to ADDR, ADDR:PORT or :PORT. With no address it takes every RDMA
// device. Clients are answered once [Server.Serve] runs.
func Listen(ctx context.Context, address string, handler oncrpc.Handler, config *ServerConfig) (*Server, error) {
	settings, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	if handler == nil {
		return nil, errors.New("rpcrdma: Listen needs a handler")
	}
	if address, err = withPort(address); err != nil {
		return nil, err
	}
	listener, err := rdmacm.Listen(ctx, address, &settings.CM)
	if err != nil {
		return nil, err
	}
	s := &Server{
		config: settings, handler: handler, listener: listener, arena: frwr.NewArena(), domains: sharedDomains{given: settings.Domain},
		events: newRecorder(settings.Trace), conns: map[*serverConn]struct{}{}, finished: make(chan struct{}),
		memory:   quota.NewPool(settings.MaxBuffered, settings.MaxBuffered/connectionShare),
		handlers: quota.NewPool(int64(settings.MaxHandlers), int64(max(settings.MaxHandlers/connectionShare, settings.Credits))),
		receives: quota.NewPool(settings.MaxPinned/16, settings.MaxPinned/16),
	}
	s.accepting, s.stopAccepting = context.WithCancel(context.Background())
	s.handshakes, s.stopHandshakes = context.WithCancel(context.Background())
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// Addr returns the address that the server listens on.
func (s *Server) Addr() netip.AddrPort { return s.listener.Addr() }

// Serve accepts connections. After Shutdown or Close it returns
// [oncrpc.ErrServerClosed]; any other error means that the listener is lost, as
// when its device was removed.
func (s *Server) Serve() error {
	for {
		cm, err := s.listener.Accept(s.accepting)
		switch {
		case err == nil:
			if err := s.countIn(); err != nil {
				s.refuse(cm, err)
			} else {
				go s.serveConn(cm)
			}
		case s.accepting.Err() != nil:
			return oncrpc.ErrServerClosed
		case errors.Is(err, rdmacm.ErrRequestFailed):
			s.noteRefusal(netip.AddrPort{}, err)
		default:
			return err
		}
	}
}

func (s *Server) serveConn(cm *rdmacm.Conn) {
	c := &serverConn{server: s, duplex: duplex{cm: cm}}
	peer, err := c.handshake()
	if err != nil {
		s.refuse(cm, errors.Join(err, c.discard()))
		s.countOut(nil)
		return
	}
	s.mu.Lock()
	s.conns[c] = struct{}{}
	c.locked(func() {
		c.start(peer)
		switch {
		case s.handshakes.Err() != nil:
			c.link.Fail(oncrpc.ErrServerClosed)
		case s.stopped:
			c.closeGently(oncrpc.ErrServerClosed)
		}
	})
	s.mu.Unlock()
	c.run()
}

func (s *Server) countIn() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopped:
		return oncrpc.ErrServerClosed
	case s.open >= s.config.MaxConnections:
		return fmt.Errorf("the server has its MaxConnections of %d", s.config.MaxConnections)
	}
	s.open++
	return nil
}

// countOut takes over the counts of a connection that has ended, if there is one.
func (s *Server) countOut(c *serverConn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c != nil {
		delete(s.conns, c)
		c.locked(func() { s.events.Counts().Add(c.events.Counts()) })
	}
	s.open--
	s.finishIfEmpty()
}

func (s *Server) finishIfEmpty() {
	if s.stopped && s.open == 0 {
		s.end()
		_ = s.arena.Close()
		close(s.finished)
	}
}

func (s *Server) noteRefusal(peer netip.AddrPort, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events.SetPeer(peer)
	s.events.Note(trace.Refused, 0, 0, 0, cause)
}

func (s *Server) refuse(cm *rdmacm.Conn, cause error) {
	s.noteRefusal(cm.RemoteAddr(), cause)
	// Either may fail because the peer has gone, which is just as good.
	_ = cm.Reject(nil)
	_ = cm.Close()
}

// stop closes the listener, and applies end to each connection.
func (s *Server) stop(end func(*serverConn)) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stopped {
		s.stopped = true
		s.stopAccepting()
		err = s.listener.Close()
		s.finishIfEmpty()
	}
	for c := range s.conns {
		end(c)
	}
	return err
}

// Shutdown stops accepting, lets the calls in progress finish and their replies
// arrive, and closes each connection when it has none. A Verbena client learns which of
// its calls were not accepted, and sends those to the next server. If ctx ends first it
// returns ctx's error, and Close ends what is left.
func (s *Server) Shutdown(ctx context.Context) error {
	err := s.stop((*serverConn).Drain)
	select {
	case <-s.finished:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close ends every connection at once, and frees their resources. It ends the
// context of the handlers that still run, and does not wait for them.
func (s *Server) Close() error {
	s.stopHandshakes()
	err := s.stop(func(c *serverConn) { c.Fail(oncrpc.ErrServerClosed) })
	<-s.finished
	return err
}

// Stats returns the counters of all connections, past and present.
func (s *Server) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	total, inFlight, pinned := *s.events.Counts(), 0, s.domains.pinned()
	for c := range s.conns {
		c.locked(func() {
			total.Add(c.events.Counts())
			inFlight, pinned = inFlight+c.answers.Active(), pinned+c.link.Pinned()
		})
	}
	stats := newStats(&total)
	buffered, waits := s.memory.Stats()
	handlers, _ := s.handlers.Stats()
	stats.InFlight, stats.Pinned, stats.Buffered, stats.Handlers = inFlight, pinned, buffered, int(handlers)
	stats.MemoryStalls += waits
	return stats
}
