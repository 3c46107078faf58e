package uverbs_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestConformanceFailures(t *testing.T) {
	conform(t,
		trial{"remote access", remoteAccess}, trial{"queue pair without rights", withoutRights}, trial{"local protection", localProtection},
		trial{"receive too small", receiveTooSmall}, trial{"no receive", noReceive}, trial{"peer gone", peerGone},
		trial{"flush", flush}, trial{"flush after failing alone", flushAfterFailure}, trial{"full queues", fullQueues},
		trial{"invalid requests", invalidRequests}, trial{"overrun", overrun})
}

func remoteAccess(r *rig) {
	for name, spoil := range map[string]func(b *end, write *uverbs.SendWR){
		"wrong key":     func(_ *end, write *uverbs.SendWR) { write.RKey ^= 1 },
		"past the end":  func(_ *end, write *uverbs.SendWR) { write.RemoteAddr += memorySize - 7 },
		"before start":  func(_ *end, write *uverbs.SendWR) { write.RemoteAddr-- },
		"closed region": func(b *end, _ *uverbs.SendWR) { r.ok(b.mr.Close()) },
		"read-only": func(b *end, write *uverbs.SendWR) {
			write.RKey = must.Value(b.pd.Register(b.memory, uverbs.RemoteRead)).RKey()
		},
		"another domain": func(b *end, write *uverbs.SendWR) {
			write.RKey = must.Value(must.Value(r.device.AllocPD()).Register(b.memory, remote)).RKey()
		},
	} {
		r.Log(name)
		a, b := r.pair(uverbs.QPConfig{})
		write := b.aim(uverbs.SendWR{ID: 1, Op: uverbs.OpWrite, SGEs: a.span(0, 8)}, 0)
		spoil(b, &write)
		a.send(write, uverbs.SendWR{ID: 2})
		a.fails(1, uverbs.StatusRemoteAccess)
		a.fails(2, uverbs.StatusFlushed)
		r.same(b.memory, make([]byte, memorySize))
		r.equal("state", must.Value(a.qp.Query()).State, uverbs.StateError)
	}
}

func withoutRights(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	r.ok(b.qp.Modify(uverbs.QPAttr{Access: uverbs.RemoteRead}, uverbs.AttrAccess))
	a.send(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(0, 8)}, 0))
	r.equal("the peer failed it", a.next().Status.Remote(), true)
	r.same(b.memory, make([]byte, memorySize))
}

func localProtection(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	a.send(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: []uverbs.SGE{a.mr.SGE(b.memory[:8])}}, 0))
	// rxe has only the second word for it.
	if c := a.next(); c.Status != uverbs.StatusLocalProtection && c.Status != uverbs.StatusLocalQPOperation {
		r.Errorf("got %+v", c)
	}
}

func receiveTooSmall(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	b.receive(1, b.span(0, 99))
	a.send(uverbs.SendWR{ID: 2, SGEs: a.span(0, 100)})
	sender, receiver := a.next(), b.next()
	if !sender.Status.Remote() || receiver.ID != 1 || receiver.Err() == nil {
		r.Errorf("the sender got %+v, the receiver %+v", sender, receiver)
	}
	r.equal("the byte after the buffer", b.memory[99], byte(0))
}

func noReceive(r *rig) {
	a, _ := r.pair(uverbs.QPConfig{})
	a.send(uverbs.SendWR{})
	a.fails(0, uverbs.StatusRNRRetryExceeded)
}

func peerGone(r *rig) {
	a, b := r.newEnd(uverbs.QPConfig{}).init(), r.newEnd(uverbs.QPConfig{}).init()
	attr, masks := a.steps(b)
	attr.Timeout, attr.Retries = 10, 1
	for attr.State = uverbs.StateRTR; attr.State <= uverbs.StateRTS; attr.State++ {
		r.ok(a.qp.Modify(attr, masks[attr.State]))
	}
	r.ok(b.qp.Close())
	a.send(uverbs.SendWR{})
	a.fails(0, uverbs.StatusRetryExceeded)
}

func flush(r *rig) {
	a, _ := r.pair(uverbs.QPConfig{})
	a.receive(1, nil)
	a.receive(2, a.span(0, 8))
	r.ok(a.qp.Fail())
	a.fails(1, uverbs.StatusFlushed)
	a.fails(2, uverbs.StatusFlushed)
	a.receive(3, nil)
	a.fails(3, uverbs.StatusFlushed)
	a.send(uverbs.SendWR{ID: 4})
	a.fails(4, uverbs.StatusFlushed)
	r.ok(a.qp.Fail())
	a.quiet()
}

