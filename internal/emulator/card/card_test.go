package card

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

func with[T any](value T, change func(T)) T {
	change(value)
	return value
}

func TestBadCommandsGetTheirStatus(t *testing.T) {
	d := newDriver(t)
	p, page := d.loop(reliable, libmlx5, nil), d.page()
	cq := func(change func(ifc.Cqc)) []byte {
		return with(d.cqCommand(page), func(in ifc.CreateCqIn) { change(in.CqContext()) })
	}
	qp := func(change func(ifc.Qpc)) []byte {
		return with(d.qpCommand(reliable, libmlx5, page), func(in ifc.CreateQpIn) { change(in.Qpc()) })
	}
	key := func(change func(ifc.Mkc)) []byte {
		return with(d.keyCommand(connectx.ByPages), func(in ifc.CreateMkeyIn) { change(in.MemoryKeyMkeyEntry()) })
	}
	for name, c := range map[string]struct {
		opcode ifc.Opcode
		in     []byte
		want   connectx.Status
	}{
		"unknown opcode":      {0xfff, naming(0), connectx.BadOpcode},
		"cut short":           {ifc.OpCreateQp, naming(0), connectx.BadInputLength},
		"too few pages":       {ifc.OpCreateCq, cq(func(c ifc.Cqc) { c.SetLogCqSize(7) }), connectx.BadInputLength},
		"too many entries":    {ifc.OpCreateCq, cq(func(c ifc.Cqc) { c.SetLogCqSize(23) }), connectx.BadParameter},
		"ring in no memory":   {ifc.OpCreateCq, d.cqCommand(1 << 40), connectx.BadParameter},
		"ring off its page":   {ifc.OpCreateCq, d.cqCommand(page + 64), connectx.BadParameter},
		"record in no memory": {ifc.OpCreateCq, cq(func(c ifc.Cqc) { c.SetDbrAddr(ramStart + ramSize - 4) }), connectx.BadParameter},
		"record off its word": {ifc.OpCreateCq, cq(func(c ifc.Cqc) { c.SetDbrAddr(page + 1) }), connectx.BadParameter},
		"no such event queue": {ifc.OpCreateCq, cq(func(c ifc.Cqc) { c.SetCEqnOrApuElement(d.eq + 1) }), connectx.BadResource},
		"no such doorbells":   {ifc.OpCreateQp, qp(func(c ifc.Qpc) { c.SetUarPage(d.uar + 1) }), connectx.BadResource},
		"no such CQ":          {ifc.OpCreateQp, qp(func(c ifc.Qpc) { c.SetCqnRcv(p.number) }), connectx.BadResource},
		"absent transport":    {ifc.OpCreateQp, qp(func(c ifc.Qpc) { c.SetSt(3) }), connectx.BadParameter},
		"wide receives":       {ifc.OpCreateQp, qp(func(c ifc.Qpc) { c.SetLogRqStride(7) }), connectx.BadParameter},
		"no such domain":      {ifc.OpCreateMkey, key(func(c ifc.Mkc) { c.SetPd(d.domain + 1) }), connectx.BadResource},
		"endless list":        {ifc.OpCreateMkey, key(func(c ifc.Mkc) { c.SetTranslationsOctwordSize(1 << 31) }), connectx.LimitExceeded},
		"too many keys in a list": {
			ifc.OpCreateMkey, key(func(c ifc.Mkc) { c.SetAccessMode10(2); c.SetTranslationsOctwordSize(connectx.MaxKeysInList + 1) }), connectx.BadParameter,
		},
		"no such key":               {ifc.OpDestroyMkey, naming(5), connectx.BadResource},
		"CQ in use":                 {ifc.OpDestroyCq, naming(d.cq), connectx.InUse},
		"move from the wrong state": {ifc.OpInit2rtrQp, p.moveCommand(), connectx.BadQPState},
		"address beyond the table": {
			ifc.OpSetRoceAddress, with(ifc.New[ifc.SetRoceAddressIn](), func(in ifc.SetRoceAddressIn) { in.SetRoceAddressIndex(255) }), connectx.BadParameter,
		},
	} {
		if got, _ := d.try(c.opcode, c.in); got != c.want {
			t.Errorf("%s: status %#x (%v), want %v", name, uint8(got), got, c.want)
		}
	}
}

func TestABadSlotIsNotDelivered(t *testing.T) {
	d := newDriver(t)
	for want, offset := range map[delivery]int{
		badInputLength: slotInputLength, badOutputLength: slotOutputLength, badInputPointer: slotInputBlocks, badOutputPointer: slotOutputBlocks,
	} {
		slot := d.slot(d.history[len(d.history)-1], pageSize)
		slot[offset] = 0x7f
		if got, _ := d.run(slot); got != want {
			t.Errorf("with byte %d spoiled, the delivery is %d, want %d", offset, got, want)
		}
	}
}

