package oracle

import (
	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/testing/fakemlx5"
	"github.com/verbena-rdma/verbena/uverbs"
)

func (w *Walk) batchSize() int {
	if w.random.UintN(2) == 0 {
		return 1
	}
	return w.random.IntN(7)
}

// randomSGEs now and then gives one more than the limit, to be refused.
func (w *Walk) randomSGEs(limit int, mayBeEmpty bool) []uverbs.SGE {
	count := 1
	if roll := w.random.UintN(100); roll == 0 {
		count = limit + 1
	} else if roll < 60 {
		count = w.random.IntN(limit + 1)
	}
	list := make([]uverbs.SGE, count)
	for i := range list {
		if list[i] = w.randomSGE(); mayBeEmpty && w.random.UintN(8) == 0 {
			list[i].Len = 0
		}
	}
	return list
}

func (w *Walk) randomSGE() uverbs.SGE {
	return uverbs.SGE{Addr: w.random.Uint64(), Len: 1 + w.random.Uint32N(uverbs.MaxSGELen)>>w.random.UintN(31), LKey: w.random.Uint32()}
}

// randomSend also sets the fields that its opcode must ignore.
func (w *Walk) randomSend(spec *QPSpec) uverbs.SendWR {
	r := w.random
	wr := uverbs.SendWR{
		ID: r.Uint64(), Flags: uverbs.SendFlags(r.UintN(8)), Imm: r.Uint32(),
		RemoteAddr: r.Uint64(), RKey: r.Uint32(), Operand: r.Uint64(), Compare: r.Uint64(),
	}
	for wr.Op = uverbs.OpRecv; provider.Transport(spec.Type).Opcodes()>>wr.Op&1 == 0; {
		wr.Op = uverbs.Opcode(r.UintN(uint(uverbs.OpRecv)))
	}
	if spec.Type == uverbs.UD {
		wr.To = &uverbs.Destination{QPNum: r.Uint32N(1 << 24), QKey: r.Uint32(), Path: r.IntN(addressHandles)}
	}
	switch {
	case wr.Op == uverbs.OpLocalInvalidate:
	case wr.Op == uverbs.OpBind:
		wr.Bind = &uverbs.Bind{Range: w.randomSGE(), NewKey: wr.RKey ^ r.Uint32N(256), Access: uverbs.Access(r.Uint32()) & provider.WindowAccess}
	case wr.Op == uverbs.OpCompareSwap || wr.Op == uverbs.OpFetchAdd:
		wr.SGEs = []uverbs.SGE{w.randomSGE()}
		wr.SGEs[0].Len = provider.AtomicSize
		wr.RemoteAddr &^= provider.AtomicSize - 1
	case wr.Op != uverbs.OpRead && r.UintN(3) == 0:
		wr.Inline = make([]byte, r.IntN(spec.MaxInline+1))
		w.fill(wr.Inline)
	default:
		wr.SGEs = w.randomSGEs(spec.SendSGEs, true)
	}
	// In all they stay within the MTU or the longest message, which libmlx5 does not check.
	for i := range wr.SGEs {
		if spec.Type == uverbs.UD {
			wr.SGEs[i].Len %= 128
		}
		wr.SGEs[i].Len %= fakemlx5.MaxMessage/uint32(len(wr.SGEs)) + 1
	}
	return wr
}

func (w *Walk) notePost(posted int, err error) {
	w.note(uint64(posted))
	if err != nil {
		w.results = append(w.results, "refused"...)
		w.Seen[Case{What: Refused}]++
	}
}

