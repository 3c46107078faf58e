//go:build linux

package differential

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/uverbs"
)

// This file has the verbs walk's steps that move data.

// Requests read the first half of a region and write the second, so no copy
// depends on where pages end.
const regionSize = 4 * page

type region struct {
	*uverbs.MR
	bytes []byte
}

type window struct {
	*uverbs.MW
	keys   []uint32 // all that it has had
	region *region  // of its last bind
}

// traffic is what the walk needs to see the effects of a post.
type traffic struct {
	lastID uint64
	// awaited holds the signalled sends that have not completed.
	awaited map[uint64]bool
	// marker raises an event on demand, behind all that were raised before.
	marker *uverbs.QP
	mapped [][]byte
}

func (w *verbsWalk) prepareTraffic() {
	pd := must.Value(w.device.AllocPD())
	w.marker = must.Value(pd.CreateQP(uverbs.QPConfig{
		Type: uverbs.UD, SendCQ: must.Value(w.device.CreateCQ(uverbs.CQConfig{})), SRQ: must.Value(pd.CreateSRQ(uverbs.SRQConfig{Depth: 1})), SendDepth: 1,
	}))
	w.awaited = map[uint64]bool{}
}

// register uses new memory each time, so a stale key is refused whichever region has it next.
func (w *verbsWalk) register() {
	bytes := must.Value(unix.Mmap(-1, 0, regionSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	w.mapped = append(w.mapped, bytes)
	for i := range bytes {
		bytes[i] = byte(i*len(w.mapped) + i>>8)
	}
	pd, access, readOnly := w.pd(), w.access(), w.misuses()
	if readOnly {
		must.OK(w, unix.Mprotect(bytes, unix.PROT_READ))
	}
	part, skew := usually(w.log, bytes[8*w.IntN(8):], nil), usually(w.log, uint64(w.IntN(2))<<40, 8)
	mr, err := pd.object.RegisterAt(part, addressOf(part)+skew, access)
	w.regions.add("mr", &region{mr, bytes}, err)
	w.record("PD.RegisterAt", []any{pd.name, len(part), skew, access, readOnly}, err)
}

func (w *verbsWalk) allocWindow() {
	pd := w.pd()
	mw, err := pd.object.AllocMW()
	if w.record("PD.AllocMW", pd.name, err) {
		w.windows.add("mw", &window{MW: mw, keys: []uint32{mw.RKey()}}, nil)
	}
}

// noKey has an index far beyond those in use.
const noKey = 0x7f00_0000

// span names bytes in one half of a region.
func (w *verbsWalk) span(written bool, length uint32) (uverbs.SGE, string) {
	r, offset := w.regions.pick(w.log, 2), 8*w.Uint64N(page/8-8)
	if written {
		offset += regionSize / 2
	}
	offset = usually(w.log, offset, regionSize, offset+1)
	sge := uverbs.SGE{Addr: r.object.Addr() + offset, Len: length, LKey: usually(w.log, r.object.LKey(), noKey)}
	return sge, fmt.Sprintf("%s+%d:%d/%t", r.name, offset, length, sge.LKey != noKey)
}

func (w *verbsWalk) spans(written bool, length func() uint32) (list []uverbs.SGE, text []string) {
	for range usually(w.log, 1+w.IntN(2), 0, 40) {
		sge, name := w.span(written, length())
		list, text = append(list, sge), append(text, name)
	}
	return list, text
}

func (w *verbsWalk) postReceive() {
	q := w.qps.pick(w.log, 2)
	w.receiveOn(q)
	w.observe()
}

func (w *verbsWalk) receiveOn(q *member[*queuePair]) {
	list, text := w.spans(true, func() uint32 { return usually[uint32](w.log, page, 10, 0) })
	w.lastID++
	request := []uverbs.RecvWR{{ID: w.lastID, SGEs: list}}
	if srq := q.object.Config().SRQ; srq != nil && !w.misuses() {
		_, err := srq.PostRecv(request)
		w.record("SRQ.PostRecv", []any{q.name, w.lastID, text}, err)
		return
	}
	n, err := q.object.PostRecv(request)
	q.object.receives += n
	w.record("QP.PostRecv", []any{q.name, w.lastID, text}, err)
}

var lastOpcode = map[uverbs.QPType]uverbs.Opcode{uverbs.RC: uverbs.OpLocalInvalidate, uverbs.UC: uverbs.OpWriteImm, uverbs.UD: uverbs.OpSendImm}

func (w *verbsWalk) postAny() {
	q := w.qps.pick(w.log, 2)
	if q.object.state != uverbs.StateRTS && w.IntN(4) > 0 {
		w.connectPair()
		return
	}
	w.postSend(q, uverbs.Opcode(w.IntN(int(usually(w.log, lastOpcode[q.object.kind], uverbs.OpRecv))+1)))
}

// useWindow takes a new window through its life, which chance would seldom do.
func (w *verbsWalk) useWindow() {
	w.allocWindow()
	owner := w.qps.pick(w.log, 2)
	peer := cmp.Or(owner.object.peer, owner)
	w.postSend(owner, uverbs.OpBind)
	w.postSend(peer, oneOf(w.log, uverbs.OpWrite, uverbs.OpRead, uverbs.OpFetchAdd))
	if w.IntN(2) == 0 {
		w.postSend(peer, uverbs.OpSendInvalidate)
	} else {
		w.postSend(owner, uverbs.OpLocalInvalidate)
	}
}

func (w *verbsWalk) postSend(q *member[*queuePair], op uverbs.Opcode) {
	peer := cmp.Or(q.object.peer, q)
	request, text := w.request(op, q.object.kind, peer.object.Num())
	if usesReceive := request.Op <= uverbs.OpSendInvalidate || request.Op == uverbs.OpWriteImm; usesReceive && w.IntN(8) > 0 {
		w.receiveOn(peer)
	}
	n, err := q.object.PostSend([]uverbs.SendWR{request})
	if w.record("QP.PostSend", []any{q.name, request.ID, request.Op, request.Flags, text}, err); n > 0 {
		w.awaited[request.ID] = true
	}
	w.observe()
}

func (w *verbsWalk) request(op uverbs.Opcode, kind uverbs.QPType, peer uint32) (r uverbs.SendWR, text []any) {
	w.lastID++
	r = uverbs.SendWR{
		ID: w.lastID, Op: op, Imm: w.Uint32(), Operand: w.Uint64(),
		Flags: uverbs.Signaled | oneOf(w.log, 0, uverbs.Fence, uverbs.Solicited),
	}
	mw := w.windows.pick(w.log, 1)
	key := usually(w.log, mw.object.keys[len(mw.object.keys)-1], mw.object.keys[0], noKey)
	if mw.closed {
		key = noKey // its index may be another's by now
	}
	text = append(text, mw.name, slices.Index(mw.object.keys, key))
	switch r.Op {
	case uverbs.OpBind:
		target := w.regions.pick(w.log, 2)
		r.RKey, r.Bind = key, &uverbs.Bind{Range: target.object.SGE(target.object.Bytes()), NewKey: key&^0xff | (key+1)&0xff, Access: w.access()}
		if key != noKey {
			mw.object.keys, mw.object.region = append(mw.object.keys, r.Bind.NewKey), target.object
		}
		return r, append(text, target.name, r.Bind.Access)
	case uverbs.OpLocalInvalidate:
		r.RKey = key
		return r, text
	case uverbs.OpSendInvalidate:
		r.RKey = key
	}
	text = append(text, w.describeData(&r))
	if kind == uverbs.UD && !w.misuses() {
		ah, q := w.ahs.pick(w.log, 2), usually[uint32](w.log, qkey, 1)
		r.To, text = ah.object.Destination(peer, q), append(text, ah.name, q)
	}
	if r.Op >= uverbs.OpWrite {
		remote, name := w.span(r.Op != uverbs.OpRead, 0)
		r.RemoteAddr, r.RKey, text = remote.Addr, remote.LKey, append(text, name)
		if mw.object.region != nil && w.IntN(2) == 0 {
			r.RKey, text = key, append(text, "by the window")
		}
	}
	return r, text
}

func (w *verbsWalk) describeData(r *uverbs.SendWR) (text []string) {
	fetches, length := r.Op >= uverbs.OpRead, func() uint32 { return oneOf(w.log, 1+w.Uint32N(64), 1+w.Uint32N(1500), 0) }
	switch {
	case r.Op == uverbs.OpCompareSwap || r.Op == uverbs.OpFetchAdd:
		sge, name := w.span(true, usually[uint32](w.log, 8, 4))
		r.SGEs, text = []uverbs.SGE{sge}, []string{name}
	case !fetches && w.IntN(3) == 0:
		r.Inline = slices.Repeat([]byte{byte(r.ID)}, usually(w.log, w.IntN(64), 900))
		text = []string{fmt.Sprint(len(r.Inline), " inline")}
	default:
		r.SGEs, text = w.spans(fetches, length)
	}
	return text
}

func (w *verbsWalk) arm() {
	cq, solicited := w.cqs.pick(w.log, 2), w.IntN(2) == 0
	w.record("CQ.Arm", []any{cq.name, solicited}, cq.object.Arm(solicited))
}

// waitLimit is far beyond any retry that the walk sets.
const waitLimit = 30 * time.Second

// observe waits until the last call has had all its effects, and records them
// in an order that does not depend on timing.
func (w *verbsWalk) observe() {
	var seen []entry
	for began := time.Now(); ; time.Sleep(100 * time.Microsecond) {
		if seen = append(seen, w.poll()...); len(w.awaited) == 0 && !w.flushing() {
			break
		}
		if time.Since(began) > waitLimit {
			w.Fatalf("still waiting for %v, or a flush, after:\n%s", w.awaited, w.text(len(w.entries)))
		}
	}
	seen = slices.Concat(seen, w.poll(), w.events())
	slices.SortFunc(seen, func(a, b entry) int { return cmp.Compare(a.String(), b.String()) })
	sum := crc32.NewIEEE()
	for _, bytes := range w.mapped {
		_, _ = sum.Write(bytes)
	}
	w.entries[len(w.entries)-1].results += fmt.Sprintf("memory %08x", sum.Sum32())
	w.entries = append(w.entries, seen...)
}

// flushing tells whether a failed queue pair has receives left.
func (w *verbsWalk) flushing() bool {
	return slices.ContainsFunc(w.qps.open(), func(q *member[*queuePair]) bool {
		return q.object.receives > 0 && must.Value(q.object.Query()).State == uverbs.StateError
	})
}

func (w *verbsWalk) poll() (seen []entry) {
	var batch [64]uverbs.Completion
	for _, cq := range w.cqs.open() {
		for _, c := range batch[:must.Value(cq.object.Poll(batch[:]))] {
			q := w.qps[slices.IndexFunc(w.qps, func(q *member[*queuePair]) bool { return q.object.Num() == c.QPNum })]
			if !w.awaited[c.ID] && q.object.Config().SRQ == nil {
				q.object.receives--
			}
			outcome := success
			if delete(w.awaited, c.ID); c.Status != uverbs.Success {
				q.object.state, outcome = uverbs.StateError, c.Status.String()
			}
			if c.Flags&uverbs.WithInvalidate != 0 {
				c.Imm = 0
			}
			source := w.nameOf(c.SourceQP)
			c.QPNum, c.SourceQP = 0, 0
			seen = append(seen, entry{"CQ.Poll", cq.name, outcome, fmt.Sprintf("%s from %s %+v", q.name, source, c)})
		}
	}
	return seen
}

func (w *verbsWalk) events() (seen []entry) {
	init := uverbs.AttrState | needed[qpModel{uverbs.UD, uverbs.StateInit}]
	must.OK(w, errors.Join(w.marker.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1}, init), w.marker.Fail()))
	ctx, cancel := context.WithTimeout(w.Context(), waitLimit)
	defer cancel()
	for event := must.Value(w.device.NextEvent(ctx)); event.QP != w.marker; event = must.Value(w.device.NextEvent(ctx)) {
		if seen = append(seen, entry{"Device.NextEvent", "", success, event.Type.String()}); event.QP != nil {
			seen[len(seen)-1].results += " on " + w.nameOf(event.QP.Num())
		}
	}
	must.OK(w, w.marker.Modify(uverbs.QPAttr{}, uverbs.AttrState))
	return seen
}
