//go:build linux

package sim_test

import (
	"bytes"
	"slices"
	"testing"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/testing/must"
)

// Opcodes, flags and syndromes, from libmlx5's mlx5dv.h.
const (
	sendInvalidate, write, send, sendImm, read, fetchAdd, umr = 0x01, 0x08, 0x0a, 0x0b, 0x10, 0x12, 0x25

	solicited, signal, smallFence, fence = 0x02, 0x08, 0x20, 0x80

	good, tooLong, badEntry, badLocalKey, flushed, badBind     = 0x00, 0x01, 0x02, 0x04, 0x05, 0x06
	badRequest, badRemoteKey, peerFailed, noAnswer, neverReady = 0x12, 0x13, 0x14, 0x15, 0x16
)

func data(b []byte, key uint32) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, uint32(len(b))), key), address(b))
}

func remote(b []byte, key uint32) []byte {
	return be.AppendUint64(be.AppendUint64(nil, address(b)), uint64(key)<<32)
}

func (e *end) own(n int) []byte { return data(e.memory[:n], e.key) }

// entry is a signalled request whose index and queue pair post fills in.
func entry(opcode, flags byte, general uint32, segments ...[]byte) []byte {
	b := slices.Concat(append([][]byte{make([]byte, 16)}, segments...)...)
	b[3], b[7], b[11] = opcode, byte(len(b)/16), flags|signal
	be.PutUint32(b[12:], general)
	return b
}

// bind is what libmlx5 writes to give a window the next key byte.
func (e *end) bind(key uint32, b []byte, regionKey uint32, rights byte) []byte {
	body := make([]byte, 176)
	body[0], body[5], body[50] = 0xb0, 4, rights
	be.PutUint64(body[8:], 0x203c6041)
	be.PutUint32(body[52:], e.num<<8|(key+1)&0xff)
	be.PutUint64(body[64:], address(b))
	be.PutUint64(body[72:], uint64(len(b)))
	copy(body[112:], data(b, regionKey))
	return entry(umr, smallFence, key, body)
}

func nextKey(key uint32) uint32 { return key&^0xff | (key+1)&0xff }

func invalidate(key uint32) []byte {
	body := make([]byte, 112)
	body[0], body[48] = 0x98, 0x40
	be.PutUint64(body[8:], 0x20006000)
	be.PutUint32(body[52:], 0xffffff00)
	return entry(umr, smallFence, key, body)
}

// place writes entries into the ring and the record, and returns the last.
func (e *end) place(entries ...[]byte) (last []byte) {
	for _, last = range entries {
		be.PutUint16(last[1:], e.blocks)
		be.PutUint32(last[4:], e.num<<8|uint32(last[7]))
		for block := range slices.Chunk(last, 64) {
			copy(e.sq[e.blocks%sendBlocks*64:], block)
			e.blocks++
		}
	}
	be.PutUint32(e.record[4:], uint32(e.blocks))
	return last
}

func (e *end) post(entries ...[]byte) { e.store(0x800, e.place(entries...)[:8]) }

func (e *end) receive(segment []byte) {
	copy(e.rq[e.posted%receives*16:], segment)
	e.posted++
	be.PutUint32(e.record, uint32(e.posted))
}

func TestCompletionsHaveTheCardsLayout(t *testing.T) {
	a, b := newRig(t, nil).pair()
	for round := range uint16(3 * cqEntries) {
		copy(a.memory, "hello")
		b.receive(b.own(8))
		a.post(entry(sendImm, solicited, 0xa1b2c3d4, a.own(5)))
		owner := byte(round / cqEntries & 1)

		want := make([]byte, 64)
		be.PutUint32(want[32:], userIndex)
		be.PutUint32(want[56:], sendImm<<24|a.num)
		be.PutUint16(want[60:], round)
		want[63] = owner
		equal(t, "the requester's entry", string(a.poll()), string(want))

		be.PutUint32(want[36:], 0xa1b2c3d4)
		be.PutUint32(want[44:], 5)
		be.PutUint32(want[56:], b.num)
		want[63] = 0x32 | owner
		equal(t, "the responder's entry", string(b.poll()), string(want))
		equal(t, "the message", string(b.memory[:6]), "hello\x00")
	}
}

