//go:build linux

package differential

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/uverbs"
)

// verbsWalk uses one device through package uverbs. Its lists keep closed
// objects too, and the log names an object by its place in them.
type verbsWalk struct {
	*log
	device  *uverbs.Device
	pds     pool[*uverbs.PD]
	cqs     pool[*uverbs.CQ]
	srqs    pool[*uverbs.SRQ]
	windows pool[*window]
	ahs     pool[*uverbs.AH]
	regions pool[*region]
	qps     pool[*queuePair]
	traffic
}

type member[T io.Closer] struct {
	object T
	name   string
	closed bool
}

type pool[T io.Closer] []*member[T]

func (p *pool[T]) add(kind string, object T, err error) {
	if err == nil {
		*p = append(*p, &member[T]{object: object, name: fmt.Sprint(kind, len(*p))})
	}
}

func (p pool[T]) open() pool[T] {
	return slices.DeleteFunc(slices.Clone(p), func(m *member[T]) bool { return m.closed })
}

// pick returns one of the latest open members, or now and then any.
func (p pool[T]) pick(l *log, latest int) *member[T] {
	if open := p.open(); len(open) > 0 && !l.misuses() {
		return oneOf(l, open[max(0, len(open)-latest):]...)
	}
	return oneOf(l, p...)
}

// objectKind is what the walk does with objects of every kind.
type objectKind struct {
	count func() int
	make  func()
	close func(latest int)
}

func kindOf[T io.Closer](l *log, name string, p *pool[T], create func()) objectKind {
	return objectKind{count: func() int { return len(p.open()) }, make: create, close: func(latest int) {
		m := p.pick(l, latest)
		m.closed = l.record(name+".Close", m.name, m.object.Close()) || m.closed
	}}
}

func walkVerbs(l *log) {
	device, err := uverbs.Open("mlx5_0")
	must.OK(l, err)
	w := &verbsWalk{log: l, device: device}
	defer func() {
		must.OK(l, device.Close())
		for _, bytes := range w.mapped {
			must.OK(l, unix.Munmap(bytes))
		}
	}()
	w.prepareTraffic()
	kinds := []objectKind{
		kindOf(l, "PD", &w.pds, w.allocPD), kindOf(l, "CQ", &w.cqs, w.createCQ), kindOf(l, "SRQ", &w.srqs, w.createSRQ),
		kindOf(l, "MR", &w.regions, w.register), kindOf(l, "MW", &w.windows, w.allocWindow), kindOf(l, "AH", &w.ahs, w.createAH),
		kindOf(l, "QP", &w.qps, func() { w.createQP(w.qpType()) }),
	}
	steps := slices.Concat(
		[]func(){w.queryDevice, w.srqLimit, w.srqLimit, w.modify, w.modify, w.query, w.query, w.fail, w.arm, w.initAndConnect, w.register},
		slices.Repeat([]func(){w.connectPair, w.useWindow, w.useWindow}, 3), slices.Repeat([]func(){w.postReceive}, 8), slices.Repeat([]func(){w.postAny}, 24))
	for _, k := range kinds {
		steps = append(steps, k.make, func() { k.close(episode) }, func() { k.make(); k.close(1) })
	}
	for len(l.entries) < episode {
		for _, k := range kinds {
			for k.count() == 0 {
				k.make()
			}
		}
		oneOf(l, steps...)()
	}
}

func (w *verbsWalk) queryDevice() {
	number := usually(w.log, 1, 2, -1)
	port, err := w.device.Port(number)
	w.record("Device.Port", number, err, port)
	peer := usually(w.log, oneOf(w.log, addr4, addr6), netip.MustParseAddr("198.18.0.1"), netip.Addr{}, netip.MustParseAddr("127.0.0.1"))
	gid, err := w.device.GIDFor(peer)
	w.record("Device.GIDFor", peer, err, gid.Addr, gid.Index, gid.Type)
	gids, err := w.device.GIDs(number)
	w.record("Device.GIDs", number, err, len(gids))
}

// pd is nearly always the first, so that keys and queue pairs fit each other.
func (w *verbsWalk) pd() *member[*uverbs.PD] { return usually(w.log, w.pds.open()[0], w.pds...) }

func (w *verbsWalk) allocPD() {
	pd, err := w.device.AllocPD()
	w.pds.add("pd", pd, err)
	w.record("Device.AllocPD", nil, err)
}

