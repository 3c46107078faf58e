package rpcrdma

import (
	"context"
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/responder"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/stream"
)

// streamRelay passes the calls of one connection to its stream.
type streamRelay struct {
	listener *StreamListener
	stream   func() *stream.Conn // made at the first call
}

func (l *StreamListener) newRelay(c *serverConn) responder.Raw {
	r := &streamRelay{listener: l}
	r.stream = sync.OnceValue(func() *stream.Conn {
		s := stream.New(c, c.cm.LocalAddr(), c.cm.RemoteAddr(), l.replyTimeout)
		go l.offer(c.link.Context(), s)
		return s
	})
	return r.serve
}

// relayedCall leads from a request, through the cache, back to its exchange.
type relayedCall struct {
	oncrpc.Peer
	relay    *streamRelay
	exchange *responder.Exchange
	head     []byte // of the reply, unless that is all in the encoder
	err      error
}

var relayedCalls = sync.Pool{New: func() any { return new(relayedCall) }}

// serve sends the reply as the stream's server wrote it, now or for an earlier copy of
// the call.
func (r *streamRelay) serve(ctx context.Context, x *responder.Exchange) {
	call, _ := relayedCalls.Get().(*relayedCall)
	request := x.Request()
	*call = relayedCall{Peer: request.Peer, relay: r, exchange: x, head: []byte{}}
	request.Peer = call
	oncrpc.Serve(ctx, r.listener.cached, request, x.Reply())
	switch {
	case errors.Is(call.err, oncrpc.ErrTooLarge):
		x.Refuse(call.err)
	case call.err != nil && !errors.Is(call.err, oncrpc.ErrBadXDR): // no reply, as over TCP
	case x.Reply().Refused():
		x.SetHeadFromReply()
	default:
		x.SetHead(call.head)
	}
	request.Peer, *call = call.Peer, relayedCall{}
	relayedCalls.Put(call)
}

// pass gives a call to the stream's server. Any error that it returns is what a client
// gets if it calls again.
func (l *StreamListener) pass(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	call, _ := request.Peer.(*relayedCall)
	procedure := l.binding(request)
	itemOffset := procedure.argumentOffset(call.exchange.Message(), &request.Args)
	// The arguments are the server's to judge, so no failure to decode may stay.
	defer request.Args.Reset(nil)
	record, err := call.relay.stream().Exchange(ctx, call.exchange, itemOffset)
	if err != nil {
		call.err = err
		return err
	}
	head, item, tail, found := procedure.splitReply(record, &request.Args)
	if procedure.Once {
		_, _ = reply.Write(head) // the cache sees only the encoder
	} else {
		call.head = head
	}
	if found {
		reply.Bulk(item)
		_, _ = reply.Write(tail)
	}
	return nil
}

// offer gives a stream to Accept, and tells it of the ends that come from outside.
func (l *StreamListener) offer(connection context.Context, s *stream.Conn) {
	select {
	case l.arrivals <- s:
	case <-l.accepting.Done():
		s.Abort(oncrpc.ErrServerClosed)
	case <-connection.Done():
	}
	<-connection.Done()
	s.LoseClient()
	select {
	case <-s.Ended():
	case <-l.serving.Done():
		s.Abort(oncrpc.ErrServerClosed)
	}
}
