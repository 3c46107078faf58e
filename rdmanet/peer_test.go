package rdmanet_test

import (
	"net"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/rdmanet/internal/rsocket"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// rawPeer dials with plain verbs, and sends what it is told to.
type rawPeer struct {
	t      *testing.T
	qp     *uverbs.QP
	theirs rsocket.Hello
}

func dialRaw(t *testing.T, l net.Listener) *rawPeer {
	p := &rawPeer{t: t}
	cm := must.Value(rdmacm.Dial(must.Context(t), l.Addr().String(), nil, func(cm *rdmacm.Conn) (rdmacm.Params, error) {
		pd, cq := must.Value(cm.Device().AllocPD()), must.Value(cm.Device().CreateCQ(uverbs.CQConfig{}))
		mr := must.Value(pd.Register(make([]byte, 4096), uverbs.RemoteWrite))
		p.qp = must.Value(cm.CreateQP(pd, uverbs.QPConfig{SendCQ: cq, RecvCQ: must.Value(cm.Device().CreateCQ(uverbs.CQConfig{})), MaxInline: 64}))
		must.Value(p.qp.PostRecv(make([]uverbs.RecvWR, 16)))
		target := rsocket.Target{Addr: mr.Addr(), Key: mr.RKey(), Len: 16}
		return rdmacm.Params{PrivateData: rsocket.Hello{Credits: 16, List: target, First: target}.Bytes()}, nil
	}))
	t.Cleanup(func() { must.OK(t, cm.Close()) })
	p.theirs = must.Value(rsocket.ParseHello(cm.Peer().PrivateData))
	return p
}

func (p *rawPeer) send(op uverbs.Opcode, m rsocket.Message, to rsocket.Target, bytes string) uverbs.Status {
	must.Value(p.qp.PostSend([]uverbs.SendWR{{Op: op, Flags: uverbs.Signaled, Imm: uint32(m), RemoteAddr: to.Addr, RKey: to.Key, Inline: []byte(bytes)}}))
	var done [1]uverbs.Completion
	must.Value(p.qp.Config().SendCQ.Wait(must.Context(p.t), done[:]))
	return done[0].Status
}

func TestABadMessageEndsTheStreamThere(t *testing.T) {
	const update = 4 << 29
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listen(t, d, nil)
		for phrase, send := range map[string]func(*rawPeer){
			"announced 9 bytes": func(p *rawPeer) { p.send(uverbs.OpWriteImm, 9, p.theirs.First, "") },
			"more credits":      func(p *rawPeer) { p.send(uverbs.OpWriteImm, update|17, p.theirs.List, "") },
			"offered 0 bytes":   func(p *rawPeer) { p.send(uverbs.OpWriteImm, update|16, p.theirs.List, "into the wrong..") },
			"used a Send":       func(p *rawPeer) { p.send(uverbs.OpSendImm, 0, p.theirs.First, "") },
		} {
			peer, server := dialRaw(t, l), accept(t, l)
			peer.send(uverbs.OpWriteImm, 4, peer.theirs.First, "good")
			send(peer)
			peer.send(uverbs.OpWriteImm, rsocket.Disconnect, rsocket.Target{}, "")
			must.OK(t, expect(server, []byte("good")))
			err := errorOf(server.Read(make([]byte, 1)))
			wantOpError(t, err, "read", syscall.ECONNRESET)
			must.Explain(t, err, rdmanet.ErrProtocol, phrase)
		}
	})
}

func TestAPeerReachesOnlyItsOwnBufferAndList(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listen(t, d, nil)
		other, othersServer := dialRaw(t, l), accept(t, l)
		for name, aim := range map[string]func(rsocket.Hello) rsocket.Target{
			"another's buffer":  func(rsocket.Hello) rsocket.Target { return other.theirs.First },
			"before its buffer": func(h rsocket.Hello) rsocket.Target { h.First.Addr--; return h.First },
			"beyond its list":   func(h rsocket.Hello) rsocket.Target { h.List.Addr += rsocket.ListSize; return h.List },
		} {
			peer := dialRaw(t, l)
			accept(t, l)
			if peer.send(uverbs.OpWrite, 0, aim(peer.theirs), "x") == uverbs.Success {
				t.Errorf("a peer can write %s", name)
			}
		}
		other.send(uverbs.OpWriteImm, 4, other.theirs.First, "good")
		must.OK(t, expect(othersServer, []byte("good")))
	})
}