func (w *verbsWalk) createCQ() {
	// None overruns, since each is emptied after every post.
	config := uverbs.CQConfig{Depth: usually(w.log, 100+w.IntN(200), -1, 1<<22), Vector: usually(w.log, w.IntN(100), -1)}
	cq, err := w.device.CreateCQ(config)
	if w.cqs.add("cq", cq, err); err != nil {
		w.record("Device.CreateCQ", config, err)
		return
	}
	w.record("Device.CreateCQ", config, nil, cq.Depth())
}

func (w *verbsWalk) createSRQ() {
	pd, config := w.pd(), uverbs.SRQConfig{Depth: usually(w.log, 1+w.IntN(8), -1, 1<<15), SGEs: usually(w.log, w.IntN(4), 31, 32)}
	srq, err := pd.object.CreateSRQ(config)
	var granted uverbs.SRQConfig
	if w.srqs.add("srq", srq, err); err == nil {
		granted = srq.Config()
	}
	w.record("PD.CreateSRQ", []any{pd.name, config}, err, granted)
}

func (w *verbsWalk) srqLimit() {
	srq, wanted := w.srqs.pick(w.log, 1), usually(w.log, w.IntN(4), -1, 100)
	limit, err := srq.object.Limit()
	w.record("SRQ.Limit", srq.name, err, limit)
	w.record("SRQ.SetLimit", []any{srq.name, wanted}, srq.object.SetLimit(wanted))
}

func (w *verbsWalk) path() uverbs.AHAttr {
	source, to := w.route()
	return uverbs.AHAttr{
		Port: usually(w.log, 1, 2), GID: usually(w.log, to, netip.Addr{}), GIDIndex: source, SL: usually(w.log, uint8(w.IntN(16)), 16),
		Rate: usually(w.log, uint8(w.IntN(2)*(2+w.IntN(22))), 1, 24), HopLimit: uint8(w.Uint32()), TrafficClass: uint8(w.Uint32()), FlowLabel: w.Uint32N(1 << 20),
	}
}

func (w *verbsWalk) createAH() {
	pd, path := w.pd(), w.path()
	ah, err := pd.object.CreateAH(path)
	w.ahs.add("ah", ah, err)
	w.record("PD.CreateAH", []any{pd.name, path}, err)
}

type queuePair struct {
	*uverbs.QP
	qpModel
	peer *member[*queuePair]
	// receives counts those that are posted and have not completed.
	receives int
}

func (w *verbsWalk) qpType() uverbs.QPType {
	return oneOf(w.log, uverbs.RC, uverbs.RC, uverbs.RC, uverbs.UC, uverbs.UD)
}

func (w *verbsWalk) createQP(kind uverbs.QPType) *member[*queuePair] {
	config := uverbs.QPConfig{
		Type: usually(w.log, kind, 9), SendDepth: usually(w.log, 4+w.IntN(8), -1, 1<<15+1), RecvDepth: usually(w.log, 1+w.IntN(8), 1<<15+1),
		SendSGEs: usually(w.log, 2+w.IntN(3), 30, 70), RecvSGEs: usually(w.log, 2+w.IntN(3), 32, 33), MaxInline: usually(w.log, 64+w.IntN(200), 828, 1000),
		SignalAll: w.IntN(4) == 0,
	}
	pd, send, receive, srq := w.pd(), w.cqs.pick(w.log, 2), w.cqs.pick(w.log, 2), new(member[*uverbs.SRQ])
	if w.IntN(4) == 0 {
		srq, config.RecvDepth, config.RecvSGEs = w.srqs.pick(w.log, 1), usually(w.log, 0, 4), 0
	}
	arguments := fmt.Sprintf("%s %s %s %s %+v", pd.name, send.name, receive.name, srq.name, config)
	config.SendCQ, config.RecvCQ, config.SRQ = send.object, receive.object, srq.object
	qp, err := pd.object.CreateQP(config)
	if w.qps.add("qp", &queuePair{QP: qp, qpModel: qpModel{kind: kind}}, err); err != nil {
		w.record("PD.CreateQP", arguments, err)
		return nil
	}
	c := qp.Config()
	w.record("PD.CreateQP", arguments, nil, c.SendDepth, c.RecvDepth, c.SendSGEs, c.RecvSGEs, c.MaxInline)
	return w.qps[len(w.qps)-1]
}

const qkey = 0x1234

func (w *verbsWalk) access() uverbs.Access {
	const all = uverbs.RemoteWrite | uverbs.RemoteRead | uverbs.RemoteAtomic
	return usually(w.log, all, uverbs.Access(w.IntN(32)), uverbs.Access(w.IntN(32)), 1<<20)
}