func TestInlineDataWrapsAroundTheRing(t *testing.T) {
	a, b := newRig(t, nil).pair()
	for round := range byte(sendBlocks) {
		payload := bytes.Repeat([]byte{round + 1}, 140)
		b.receive(b.own(200))
		a.post(entry(send, 0, 0, be.AppendUint32(nil, 1<<31|140), payload))
		a.expect(good)
		b.expect(good)
		equal(t, "the message", string(b.memory[:140]), string(payload))
	}
}

func TestScatterToCQELeavesTheBufferAlone(t *testing.T) {
	r := newRig(t, nil)
	a, b := r.newEnd(), must.Value(r.tryEnd(func(driver *abi.Mlx5IbCreateQp) { driver.Flags |= abi.MLX5_QP_FLAG_SCATTER_CQE }))
	a.connect(pathTo(b))
	b.connect(pathTo(a))
	copy(a.memory, "small")
	b.receive(b.own(64))
	a.post(entry(send, 0, 0, a.own(5)))
	got := b.poll()
	equal(t, "op_own", got[63], 0x24)
	equal(t, "the entry's payload", string(got[:5]), "small")
	equal(t, "the buffer's first byte", b.memory[0], 0)
}

func TestAProvidersMistakesAreCaught(t *testing.T) {
	writing := func(a, b *end) []byte { return entry(write, 0, 0, remote(b.memory, b.key), a.own(8)) }
	damaged := func(offset int, value byte) func(a, b *end) {
		return func(a, b *end) {
			a.place(writing(a, b))
			a.sq[offset] = value
			a.Run()
		}
	}
	damagedBind := func(offset int, value byte) func(a, b *end) {
		return func(a, _ *end) {
			request := a.bind(a.newWindow(a.pd), a.memory, a.key, 0x10)
			request[offset] = value
			a.post(request)
		}
	}
	for name, c := range map[string]struct {
		do   func(a, b *end)
		rule connectx.Rule
	}{
		"a wrong index":                {damaged(2, 9), connectx.MalformedEntry},
		"a wrong QP number":            {damaged(6, 0xee), connectx.MalformedEntry},
		"the LOCAL_INVAL opcode":       {damaged(3, 0x1b), connectx.MalformedEntry},
		"no segments":                  {damaged(7, 0), connectx.MalformedEntry},
		"no remote address":            {damaged(7, 1), connectx.MalformedEntry},
		"a record that counts entries": {damaged(7, 5), connectx.MalformedEntry},
		"an empty data segment":        {damaged(35, 0), connectx.MalformedEntry},
		"inline beyond the entry":      {func(a, _ *end) { a.post(entry(send, 0, 0, be.AppendUint64(be.AppendUint64(nil, (1<<31|13)<<32), 0))) }, connectx.MalformedEntry},
		"a bind with no check":         {damagedBind(16, 0x90), connectx.MalformedEntry},
		"a short key list":             {damagedBind(21, 1), connectx.MalformedEntry},
		"a bind with a thin mask":      {damagedBind(31, 0), connectx.MalformedEntry},
		"a bind for another QP":        {damagedBind(68, 1), connectx.MalformedEntry},
		"no fence after a bind": {func(a, b *end) {
			a.post(a.bind(a.newWindow(a.pd), a.memory, a.key, 0x10))
			a.post(writing(a, b))
		}, connectx.UnfencedUMR},
		"the first entry's doorbell": {func(a, b *end) {
			first := writing(a, b)
			a.place(first, writing(a, b))
			a.store(0x800, first[:8])
		}, connectx.BadDoorbell},
		"a torn BlueFlame copy": {func(a, b *end) {
			a.post(writing(a, b))
			a.store(0x900, a.place(writing(a, b)))
			a.store(0x800, a.place(writing(a, b))[:32])
		}, connectx.BadDoorbell},
		"one BlueFlame half twice": {func(a, b *end) {
			a.store(0x800, a.place(writing(a, b)))
			a.store(0x800, a.place(writing(a, b)))
		}, connectx.BadDoorbell},
		"a register that is none": {func(a, b *end) { a.store(0x808, a.place(writing(a, b))[:8]) }, connectx.BadDoorbell},
		"an arming with no record": {func(a, _ *end) {
			a.store(0x20, be.AppendUint32(be.AppendUint32(nil, 1<<24), a.cq.num))
		}, connectx.BadDoorbell},
		"a slot reused with no completion": {func(a, b *end) {
			for range sendBlocks + 1 {
				request := writing(a, b)
				request[11] = 0
				a.post(request)
			}
		}, connectx.QueueOverrun},
		"a send before RTS": {func(a, b *end) {
			early := a.newEnd()
			a.ok(early.modify(1, stepMasks[1], pathTo(b)))
			early.post(writing(early, b))
			early.expect()
		}, connectx.WrongState},
		"a record kept over a reset": {func(a, b *end) {
			a.post(writing(a, b))
			a.ok(a.modify(0, 1, pathTo(b)))
			a.ok(a.modify(1, stepMasks[1], pathTo(b)))
			a.broke(connectx.BadPlacement, connectx.WrongState)
		}, 0},
		"a ring unmapped in use": {func(a, _ *end) { a.ok(a.Unmap(a.ring)) }, connectx.BadPlacement},
		"a zeroed CQ": {func(a, _ *end) {
			must.Value(a.tryCQ(cqEntries-1, func(c *cq, _ *abi.Mlx5IbCreateCq) { clear(c.ring) }))
		}, connectx.BadPlacement},
		"a CQ asked for at its full size": {func(a, _ *end) { must.Value(a.tryCQ(cqEntries, func(*cq, *abi.Mlx5IbCreateCq) {})) }, connectx.BadPlacement},
		"two records in a cache line": {func(a, _ *end) {
			must.Value(a.tryEnd(func(driver *abi.Mlx5IbCreateQp) { driver.DbAddr = address(a.record) + 8 }))
		}, connectx.BadPlacement},
		"a ring inside a page": {func(a, _ *end) {
			must.Value(a.tryEnd(func(driver *abi.Mlx5IbCreateQp) { driver.BufAddr += 64 }))
		}, connectx.BadPlacement},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, nil)
			if c.do(r.pair()); c.rule != 0 {
				r.broke(c.rule)
			}
		})
	}
}

