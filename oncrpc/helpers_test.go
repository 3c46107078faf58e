package oncrpc

import (
	"bufio"
	"context"
	"errors"
	"log/slog"
	"net"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/transport/recordmark"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler)) // handlers panic on purpose
	goleak.VerifyTestMain(m)
}

func words(values ...uint32) []byte {
	var e Encoder
	for _, v := range values {
		e.Uint32(v)
	}
	return e.Bytes()
}

var echo = HandlerFunc(func(_ context.Context, request *Request, reply *Reply) error {
	reply.Bulk(request.Args.Bulk())
	return nil
})

func echoCall(data []byte) *Call {
	call := &Call{Program: 7, Version: 1, Procedure: 1, Buffers: [][]byte{make([]byte, len(data))}}
	call.Args.Bulk(data)
	return call
}

func callMessage(call *Call, xid uint32) []byte {
	return call.Args.AppendTo(call.AppendHeader(nil, xid))
}

// answer runs one call message through a handler, and returns the reply message.
func answer(ctx context.Context, handler Handler, peer Peer, message []byte) []byte {
	request, reply := Request{Peer: peer}, Reply{}
	request.Parse(message)
	Serve(ctx, handler, &request, &reply)
	return reply.AppendTo(reply.AppendHeader(nil, request.XID))
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener := must.Value(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func serve(t *testing.T, server *TCPServer) string {
	t.Helper()
	listener, ended := listen(t), make(chan error)
	go func() { ended <- server.Serve(listener) }()
	t.Cleanup(func() {
		_ = server.Close()
		must.Match(t, <-ended, ErrServerClosed)
	})
	return listener.Addr().String()
}

func dial(t *testing.T, address string, config *TCPConfig) *TCPClient {
	t.Helper()
	client := must.Value(DialTCP(t.Context(), address, config))
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// rawPeer is the scripted end of a connection.
type rawPeer struct {
	net.Conn
	reader *bufio.Reader
}

func newRawPeer(t *testing.T, conn net.Conn) rawPeer {
	t.Helper()
	t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	return rawPeer{conn, bufio.NewReader(conn)}
}

func dialRaw(t *testing.T, address string) rawPeer {
	t.Helper()
	return newRawPeer(t, must.Value(new(net.Dialer).DialContext(t.Context(), "tcp", address)))
}

func (p rawPeer) send(message []byte) {
	must.Value(p.Write(append(recordmark.Append(nil, len(message)), message...)))
}

func (p rawPeer) receive() []byte { return must.Value(readRecord(p.reader, nil, DefaultMaxMessage)) }

func (p rawPeer) wantClosed(t *testing.T) {
	t.Helper()
	_, err := p.reader.ReadByte()
	if timeout, ok := errors.AsType[net.Error](err); err == nil || ok && timeout.Timeout() {
		t.Fatalf("the connection is still open: %v", err)
	}
}

// gate is a handler that echoes, but holds calls of procedure 2 until it opens.
type gate struct{ entered, open chan struct{} }

func newGate() gate { return gate{make(chan struct{}, 1000), make(chan struct{})} }

func (g gate) ServeRPC(ctx context.Context, request *Request, reply *Reply) error {
	if request.Procedure == 2 {
		g.entered <- struct{}{}
		select {
		case <-g.open:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return echo(ctx, request, reply)
}

func heldCall() *Call {
	call := echoCall([]byte("held"))
	call.Procedure = 2
	return call
}

// finishAll waits for n calls of a pipeline.
func finishAll(t *testing.T, p Pipeline, n int) []*Call {
	t.Helper()
	done := make([]*Call, n)
	for got := 0; got < n; {
		more := must.Value(p.Wait(t.Context(), done[got:]))
		if got += more; more == 0 {
			t.Fatalf("%d of %d calls came back", got, n)
		}
	}
	return done
}