// attributes keep every retry short, since the walk waits for each request to end.
func (w *verbsWalk) attributes(q *member[*queuePair]) uverbs.QPAttr {
	const psn = 5
	return uverbs.QPAttr{
		CurrentState: usually(w.log, q.object.state, uverbs.StateRTR, uverbs.StateSQE), Access: w.access(), Port: 1, QKey: usually[uint32](w.log, qkey, 1),
		Path: uverbs.AHAttr{GID: addr4, GIDIndex: gid4 + 1}, AltPath: uverbs.AHAttr{GID: addr4, GIDIndex: gid4}, PathMTU: usually(w.log, 256<<w.IntN(5), 300),
		RecvPSN: usually[uint32](w.log, psn, psn+1), SendPSN: psn, InitiatorDepth: 1 + w.IntN(16), ResponderResources: usually(w.log, 1+w.IntN(16), 0, 17),
		Timeout: 1 + uint8(w.IntN(4)), Retries: uint8(w.IntN(8)), MinRNRTimer: 1 + uint8(w.IntN(4)), RNRRetries: uint8(w.IntN(7)),
		Migration: uverbs.MigrationState(w.IntN(3)),
	}
}

func (w *verbsWalk) moveTo(q *member[*queuePair], to uverbs.QPState, attr uverbs.QPAttr, mask uverbs.QPAttrMask) bool {
	attr.State = to
	arguments := fmt.Sprintf("%s %v %+v", q.name, mask, attr)
	attr.DestQPNum = cmp.Or(q.object.peer, q).object.Num()
	moved := w.record("QP.Modify", arguments, q.object.Modify(attr, mask))
	if moved && mask&uverbs.AttrState != 0 {
		if q.object.state = to; to == uverbs.StateReset {
			q.object.receives = 0
		}
	}
	return moved
}

func (w *verbsWalk) modify() {
	q := w.qps.pick(w.log, 4)
	to, mask := q.object.move(w.log)
	attr := w.attributes(q)
	attr.Path = w.path()
	w.moveTo(q, to, attr, mask)
	w.observe()
}

// connectPair gives the walk most of its working queue pairs.
func (w *verbsWalk) connectPair() {
	kind := w.qpType()
	a, b := w.createQP(kind), w.createQP(kind)
	if a == nil || b == nil {
		return
	}
	a.object.peer, b.object.peer = b, a
	for _, q := range []*member[*queuePair]{a, b} {
		attr, last := w.attributes(q), usually(w.log, uverbs.StateRTS, uverbs.StateRTR)
		for to := uverbs.StateInit; to <= last && w.moveTo(q, to, attr, uverbs.AttrState|needed[qpModel{kind, to}]); to++ {
		}
	}
}

// initAndConnect ends with a reset, since the timeouts that Connect sets are long.
func (w *verbsWalk) initAndConnect() {
	q := w.createQP(w.qpType())
	if q == nil {
		return
	}
	config := uverbs.InitConfig{
		Peer: usually(w.log, oneOf(w.log, addr4, addr6), netip.Addr{}), Access: w.access(), QKey: qkey, MTU: usually(w.log, 0, 512, 100),
		TrafficClass: uint8(w.Uint32()), PKeyIndex: usually(w.log, 0, 1, 5000),
	}
	end, err := q.object.Init(&config)
	w.record("QP.Init", []any{q.name, config}, err, end.GID, end.MTU, end.Reads)
	path, err := q.object.PathTo(end)
	w.record("QP.PathTo", q.name, err, path)
	w.record("QP.Connect", q.name, q.object.Connect(end))
	attr, err := q.object.Query()
	attr.DestQPNum, attr.SendPSN, attr.RecvPSN = 0, 0, 0 // Init chooses at random
	w.record("QP.Query", q.name, err, attr)
	w.moveTo(q, uverbs.StateReset, uverbs.QPAttr{}, uverbs.AttrState)
}

func (w *verbsWalk) query() {
	q := w.qps.pick(w.log, 4)
	attr, err := q.object.Query()
	peer := w.nameOf(attr.DestQPNum)
	if attr.DestQPNum = 0; err == nil {
		q.object.state = attr.State
	}
	w.record("QP.Query", q.name, err, attr, peer)
}

func (w *verbsWalk) nameOf(number uint32) string {
	if i := slices.IndexFunc(w.qps, func(q *member[*queuePair]) bool { return q.object.Num() == number }); i >= 0 {
		return w.qps[i].name
	}
	return "none"
}

func (w *verbsWalk) fail() {
	q := w.qps.pick(w.log, 4)
	w.record("QP.Fail", q.name, q.object.Fail())
	w.observe()
}
