package uverbs_test

import (
	"encoding/binary"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestConformanceTransfers(t *testing.T) {
	var trials []trial
	for _, qpType := range []uverbs.QPType{uverbs.RC, uverbs.UC} {
		for _, c := range []struct {
			name string
			run  func(a, b *end)
		}{
			{"send", sendSizes}, {"immediate", immediateData}, {"inline", inlineData}, {"gather", gatherAndScatter},
		} {
			trials = append(trials, trial{qpType.String() + " " + c.name, func(r *rig) {
				c.run(r.pair(uverbs.QPConfig{Type: qpType, SendSGEs: 4, RecvSGEs: 3, MaxInline: 200}))
			}})
		}
	}
	conform(t, append(trials,
		trial{"around a page", transfersAroundAPage}, trial{"atomics", atomics}, trial{"fence", fence},
		trial{"unsignalled", unsignalled}, trial{"signal all", signalAll}, trial{"laps of the rings", laps},
		trial{"separate queues", separateCompletionQueues}, trial{"IPv6", overIPv6}, trial{"lesser MTU", lesserMTU},
		trial{"loopback address", overLoopback}, trial{"chosen address", atAChosenAddress})...)
}

func sendSizes(a, b *end) {
	mtu := a.endpoint.MTU
	for i, size := range []int{0, 1, 31, 32, 33, 64, 65, mtu - 1, mtu, mtu + 1, 3*mtu + 7} {
		id := uint64(i) | 1<<63
		clear(b.memory)
		b.receive(id, b.span(0, 4*mtu))
		a.run(uverbs.SendWR{ID: ^id, SGEs: a.span(i, size)}, uverbs.OpSend)
		c := b.succeeds(id, uverbs.OpRecv)
		b.equal("length", int(c.Len), size)
		b.equal("flags", c.Flags&(uverbs.WithImm|uverbs.WithInvalidate), uverbs.CompletionFlags(0))
		b.same(b.memory[:size+1], append(slices.Clone(a.memory[i:][:size]), 0))
	}
}

func immediateData(a, b *end) {
	b.receive(1, b.span(0, 100))
	b.receive(2, nil)
	a.run(uverbs.SendWR{Op: uverbs.OpSendImm, Imm: 0x01020304, SGEs: a.span(0, 10)}, uverbs.OpSend)
	a.run(b.aim(uverbs.SendWR{Op: uverbs.OpWriteImm, Imm: 0xa1b2c3d4, SGEs: a.span(10, 5000)}, 10), uverbs.OpWrite)
	for i, want := range []uverbs.Completion{{Op: uverbs.OpRecv, Imm: 0x01020304, Len: 10}, {Op: uverbs.OpRecvWriteImm, Imm: 0xa1b2c3d4, Len: 5000}} {
		c := b.succeeds(uint64(i+1), want.Op)
		b.equal("immediate", c.Imm, want.Imm)
		b.equal("length", c.Len, want.Len)
		b.equal("flag", c.Flags&uverbs.WithImm, uverbs.WithImm)
	}
	b.same(b.memory[:5010], a.memory[:5010])
}

func inlineData(a, b *end) {
	most := a.qp.Config().MaxInline
	for _, size := range []int{1, 12, 13, 44, 45, 200, most} {
		payload := slices.Clone(a.memory[size:][:size])
		b.receive(0, b.span(most, most))
		a.send(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, Inline: payload}, 0), uverbs.SendWR{Flags: uverbs.Signaled, Inline: payload})
		clear(payload) // The post has copied it.
		a.succeeds(0, uverbs.OpSend)
		b.equal("length", int(b.succeeds(0, uverbs.OpRecv).Len), size)
		b.same(b.memory[:size], a.memory[size:][:size])
		b.same(b.memory[most:][:size], a.memory[size:][:size])
	}
}