func (w *Walk) postSends(p *pair) {
	w.Action = "post sends"
	requests := make([]uverbs.SendWR, w.batchSize())
	for i := range requests {
		requests[i] = w.randomSend(&p.spec)
	}
	before := p.fetched
	posted, err := w.library.PostSend(p.slot, requests)
	w.notePost(posted, err)
	for _, wr := range requests[:posted] {
		w.Seen[Case{Posted, p.spec.Type, wr.Op}]++
	}
	w.fetchSends(p)
	if posted < len(requests) && len(requests[posted].SGEs) > p.spec.SendSGEs {
		// Verbena has begun the refused request, where the adapter will not look.
		clear(p.SendRing[int(p.fetched)*fakemlx5.BlockSize%len(p.SendRing):][:fakemlx5.BlockSize])
	}
	w.seeWrap(SendWrap, uint32(before), uint32(p.fetched))
	w.show("send ring", p.SendRing)
	w.show("record", p.Record)
	w.showRegisters(p.UAR)
}

func (w *Walk) postReceives(p *pair) {
	w.Action = "post receives"
	slot, limit, record, ring, wrap := p.slot, p.spec.RecvSGEs, p.Record, p.RecvRing, RecvWrap
	if p.spec.Shared {
		slot, limit, record, ring, wrap = SharedQueue, srqSGEs, w.shared.Record, nil, SharedWrap
	}
	requests := make([]uverbs.RecvWR, w.batchSize())
	for i := range requests {
		// libmlx5 keeps an empty SGE in an SRQ, where it would mean 2 GiB.
		requests[i] = uverbs.RecvWR{ID: w.random.Uint64(), SGEs: w.randomSGEs(limit, !p.spec.Shared)}
	}
	before := record.Word(0)
	w.notePost(w.library.PostRecv(slot, requests))
	w.seeWrap(wrap, before, record.Word(0))
	if p.spec.Shared {
		ring = w.followShared()
	}
	w.show("receive ring", ring)
	w.show("record", record)
}

func (w *Walk) completeAndPoll(p *pair, cq int) {
	w.Action = "complete and poll"
	for range w.random.IntN(4) {
		w.completeSend(p)
	}
	for range w.random.IntN(4) {
		w.completeReceive(p)
	}
	before := w.kernel.CQs[cq].Record.Word(0)
	w.poll(cq, w.random.IntN(9))
	w.seeWrap(CQWrap, before, w.kernel.CQs[cq].Record.Word(0))
}

func (w *Walk) poll(cq, budget int) {
	into := make([]uverbs.Completion, budget)
	n, err := w.library.Poll(cq, into)
	w.check(err)
	for i := range into[:n] {
		w.results = append(w.results, abi.Bytes(&into[i])...)
	}
	for _, when := range w.library.Times(cq) {
		w.note(uint64(when.Unix()), uint64(when.Nanosecond()))
	}
	w.show("CQ record", w.kernel.CQs[cq].Record)
}

func (w *Walk) arm(cq int) {
	w.Action = "arm"
	if w.random.UintN(4) == 0 {
		w.kernel.CQs[cq].Notify()
		w.check(w.library.TakeEvent(cq))
	}
	w.check(w.library.Arm(cq, w.random.UintN(2) == 0))
	w.show("CQ record", w.kernel.CQs[cq].Record)
	w.showRegisters(w.kernel.CQs[cq].UAR)
}

// restart stops a queue pair with completions still in its CQs. libmlx5 moves
// the others up at once and Verbena leaves gaps, so the step drains both CQs.
func (w *Walk) restart(p *pair, replace bool) {
	w.Action = "restart"
	w.completeSend(p)
	w.completeReceive(p)
	if replace {
		w.check(w.library.DestroyQP(p.slot))
		w.createPair(p.slot)
		w.Seen[Case{What: Replaced}]++
	} else {
		w.check(w.library.ModifyQP(p.slot, uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
		p.fetched, p.received, p.sending = 0, 0, nil
		w.connect(p)
		w.show("record", p.Record)
		w.Seen[Case{What: Reset}]++
	}
	for cq := range w.kernel.CQs {
		w.poll(cq, 2*w.scenario.CQDepths[cq]+2)
	}
}