func TestDoorbellsThatOverwriteEachOtherAreAllServed(t *testing.T) {
	for _, loserFirst := range []bool{false, true} {
		loser, winner := newRig(t, nil).pair()
		register := loser.registers[0x800:]
		copy(register, loser.place(entry(write, 0, 0, remote(winner.memory, winner.key), loser.own(8)))[:8])
		copy(register, winner.place(entry(write, 0, 0, remote(loser.memory, loser.key), winner.own(8)))[:8])
		order := []*end{winner, loser}
		if loserFirst {
			slices.Reverse(order)
		}
		for _, e := range order {
			e.DoorbellHook()(unsafe.Pointer(&register[0]), e.num)
			e.expect(good)
		}
	}
}

// exchange is one send and its receive, with nothing allocated on this side.
func exchange(a, b *end, request, buffer []byte, between func()) {
	b.receive(buffer)
	a.post(request)
	between()
	if a.poll() == nil || b.poll() == nil {
		a.Fatal("a completion is missing")
	}
}

func TestTheDataPathAllocatesNothing(t *testing.T) {
	a, b := newRig(t, nil).pair()
	key := b.newWindow(b.pd)
	bind, buffer := b.bind(key, b.memory, b.key, 0x30), b.own(64)
	requests := [][]byte{
		entry(read, 0, 0, remote(b.memory, 0), a.own(64)), entry(write, fence, 0, remote(b.memory, 0), a.own(64)),
		entry(sendInvalidate, 0, 0, a.own(64)),
	}
	if n := testing.AllocsPerRun(600, func() {
		be.PutUint32(bind[12:], key)
		key = nextKey(key)
		bind[71] = byte(key)
		b.post(bind)
		be.PutUint32(requests[0][24:], key)
		be.PutUint32(requests[1][24:], key)
		be.PutUint32(requests[2][12:], key)
		a.post(requests[:2]...)
		exchange(a, b, requests[2], buffer, func() { a.poll(); a.poll(); b.poll() })
	}); n != 0 {
		t.Errorf("a round allocates %v times", n)
	}
}

func BenchmarkSendAndReceive(b *testing.B) {
	from, to := newRig(b, nil).pair()
	request, buffer := entry(send, 0, 0, from.own(64)), to.own(64)
	b.ReportAllocs()
	for b.Loop() {
		exchange(from, to, request, buffer, func() {})
	}
}