func gatherAndScatter(a, b *end) {
	b.receive(0, slices.Concat(b.span(9000, 7), b.span(0, 0), b.span(100, 6000)))
	a.run(uverbs.SendWR{SGEs: slices.Concat(a.span(500, 3), a.span(0, 0), a.span(20000, 5000), a.span(1, 1))}, uverbs.OpSend)
	b.equal("length", b.succeeds(0, uverbs.OpRecv).Len, uint32(5004))
	b.same(slices.Concat(b.memory[9000:9007], b.memory[100:5097]), slices.Concat(a.memory[500:503], a.memory[20000:25000], a.memory[1:2]))
}

// The bytes on both sides of each transfer are canaries.
func transfersAroundAPage(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	page := min(os.Getpagesize(), memorySize/8)
	landing := memorySize / 2
	for _, offset := range []int{page - 9, page - 1, page, page + 1} {
		for _, length := range []int{0, 1, 9, page - 1, page, page + 1} {
			want := make([]byte, landing)
			copy(want[offset:], a.memory[offset:][:length])
			clear(b.memory)
			clear(a.memory[landing:])
			a.send(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(offset, length)}, offset))
			c := a.run(b.aim(uverbs.SendWR{Op: uverbs.OpRead, SGEs: a.span(landing+offset, length)}, offset), uverbs.OpRead)
			r.equal("length of the read", int(c.Len), length)
			r.same(b.memory[:landing], want)
			r.same(a.memory[landing:], want)
		}
	}
}

func atomics(r *rig) {
	if !r.device.Attr().Atomics {
		r.Skip("the device has no atomics")
	}
	a, b := r.pair(uverbs.QPConfig{})
	binary.NativeEndian.PutUint64(b.memory[8:], 1<<40)
	for _, step := range []struct {
		request       uverbs.SendWR
		before, after uint64
	}{
		{uverbs.SendWR{Op: uverbs.OpFetchAdd, Operand: 5}, 1 << 40, 1<<40 + 5},
		{uverbs.SendWR{Op: uverbs.OpCompareSwap, Compare: 5, Operand: 9}, 1<<40 + 5, 1<<40 + 5},
		{uverbs.SendWR{Op: uverbs.OpCompareSwap, Compare: 1<<40 + 5, Operand: 9}, 1<<40 + 5, 9},
		{uverbs.SendWR{Op: uverbs.OpFetchAdd, Operand: ^uint64(0)}, 9, 8},
	} {
		step.request.SGEs = a.span(0, 8)
		r.equal("length", a.run(b.aim(step.request, 8), step.request.Op).Len, uint32(8))
		r.equal("old value", binary.NativeEndian.Uint64(a.memory), step.before)
		r.equal("new value", binary.NativeEndian.Uint64(b.memory[8:]), step.after)
	}
}

// The send's bytes are those that the read before it is still fetching.
func fence(r *rig) {
	const size = memorySize / 4
	a, b := r.pair(uverbs.QPConfig{})
	a.receive(0, a.span(size, size))
	b.send(a.aim(uverbs.SendWR{Op: uverbs.OpRead, SGEs: b.span(0, size)}, 0), uverbs.SendWR{Flags: uverbs.Fence, SGEs: b.span(0, size)})
	a.succeeds(0, uverbs.OpRecv)
	r.same(a.memory[size:][:size], a.memory[:size])
}

func unsignalled(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	write := b.aim(uverbs.SendWR{ID: 1, Op: uverbs.OpWrite, SGEs: a.span(0, 8)}, 0)
	a.send(write, write, write)
	write.ID = 2
	a.run(write, uverbs.OpWrite)
	a.quiet()
	b.quiet()
}

func signalAll(r *rig) {
	a, b := r.pair(uverbs.QPConfig{SignalAll: true})
	a.send(b.aim(uverbs.SendWR{ID: 1, Op: uverbs.OpWrite}, 0), b.aim(uverbs.SendWR{ID: 2, Op: uverbs.OpRead, SGEs: a.span(0, 8)}, 0))
	a.succeeds(1, uverbs.OpWrite)
	a.succeeds(2, uverbs.OpRead)
}

