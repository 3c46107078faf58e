package oracle

import (
	"encoding/binary"
	"slices"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/oracle"
	"github.com/verbena-rdma/verbena/uverbs"
)

func (x *traffic) sendsAndWrites(queue int) {
	for lap := range laps {
		for _, kind := range []struct {
			op, completes uverbs.Opcode
			receipt       uverbs.Completion
		}{
			{uverbs.OpSend, uverbs.OpSend, uverbs.Completion{Op: uverbs.OpRecv}},
			{uverbs.OpSendImm, uverbs.OpSend, uverbs.Completion{Op: uverbs.OpRecv, Flags: uverbs.WithImm, Imm: 0x01020304}},
			{uverbs.OpWriteImm, uverbs.OpWrite, uverbs.Completion{Op: uverbs.OpRecvWriteImm, Flags: uverbs.WithImm, Imm: 0x01020304}},
		} {
			wr, length := x.message(kind.op, lap)
			kind.receipt.ID, kind.receipt.Len = uint64(lap), uint32(length)
			x.receive(queue, uint64(lap))
			x.run(sender, wr, uverbs.Completion{Op: kind.completes})
			x.expect(receiver, kind.receipt)
			x.arrived(0, length)
		}
	}
}

func (x *traffic) unreliable() {
	x.connect(uverbs.UC, false)
	x.sendsAndWrites(receiver)
}

func (x *traffic) shared() {
	_, err := x.library.CreateSRQ(uverbs.SRQConfig{Depth: 3, SGEs: 3})
	must.OK(x.T, err)
	x.connect(uverbs.RC, true)
	x.sendsAndWrites(oracle.SharedQueue)
}

func (x *traffic) reliable() {
	x.connect(uverbs.RC, false)
	x.sendsAndWrites(receiver)

	clear(x.memory[target:])
	x.run(sender, uverbs.SendWR{Op: uverbs.OpRead, SGEs: x.sges(target, 1500), RemoteAddr: x.address(0), RKey: x.key}, uverbs.Completion{Op: uverbs.OpRead, Len: 1500})
	x.arrived(0, 1500)

	// A ConnectX keeps the word in the order of the host that it is in.
	clear(x.memory[target:])
	atomic := uverbs.SendWR{SGEs: []uverbs.SGE{{Addr: x.address(target + 8), Len: 8, LKey: x.key}}, RemoteAddr: x.address(target), RKey: x.key}
	for _, step := range []struct {
		op                         uverbs.Opcode
		operand, compare, old, now uint64
	}{{uverbs.OpFetchAdd, 0x1ff, 0, 0, 0x1ff}, {uverbs.OpCompareSwap, 5, 4, 0x1ff, 0x1ff}, {uverbs.OpCompareSwap, 5, 0x1ff, 0x1ff, 5}} {
		atomic.Op, atomic.Operand, atomic.Compare = step.op, step.operand, step.compare
		x.run(sender, atomic, uverbs.Completion{Op: step.op, Len: 8})
		if now, old := binary.NativeEndian.Uint64(x.memory[target:]), binary.NativeEndian.Uint64(x.memory[target+8:]); old != step.old || now != step.now {
			x.Fatalf("%+v fetched %#x and left %#x", step, old, now)
		}
	}
}

func (x *traffic) datagrams() {
	const routingHeader = 40
	x.connect(uverbs.UD, false)
	must.OK(x.T, x.library.CreateAH(x.path))
	for lap := range laps {
		wr, length := x.message(uverbs.OpSend, lap)
		wr.To = &uverbs.Destination{QPNum: x.nums[receiver], QKey: oracle.QKey, Path: 0}
		want := uverbs.Completion{Op: uverbs.OpRecv, Len: uint32(routingHeader + length), SourceQP: x.nums[sender], SourceLID: x.path.LID}
		if x.path.GID.IsValid() {
			// On RoCE the bits of the SL tell the kind of header, and 2 is IPv4.
			want.Flags, want.SL = uverbs.WithGRH, 2
		}
		x.receive(receiver, 0)
		x.run(sender, wr, uverbs.Completion{Op: uverbs.OpSend})
		x.expect(receiver, want)
		x.arrived(routingHeader, length)
	}
}

func (x *traffic) windows() {
	x.connect(uverbs.RC, false)
	key, err := x.library.AllocMW()
	must.OK(x.T, err)
	var write uverbs.SendWR
	for lap := range laps {
		bind := uverbs.Bind{Range: uverbs.SGE{Addr: x.address(target), Len: 256, LKey: x.key}, NewKey: key&^0xff | (key+1)&0xff, Access: uverbs.RemoteWrite}
		x.run(receiver, uverbs.SendWR{Op: uverbs.OpBind, RKey: key, Bind: &bind}, uverbs.Completion{Op: uverbs.OpBind})
		key = bind.NewKey

		var length int
		clear(x.memory[target:])
		write, length = x.message(uverbs.OpWrite, lap)
		write.RKey = key
		x.run(sender, write, uverbs.Completion{Op: uverbs.OpWrite})
		x.arrived(0, length)

		if lap%3 == 0 {
			x.run(receiver, uverbs.SendWR{Op: uverbs.OpLocalInvalidate, RKey: key}, uverbs.Completion{Op: uverbs.OpLocalInvalidate})
			continue
		}
		x.receive(receiver, 0)
		x.run(sender, uverbs.SendWR{Op: uverbs.OpSendInvalidate, RKey: key}, uverbs.Completion{Op: uverbs.OpSend})
		x.expect(receiver, uverbs.Completion{Op: uverbs.OpRecv, Flags: uverbs.WithInvalidate, Imm: key})
	}
	x.run(sender, write, uverbs.Completion{Status: uverbs.StatusRemoteAccess})
	x.run(sender, write, uverbs.Completion{Status: uverbs.StatusFlushed})
	if got := x.kernel.Violations(); !slices.EqualFunc(got, []connectx.Rule{connectx.RemoteProtection}, func(v connectx.Violation, r connectx.Rule) bool { return v.Rule == r }) {
		x.Errorf("want only the write through the dead key, got %v", got)
	}
}

func (x *traffic) events() {
	x.connect(uverbs.RC, false)
	// More than the four values of the sequence number.
	for range 9 {
		must.OK(x.T, x.library.Arm(sender, false))
		x.library.RingDoorbells()
		x.run(sender, uverbs.SendWR{Op: uverbs.OpWrite}, uverbs.Completion{Op: uverbs.OpWrite})
		must.OK(x.T, x.library.TakeEvent(sender))
	}
}