// Receives come both before and after the failure has been polled.
func flushAfterFailure(r *rig) {
	a, _ := r.pair(uverbs.QPConfig{})
	a.send(uverbs.SendWR{ID: 1, Op: uverbs.OpWrite, SGEs: a.span(0, 8), RKey: 1})
	for must.Value(a.qp.Query()).State != uverbs.StateError {
		r.ok(r.ctx.Err())
	}
	a.receive(2, nil)
	r.equal("sum of the two IDs", a.next().ID+a.next().ID, uint64(3))
	a.receive(3, nil)
	a.fails(3, uverbs.StatusFlushed)
}

func fullQueues(r *rig) {
	a, b := r.pair(uverbs.QPConfig{SendDepth: 6, RecvDepth: 6})
	granted := a.qp.Config()
	n, err := a.qp.PostRecv(make([]uverbs.RecvWR, granted.RecvDepth+1))
	r.refused(err, uverbs.ErrQueueFull)
	r.equal("receives posted", n, granted.RecvDepth)

	writes := slices.Repeat([]uverbs.SendWR{b.aim(uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Signaled}, 0)}, 500)
	n, err = a.qp.PostSend(writes)
	r.refused(err, uverbs.ErrQueueFull)
	if n < granted.SendDepth || granted.SendDepth < 6 || granted.RecvDepth < 6 {
		r.Errorf("%d sends fit, and %+v was granted", n, granted)
	}
	for range n {
		a.succeeds(0, uverbs.OpWrite)
	}
	a.run(writes[0], uverbs.OpWrite)
	a.quiet()
}

// What comes before a refused request is published, and nothing after it.
func invalidRequests(r *rig) {
	a, b := r.pair(uverbs.QPConfig{MaxInline: 16})
	granted := a.qp.Config()
	good := b.aim(uverbs.SendWR{ID: 9, Op: uverbs.OpWrite, Flags: uverbs.Signaled}, 0)
	for cause, bad := range map[string]uverbs.SendWR{
		"receive":    {Op: uverbs.OpRecv},
		"opcode 200": {Op: 200},
		"flags":      {Flags: 0x80},
		"SGEs, but":  {SGEs: slices.Repeat(a.span(0, 1), granted.SendSGEs+1)},
		"2 GiB":      {SGEs: []uverbs.SGE{{Len: 1 << 31}}},
		"MaxInline":  {Inline: make([]byte, granted.MaxInline+1)},
		"use one":    {Inline: []byte{1}, SGEs: a.span(0, 1)},
		"inline":     {Op: uverbs.OpRead, Inline: []byte{1}},
		"8 bytes":    {Op: uverbs.OpFetchAdd, SGEs: a.span(0, 4)},
		"needs Bind": {Op: uverbs.OpBind},
	} {
		n, err := a.qp.PostSend([]uverbs.SendWR{good, bad, good})
		r.refused(err, uverbs.ErrInvalidRequest, cause)
		r.equal("posted", n, 1)
		a.succeeds(9, uverbs.OpWrite)
	}
	n, err := a.qp.PostRecv([]uverbs.RecvWR{{}, {SGEs: slices.Repeat(a.span(0, 1), granted.RecvSGEs+1)}})
	r.refused(err, uverbs.ErrInvalidRequest, "SGEs")
	r.equal("posted", n, 1)
	good.ID = 10
	a.run(good, uverbs.OpWrite)

	unreliable, _ := r.pair(uverbs.QPConfig{Type: uverbs.UC})
	r.refused(errorOf(unreliable.qp.PostSend([]uverbs.SendWR{{Op: uverbs.OpRead}})), uverbs.ErrInvalidRequest, "read", "UC")
}

func overrun(r *rig) {
	cq := must.Value(r.device.CreateCQ(uverbs.CQConfig{Depth: 3}))
	e := r.newEnd(uverbs.QPConfig{SendCQ: cq, RecvDepth: 4 * cq.Depth()}).init()
	r.ok(errorOf(e.qp.PostRecv(make([]uverbs.RecvWR, 4*cq.Depth()))))
	r.ok(e.qp.Fail())
	r.equal("subject", r.event(uverbs.EventCQError).CQ, cq)
	if _, err := cq.Wait(r.ctx, make([]uverbs.Completion, 1)); !errors.Is(err, uverbs.ErrOverrun) {
		r.Errorf("after losing completions, Wait gave %v", err)
	}
}

func TestAResetForgetsWhyTheQueuePairFailed(t *testing.T) {
	conform(t, trial{"flushed after a reset", func(r *rig) {
		a, _ := r.pair(uverbs.QPConfig{})
		a.send(uverbs.SendWR{ID: 1, SGEs: []uverbs.SGE{{Addr: a.mr.Addr() - 1, Len: 1, LKey: a.mr.LKey()}}})
		if c := a.next(); c.Status == uverbs.Success || c.Status == uverbs.StatusFlushed {
			r.Fatalf("a send from outside its region gave %+v", c)
		}
		r.ok(a.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
		a.init().receive(1, nil)
		r.ok(a.qp.Fail())
		a.fails(1, uverbs.StatusFlushed)
	}})
}