// Every batch fills the granted depth, and the rings wrap many times.
func laps(r *rig) {
	small := func() *end {
		return r.newEnd(uverbs.QPConfig{SendCQ: must.Value(r.device.CreateCQ(uverbs.CQConfig{Depth: 31})), SendDepth: 5, RecvDepth: 31, MaxInline: 100})
	}
	a, b := r.connect(small(), small())
	depth := min(a.qp.Config().SendDepth, 31)
	for id := 0; id < 300; id += depth {
		var batch []uverbs.SendWR
		for i := range depth {
			b.receive(uint64(id+i), b.span(100*i, 100))
			batch = append(batch, uverbs.SendWR{ID: uint64(id + i), Inline: a.memory[id+i:][:100]})
		}
		batch[depth-1].Flags = uverbs.Signaled
		a.send(batch...)
		a.succeeds(batch[depth-1].ID, uverbs.OpSend)
		for i, sent := range batch {
			b.succeeds(sent.ID, uverbs.OpRecv)
			r.same(b.memory[100*i:][:100], sent.Inline)
		}
	}
}

func separateCompletionQueues(r *rig) {
	receives := must.Value(r.device.CreateCQ(uverbs.CQConfig{}))
	a, b := r.connect(r.newEnd(uverbs.QPConfig{}), r.newEnd(uverbs.QPConfig{RecvCQ: receives}))
	a.deliver(b, 7, 0)
	b.quiet()
	b.cq = receives
	b.succeeds(7, uverbs.OpRecv)
}

// connectWith is connect with each side's own settings.
func (r *rig) connectWith(first, second uverbs.InitConfig) (a, b *end) {
	a, b = r.newEnd(uverbs.QPConfig{}), r.newEnd(uverbs.QPConfig{})
	first.Access, second.Access = remote, remote
	a.endpoint, b.endpoint = must.Value(a.qp.Init(&first)), must.Value(b.qp.Init(&second))
	r.ok(a.qp.Connect(b.endpoint))
	r.ok(b.qp.Connect(a.endpoint))
	clear(b.memory)
	b.run(a.aim(uverbs.SendWR{Op: uverbs.OpRead, SGEs: b.span(0, 3000)}, 0), uverbs.OpRead)
	r.same(b.memory[:3000], a.memory[:3000])
	return a, b
}

func overIPv6(r *rig) {
	if !r.on.Addr6.IsValid() {
		r.Skip("the device has no IPv6 address")
	}
	a, _ := r.connectWith(uverbs.InitConfig{Peer: r.on.Addr6}, uverbs.InitConfig{Peer: r.on.Addr6})
	if !r.onInfiniBand() {
		r.equal("GID", a.endpoint.GID, r.on.Addr6)
	}
}

// Two programs of one host often know each other only by its loopback address.
func overLoopback(r *rig) {
	local := uverbs.InitConfig{Peer: netip.MustParseAddr("127.0.0.1")}
	r.connectWith(local, local)
}

func atAChosenAddress(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	const far = 0x7654 << 32
	at := far + b.mr.Addr()%(1<<20)
	r.refused(errorOf(b.pd.RegisterAt(b.memory, at+1, remote)), uverbs.ErrInvalidArgument, "into a page")
	own := b.mr.Addr()
	b.mr = must.Value(b.pd.RegisterAt(b.memory, at, everything))
	a.run(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(0, 9000)}, 100), uverbs.OpWrite)
	b.run(a.aim(uverbs.SendWR{Op: uverbs.OpRead, SGEs: b.span(9100, 9000)}, 9000), uverbs.OpRead)
	r.same(b.memory[100:][:18000], a.memory[:18000])
	a.send(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(0, 8), RemoteAddr: own, RKey: b.mr.RKey()})
	a.fails(0, uverbs.StatusRemoteAccess)
}

func lesserMTU(r *rig) {
	a, _ := r.connectWith(uverbs.InitConfig{Peer: r.on.Addr}, uverbs.InitConfig{Peer: r.on.Addr, MTU: 256})
	r.equal("path MTU", must.Value(a.qp.Query()).PathMTU, 256)
}
