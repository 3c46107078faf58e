package rpcrdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/stream"
)

// StreamConfig holds the settings of a [StreamListener]. A nil one, like each
// zero field, means the default.
type StreamConfig struct {
	ServerConfig
	// ReplyTimeout is how long the server may leave a call unanswered, or leave
	// calls waiting and read none. The connection is then closed, which is how
	// RDMA tells a client that a reply is lost. The server may still answer a
	// [Procedure.Once] call, for the client's resend. The default is 2 minutes.
	ReplyTimeout time.Duration
	// CacheBytes bounds the replies that are kept for [Procedure.Once]. The
	// default is that of [oncrpc.CacheConfig.MaxBytes].
	CacheBytes int
}

// StreamListener is a [net.Listener] that lets an ONC RPC server for TCP serve
// over RDMA. Its connections carry record-marked messages (RFC 5531, section
// 11) and have a [*net.TCPAddr] at each end. It and they are safe for
// concurrent use.
//
// Each call is one fragment, and a Read returns bytes of only one call. Replies
// may come in any order and in any number of fragments, and Write never blocks.
// When a client goes away, Read returns [io.EOF] once the calls that were read
// have been answered, so that their replies can be kept for its return.
type StreamListener struct {
	server       *Server
	binding      Binding
	replyTimeout time.Duration
	cached       oncrpc.Handler // pass, behind the cache
	arrivals     chan *stream.Conn

	// accepting ends with the error for Accept, and serving after Shutdown.
	accepting, serving         context.Context
	stopAccepting, stopServing context.CancelCauseFunc
	served                     chan struct{} // closed when server.Serve has returned
}

// ListenStream binds as [Listen] does. binding describes the programs that are
// served, as [NFS3] does. With a nil one, no reply is kept and none has a bulk
// item, so that long replies need a Reply chunk.
func ListenStream(ctx context.Context, address string, binding Binding, config *StreamConfig) (*StreamListener, error) {
	settings := *cmp.Or(config, &StreamConfig{})
	if settings.ReplyTimeout < 0 || settings.CacheBytes < 0 {
		return nil, fmt.Errorf("rpcrdma: ReplyTimeout (%v) and CacheBytes (%d) cannot be negative", settings.ReplyTimeout, settings.CacheBytes)
	}
	if binding == nil {
		binding = func(*oncrpc.Request) Procedure { return Procedure{} }
	}
	l := &StreamListener{
		binding: binding, replyTimeout: cmp.Or(settings.ReplyTimeout, 2*time.Minute),
		arrivals: make(chan *stream.Conn), served: make(chan struct{}),
	}
	l.cached = oncrpc.CacheReplies(oncrpc.HandlerFunc(l.pass), &oncrpc.CacheConfig{
		Keep: func(call *oncrpc.Request) bool { return binding(call).Once }, MaxBytes: settings.CacheBytes,
	})
	var err error
	if l.server, err = Listen(ctx, address, l.cached, &settings.ServerConfig); err != nil {
		return nil, err
	}
	l.server.newRaw = l.newRelay
	l.accepting, l.stopAccepting = context.WithCancelCause(context.Background())
	l.serving, l.stopServing = context.WithCancelCause(context.Background())
	go func() {
		defer close(l.served)
		l.stopAccepting(l.server.Serve())
	}()
	return l, nil
}

// Accept returns the next connection, once its first call has come. After Close
// or Shutdown its error matches [net.ErrClosed].
func (l *StreamListener) Accept() (net.Conn, error) {
	if l.accepting.Err() == nil {
		select {
		case s := <-l.arrivals:
			return s, nil
		case <-l.accepting.Done():
		}
	}
	return nil, &net.OpError{Op: "accept", Net: stream.Network, Addr: l.Addr(), Err: context.Cause(l.accepting)}
}

// Addr returns the address that l listens on, as a [*net.TCPAddr].
func (l *StreamListener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.server.Addr()) }

// Stats returns the counters of all connections, past and present.
func (l *StreamListener) Stats() Stats { return l.server.Stats() }

// Close stops accepting. As with TCP, the connections that Accept has returned
// live on until each is closed. Closing twice does no harm.
func (l *StreamListener) Close() error {
	l.stopAccepting(net.ErrClosed)
	err := l.server.stop((*serverConn).drainIfUnused)
	<-l.served
	return err
}

// Shutdown is Close, and then ends each connection when its calls in progress
// have been answered. If ctx ends first, it ends the rest at once and returns
// ctx's error. Either way, all RDMA resources are free when it returns.
func (l *StreamListener) Shutdown(ctx context.Context) error {
	err := errors.Join(l.Close(), l.server.Shutdown(ctx), l.server.Close())
	l.stopServing(oncrpc.ErrServerClosed)
	return err
}
