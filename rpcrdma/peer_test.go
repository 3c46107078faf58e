package rpcrdma_test

import (
	"context"
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	peerSlots    = 256
	peerSlotSize = 4096
	peerSendID   = 1 << 32
)

// peer is the other side of a connection, in plain verbs, doing as a test says.
type peer struct {
	t      testing.TB
	ctx    context.Context
	cm     *rdmacm.Conn
	pd     *uverbs.PD
	cq     *uverbs.CQ
	qp     *uverbs.QP
	mrs    []*uverbs.MR
	inbox  []message
	closed bool
}

// message is what a peer received.
type message struct {
	wire.Header
	raw, payload []byte
	invalidated  uint32
}

func (p *peer) setUp(cm *rdmacm.Conn) {
	var err error
	p.cm = cm
	p.pd, err = cm.Device().AllocPD()
	must.OK(p.t, err)
	p.cq, err = cm.Device().CreateCQ(uverbs.CQConfig{Depth: 4 * peerSlots})
	must.OK(p.t, err)
	p.qp, err = cm.CreateQP(p.pd, uverbs.QPConfig{SendCQ: p.cq, RecvCQ: p.cq, SendDepth: 8, RecvDepth: peerSlots, SendSGEs: 1, RecvSGEs: 1})
	must.OK(p.t, err)
	p.t.Cleanup(p.close)
	p.register(make([]byte, peerSlots*peerSlotSize), uverbs.LocalWrite)
	for i := range peerSlots {
		p.postReceive(i)
	}
}

func (p *peer) slot(i int) []byte { return p.mrs[0].Bytes()[i*peerSlotSize:][:peerSlotSize] }

func (p *peer) postReceive(i int) {
	_, err := p.qp.PostRecv([]uverbs.RecvWR{{ID: uint64(i), SGEs: []uverbs.SGE{p.mrs[0].SGE(p.slot(i))}}})
	must.OK(p.t, err)
}

func (p *peer) register(data []byte, access uverbs.Access) *uverbs.MR {
	mr, err := p.pd.Register(data, access)
	must.OK(p.t, err)
	p.mrs = append(p.mrs, mr)
	return mr
}

// offer opens data to the other side.
func (p *peer) offer(data []byte) wire.Segment {
	mr := p.register(data, uverbs.LocalWrite|uverbs.RemoteRead|uverbs.RemoteWrite)
	return wire.Segment{Key: mr.RKey(), Len: uint32(len(data)), Offset: mr.Addr()}
}

func (p *peer) close() {
	if p.closed {
		return
	}
	p.closed = true
	_ = p.cm.Disconnect()
	must.OK(p.t, p.qp.Close())
	must.OK(p.t, p.cq.Close())
	for _, mr := range p.mrs {
		must.OK(p.t, mr.Close())
	}
	must.OK(p.t, p.pd.Close())
	must.OK(p.t, p.cm.Close())
}

// next takes one completion, and keeps it if it is a message.
func (p *peer) next() uverbs.Completion {
	p.t.Helper()
	var completions [1]uverbs.Completion
	_, err := p.cq.Wait(p.ctx, completions[:])
	must.OK(p.t, err)
	c := completions[0]
	if c.ID != peerSendID && c.Status == uverbs.Success {
		m := message{raw: append([]byte(nil), p.slot(int(c.ID))[:c.Len]...)}
		m.payload, _ = m.Parse(m.raw)
		if c.Flags&uverbs.WithInvalidate != 0 {
			m.invalidated = c.Imm
		}
		p.inbox = append(p.inbox, m)
		p.postReceive(int(c.ID))
	}
	return c
}

func (p *peer) receive() message {
	p.t.Helper()
	for len(p.inbox) == 0 {
		c := p.next()
		must.OK(p.t, c.Err())
	}
	m := p.inbox[0]
	p.inbox = p.inbox[1:]
	return m
}

// do runs one request on data, and returns its outcome.
func (p *peer) do(request uverbs.SendWR, data []byte) error {
	p.t.Helper()
	if len(data) > 0 {
		request.SGEs = []uverbs.SGE{p.register(data, uverbs.LocalWrite).SGE(data)}
	}
	request.ID, request.Flags = peerSendID, uverbs.Signaled
	_, err := p.qp.PostSend([]uverbs.SendWR{request})
	must.OK(p.t, err)
	for {
		if c := p.next(); c.ID == peerSendID {
			return c.Err()
		}
	}
}

func (p *peer) send(message []byte) {
	p.t.Helper()
	must.OK(p.t, p.trySend(message))
}

