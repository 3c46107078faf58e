package rpcrdma_test

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/transport/recordmark"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

const (
	nfsProgram = 100003

	nfsGetAttr  = 1
	nfsReadLink = 5
	nfsRead     = 6
	nfsWrite    = 7
	nfsSymLink  = 10
	nfsRemove   = 12
)

// streamRig lets a test play both the server behind a StreamListener and its clients.
type streamRig struct {
	t testing.TB
	*rpcrdma.StreamListener
	journal
}

func newStreamRig(t testing.TB, address string, binding rpcrdma.Binding, config rpcrdma.StreamConfig) *streamRig {
	r := &streamRig{t: t}
	config.CM, config.Trace = strict, r.trace
	var err error
	r.StreamListener, err = rpcrdma.ListenStream(testContext(t), address, binding, &config)
	must.OK(t, err)
	t.Cleanup(func() {
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		_ = r.Shutdown(ended) // it reports only that it did not wait
	})
	return r
}

func (r *streamRig) address() netip.AddrPort { return r.Addr().(*net.TCPAddr).AddrPort() }

// served is the server's end of a connection.
type served struct {
	t testing.TB
	net.Conn
	in *bufio.Reader
}

func (r *streamRig) accept() *served {
	r.t.Helper()
	conn, err := r.Accept()
	must.OK(r.t, err)
	must.OK(r.t, conn.SetDeadline(time.Now().Add(waitLimit)))
	return &served{r.t, conn, bufio.NewReader(conn)}
}

// connect returns both ends of a connection that has carried one call.
func (r *streamRig) connect() (*peer, *served) {
	r.t.Helper()
	client := usualClient.dial(r.t, r.address())
	client.post(wire.Header{}, rpcCall(0, procNull, nil))
	server := r.accept()
	server.read()
	server.write(rpcReply(0))
	client.wantReply(rpcReply(0))
	return client, server
}

// awaitCalls waits until the listener has had n calls since it began.
func (r *streamRig) awaitCalls(n int) {
	r.t.Helper()
	must.Eventually(r.t, "the calls have come", func() bool { return len(r.of(rpcrdma.CallReceived)) == n })
}

func (s *served) read() []byte {
	s.t.Helper()
	take := func(n int) []byte {
		data := make([]byte, n)
		_, err := io.ReadFull(s.in, data)
		must.OK(s.t, err)
		return data
	}
	size, last := recordmark.Parse(take(recordmark.Len))
	equal(s.t, "whether the call is one fragment", last, true)
	return take(size)
}

func (s *served) wantCall(want []byte) {
	s.t.Helper()
	wantBytes(s.t, "the call", s.read(), want)
}

func (s *served) write(reply []byte) {
	s.t.Helper()
	_, err := s.Write(marked(reply))
	must.OK(s.t, err)
}

func marked(record []byte) []byte { return append(recordmark.Append(nil, len(record)), record...) }

func wantBytes(t failer, what string, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("%s has the %d bytes %.64x; want the %d bytes %.64x", what, len(got), got, len(want), want)
	}
}

// post sends a call, and does not wait for its answer.
func (p *peer) post(h wire.Header, call []byte) {
	p.t.Helper()
	h.XID, _ = oncrpc.Peek(call)
	h.Version, h.Credits = wire.Version, 1
	p.send(append(h.Append(nil), call...))
}

func (p *peer) wantReply(want []byte) message {
	p.t.Helper()
	m := p.receive()
	wantBytes(p.t, "the reply", m.payload, want)
	return m
}

// wantSilentEnd waits for the connection to end with no further message.
func (p *peer) wantSilentEnd() {
	p.t.Helper()
	receive(p.t, p.cm.Context().Done())
	must.OK(p.t, p.qp.Fail())
	p.next()
	equal(p.t, "the number of messages before the end", len(p.inbox), 0)
}

func nfsCall(xid, procedure uint32, args []byte) []byte {
	return append((&oncrpc.Call{Program: nfsProgram, Version: 3, Procedure: procedure}).AppendHeader(nil, xid), args...)
}

func opaque(dst, data []byte) []byte {
	return append(append(words(dst, uint32(len(data))), data...), oncrpc.Padding(len(data))...)
}

// attributed starts the results of READ or READLINK.
func attributed(xid uint32) []byte { return append(rpcReply(xid, 0, 1), noise(84, 84)...) }

func readReply(xid uint32, data []byte) []byte {
	return opaque(words(attributed(xid), uint32(len(data)), 1), data)
}

func writeArgs(data []byte) []byte {
	return opaque(words(opaque(nil, []byte("handle")), 0, 0, uint32(len(data)), 2), data)
}

func symLinkArgs(target []byte) []byte {
	names := opaque(opaque(nil, []byte("handle")), []byte("link"))
	// A mode and a size; the server's time, and the client's.
	return opaque(words(names, 1, 0o777, 0, 0, 1, 0, 9, 1, 2, 1700000000, 5), target)
}
