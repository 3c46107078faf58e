package uverbs_test

import (
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestConformanceDatagrams(t *testing.T) {
	conform(t,
		trial{"reply over IPv4", func(r *rig) { askAndReply(r, r.on.Addr) }},
		trial{"reply over IPv6", func(r *rig) { askAndReply(r, r.on.Addr6) }},
		trial{"a whole MTU and more", datagramSizes}, trial{"wrong QKey", wrongQKey}, trial{"bad addresses", badAddresses})
}

var datagramConfig = uverbs.QPConfig{Type: uverbs.UD, MaxInline: 16}

func (e *end) destination(peer *end) *uverbs.Destination {
	return must.Value(e.pd.CreateAH(must.Value(e.qp.PathTo(peer.endpoint)))).Destination(peer.endpoint.QPNum, peer.endpoint.QKey)
}

func askAndReply(r *rig, addr netip.Addr) {
	if !addr.IsValid() {
		r.Skip("the device has no address of this family")
	}
	a, b := r.newEnd(datagramConfig), r.newEnd(datagramConfig)
	for _, e := range []*end{a, b} {
		e.endpoint = must.Value(e.qp.Init(&uverbs.InitConfig{Source: addr, QKey: qkey, TrafficClass: 0x68}))
		e.receive(1, e.span(0, 200))
	}
	a.send(uverbs.SendWR{Op: uverbs.OpSendImm, Imm: 77, SGEs: a.span(1000, 100), To: a.destination(b)})
	c := b.succeeds(1, uverbs.OpRecv)
	r.equal("length", int(c.Len), uverbs.GRHSize+100)
	r.equal("immediate", c.Imm, uint32(77))
	r.equal("source", c.SourceQP, a.qp.Num())
	r.same(b.memory[uverbs.GRHSize:c.Len], a.memory[1000:1100])

	path := must.Value(r.device.ReplyPath(0, &c, b.memory))
	r.equal("path", path, must.Value(b.qp.PathTo(a.endpoint)))
	b.send(uverbs.SendWR{Inline: []byte("reply"), To: must.Value(b.pd.CreateAH(path)).Destination(c.SourceQP, qkey)})
	r.same(a.memory[uverbs.GRHSize:a.succeeds(1, uverbs.OpRecv).Len], []byte("reply"))
}

func datagramSizes(r *rig) {
	a, b := r.pair(datagramConfig)
	mtu, to := a.endpoint.MTU, a.destination(b)
	for _, size := range []int{0, mtu} {
		b.receive(0, b.span(0, uverbs.GRHSize+mtu))
		a.run(uverbs.SendWR{SGEs: a.span(0, size), To: to}, uverbs.OpSend)
		r.same(b.memory[uverbs.GRHSize:b.succeeds(0, uverbs.OpRecv).Len], a.memory[:size])
	}
	// It is refused at the post or by the device, but never lost in silence.
	if _, err := a.qp.PostSend([]uverbs.SendWR{{Flags: uverbs.Signaled, SGEs: a.span(0, mtu+1), To: to}}); err != nil {
		r.refused(err, uverbs.ErrInvalidRequest, "MTU")
	} else {
		a.fails(0, uverbs.StatusLocalLength)
	}
}

func wrongQKey(r *rig) {
	a, b := r.pair(datagramConfig)
	right := a.destination(b)
	wrong := *right
	wrong.QKey++
	b.receive(0, b.span(0, 100))
	a.send(uverbs.SendWR{Inline: []byte("wrong"), To: &wrong}, uverbs.SendWR{Inline: []byte("right"), To: right})
	r.same(b.memory[uverbs.GRHSize:b.succeeds(0, uverbs.OpRecv).Len], []byte("right"))
}

func badAddresses(r *rig) {
	a, b := r.pair(datagramConfig)
	post := func(request uverbs.SendWR) error { return errorOf(a.qp.PostSend([]uverbs.SendWR{request})) }
	path := must.Value(a.qp.PathTo(b.endpoint))
	ah := must.Value(a.pd.CreateAH(path))
	to := ah.Destination(b.qp.Num(), qkey)
	r.refused(post(uverbs.SendWR{}), uverbs.ErrInvalidRequest, "To")
	r.refused(post(uverbs.SendWR{To: &uverbs.Destination{}}), uverbs.ErrInvalidRequest, "address handle")
	r.refused(post(uverbs.SendWR{Op: uverbs.OpWrite, To: to}), uverbs.ErrInvalidRequest, "write", "UD")
	r.ok(ah.Close())
	r.refused(post(uverbs.SendWR{To: to}), uverbs.ErrClosed, "address handle")
	r.refused(a.qp.Connect(b.endpoint), uverbs.ErrInvalidArgument, "CreateAH")
	r.refused(errorOf(r.device.ReplyPath(0, &uverbs.Completion{Op: uverbs.OpRecv}, nil)), uverbs.ErrInvalidArgument, "40 bytes")
	if must.Value(r.device.Port(path.Port)).LinkLayer == uverbs.Ethernet {
		r.refused(errorOf(a.pd.CreateAH(uverbs.AHAttr{LID: 1})), uverbs.ErrInvalidArgument, "GID")
		path.GIDIndex = 200
		r.refused(errorOf(a.pd.CreateAH(path)), uverbs.ErrInvalidArgument, "200")
	}
}