func (p *peer) trySend(message []byte) error { return p.do(uverbs.SendWR{Op: uverbs.OpSend}, message) }

func (p *peer) write(s wire.Segment, data []byte) error {
	return p.do(uverbs.SendWR{Op: uverbs.OpWrite, RKey: s.Key, RemoteAddr: s.Offset}, data)
}

func (p *peer) read(s wire.Segment) ([]byte, error) {
	data := make([]byte, s.Len)
	return data, p.do(uverbs.SendWR{Op: uverbs.OpRead, RKey: s.Key, RemoteAddr: s.Offset}, data)
}

var peerHello = wire.Hello{SendSize: peerSlotSize, RecvSize: peerSlotSize}

// scriptedServer hands a test each connection that a client makes.
type scriptedServer struct {
	t        testing.TB
	listener *rdmacm.Listener
	hello    []byte
}

func listen(t testing.TB, d *rdmatest.Device) *scriptedServer {
	listener, err := rdmacm.Listen(testContext(t), anyPort(d), &strict)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, listener.Close()) })
	return &scriptedServer{t, listener, peerHello.Bytes()}
}

func (s *scriptedServer) accept() *peer {
	p := &peer{t: s.t, ctx: testContext(s.t)}
	cm, err := s.listener.Accept(p.ctx)
	must.OK(s.t, err)
	p.setUp(cm)
	must.OK(s.t, cm.Accept(p.ctx, rdmacm.Params{PrivateData: s.hello}))
	return p
}

// connect returns a client and the server's side of its connection.
func (s *scriptedServer) connect(config rpcrdma.ClientConfig) (*rpcrdma.Client, *peer) {
	accepted := make(chan *peer, 1)
	go func() { accepted <- s.accept() }()
	client := dial(s.t, s.listener.Addr(), config)
	return client, receive(s.t, accepted)
}

// warmUp makes the first call, whose reply grants credits.
func (p *peer) warmUp(client *rpcrdma.Client, grant uint32) {
	ended := start(p.ctx, client, nullCall())
	p.send(replyTo(p.receive(), grant))
	must.OK(p.t, receive(p.t, ended))
}

func words(dst []byte, values ...uint32) []byte {
	var e oncrpc.Encoder
	for _, v := range values {
		e.Uint32(v)
	}
	return append(dst, e.Bytes()...)
}

func rpcReply(xid uint32, results ...uint32) []byte {
	return words(words(nil, xid, 1, 0, 0, 0, 0), results...)
}

// replyTo builds an inline reply with no chunks.
func replyTo(call message, grant uint32, results ...uint32) []byte {
	return append(plainHeader(call.XID, grant), rpcReply(call.XID, results...)...)
}

// replyPlacing builds the reply to a call with one Write chunk, which got n bytes.
func replyPlacing(call message, n uint32) []byte {
	segment := call.Writes[0][0]
	segment.Len = n
	h := wire.Header{XID: call.XID, Version: 1, Credits: 8, Writes: []wire.Chunk{{segment}}}
	return append(h.Append(nil), rpcReply(call.XID, n)...)
}

type scriptedClient struct {
	params rdmacm.Params
}

func (s scriptedClient) dial(t testing.TB, address netip.AddrPort) *peer {
	p := &peer{t: t, ctx: testContext(t)}
	_, err := rdmacm.Dial(p.ctx, address.String(), &strict, func(cm *rdmacm.Conn) (rdmacm.Params, error) {
		p.setUp(cm)
		return s.params, nil
	})
	must.OK(t, err)
	return p
}

var usualClient = scriptedClient{rdmacm.Params{PrivateData: peerHello.Bytes()}}

const rpcCallHeaderLen = 40

func rpcCall(xid, procedure uint32, args []byte) []byte {
	return append((&oncrpc.Call{Program: testProgram, Version: 1, Procedure: procedure}).AppendHeader(nil, xid), args...)
}

// exchange sends a call, and returns the answer.
func (p *peer) exchange(h wire.Header, payload []byte) message {
	p.t.Helper()
	h.Version, h.Credits = wire.Version, max(h.Credits, 1)
	p.send(append(h.Append(nil), payload...))
	m := p.receive()
	equal(p.t, "the answer's XID", m.XID, h.XID)
	if m.Credits == 0 {
		p.t.Fatal("the answer grants no credit")
	}
	return m
}

func plainHeader(xid, credits uint32) []byte {
	return wire.BeginPlain(make([]byte, 0, wire.MinLen), xid, credits)
}