func TestNumbersRunOutAndComeBack(t *testing.T) {
	d := newDriver(t)
	for range maxCounters {
		d.make(ifc.OpAllocQCounter, naming(0))
	}
	full, _ := d.try(ifc.OpAllocQCounter, naming(0))
	d.make(ifc.OpDeallocQCounter, naming(9))
	twice, _ := d.try(ifc.OpDeallocQCounter, naming(9))
	if next := d.make(ifc.OpAllocQCounter, naming(0)); full != connectx.LimitExceeded || twice != connectx.BadResource || next != 9 {
		t.Errorf("one too many: %v; freed twice: %v; the next is %d", full, twice, next)
	}
}

func TestAWriteIsCountedAndInterrupts(t *testing.T) {
	d := newDriver(t)
	p := d.loop(reliable, libmlx5, nil)
	d.store(d.buffer, []byte("written"))
	d.write(int(d.uar)*pageSize+uarArmEQ, be.AppendUint32(nil, d.eq<<24))
	d.write(int(d.uar)*pageSize+connectx.UARArm, be.AppendUint64(nil, uint64(d.cq)))
	p.post(p.entry(opWrite, 0, d.remote(d.region, 100), d.data(0, 7)))
	if got := d.syndromes(); !bytes.Equal(got, []byte{0}) || string(d.load(d.buffer+100, 7)) != "written" || d.interrupts != 1 {
		t.Errorf("syndromes %x, %d interrupts, and the target holds %q", got, d.interrupts, d.load(d.buffer+100, 7))
	}
	want := connectx.QPCounts{QP: p.number, Counts: connectx.Counts{Doorbells: 1, SendEntryBytes: 64, DataBytes: 7, Completions: 1, Interrupts: 1}}
	if got := d.card.Counts(); !slices.Equal(got, []connectx.QPCounts{want}) {
		t.Errorf("counts %+v, want %+v", got, want)
	}
}

func TestOnlyOurProviderIsHeldToTheStrictRules(t *testing.T) {
	for userIndex, want := range map[uint32]connectx.Rule{ourProvider: connectx.UnfencedUMR, libmlx5: 0, mask24: 0} {
		d := newDriver(t)
		p := d.loop(reliable, userIndex, nil)
		p.post(p.bind())
		p.post(p.entry(opWrite, 0, d.remote(d.window, 100), d.data(0, 8)))
		violation, _ := errors.AsType[connectx.Violation](errors.Join(d.card.ProviderFaults()...))
		if got := d.syndromes(); !bytes.Equal(got, []byte{0, 0}) || violation.Rule != want {
			t.Errorf("user index %#x: syndromes %x, and %v", userIndex, got, violation)
		}
	}
}

func TestADeadCardReadsAsOnesAndForgets(t *testing.T) {
	d := newDriver(t)
	d.card.SetDead(true)
	if got := d.access(proxyBARRead, barMessage(healthCounter, make([]byte, 4))); be.Uint32(got[:]) != 1<<32-1 {
		t.Errorf("the health counter reads %x", got)
	}
	d.card.SetDead(false)
	if status, _ := d.try(ifc.OpDestroyCq, naming(d.cq)); status != connectx.BadResource {
		t.Errorf("destroying an old CQ: %v", status)
	}
}

func TestObjectsShareOneBudgetOfTheHostsMemory(t *testing.T) {
	d := newDriver(t)
	large := d.keyCommand(connectx.ByPages)
	large.MemoryKeyMkeyEntry().SetTranslationsOctwordSize((1<<30 - 1<<20) / 16)
	key, page := d.make(ifc.OpCreateMkey, large), d.page()
	var status connectx.Status
	for made := 0; status == 0 && made < 2000; made++ {
		status, _ = d.try(ifc.OpCreateCq, d.cqCommand(page))
	}
	if status != connectx.LimitExceeded {
		t.Errorf("the last queue's status is %v", status)
	}
	d.make(ifc.OpDestroyMkey, naming(key))
	d.make(ifc.OpCreateCq, d.cqCommand(page))
}

func TestEventsWaitForRoom(t *testing.T) {
	d := newDriver(t)
	const entries = 1 << logQueue
	for i := range entries + 1 {
		d.card.SetLink(i%2 == 1)
	}
	lap := func() byte { return d.load(d.eqRing, eqeSize)[eqeSize-1] }
	before := lap()
	d.write(int(d.uar)*pageSize+uarUpdateEQ, be.AppendUint32(nil, d.eq<<24|entries))
	if before != 0 || lap() != 1 {
		t.Errorf("the first entry was of lap %d before it was read, and of lap %d after", before, lap())
	}
}

func TestAHaltedCardDoesNoMoreWork(t *testing.T) {
	d := newDriver(t)
	p := d.loop(reliable, libmlx5, nil)
	d.card.Halt()
	if p.post(p.entry(opWrite, 0, d.remote(d.region, 100), d.data(0, 7))); len(d.syndromes()) > 0 {
		t.Error("the Write completed")
	}
}
