package card

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

// badDriver spoils what a good one would do. A script of bytes makes its choices.
type badDriver struct {
	*driver
	script []byte
	pairs  []*pair
	shared pair // only its receives exist
}

func (b *badDriver) choose(n int) (choice int) {
	for width := 1; width < n && len(b.script) > 0; width <<= 8 {
		choice, b.script = choice<<8|int(b.script[0]), b.script[1:]
	}
	return choice % n
}

// spoil changes a few bytes, most often among those that are in use.
func (b *badDriver) spoil(good []byte) []byte {
	bad := slices.Clone(good)
	for range b.choose(4) {
		at := b.choose(len(bad))
		if used := slices.IndexFunc(bad[at:], func(c byte) bool { return c != 0 }); used > 0 && b.choose(2) == 0 {
			at += used - b.choose(min(used, 4))
		}
		bad[at] = [...]byte{0, 0xff, bad[at] + 1, bad[at] - 1, bad[at] ^ 1<<b.choose(8), byte(b.choose(256))}[b.choose(6)]
	}
	return bad
}

func newBadDriver(t testing.TB, script []byte) *badDriver {
	b := &badDriver{driver: newDriver(t), script: script}
	b.shared = pair{driver: b.driver, page: b.srqRing}
	for _, userIndex := range []uint32{ourProvider, libmlx5} {
		scatter := func(c ifc.Qpc) { c.SetCsReq(1); c.SetCsRes(1) }
		share := func(c ifc.Qpc) { c.SetRqType(sharedReceives); c.SetSrqnRmpnXrqn(b.srq) }
		b.pairs = append(b.pairs, b.loop(reliable, userIndex, scatter), b.loop(unreliable, userIndex, share), b.loop(datagram, userIndex, nil))
	}
	page := b.page()
	queue, resize := withPage[ifc.CreateSqIn](page), withPage[ifc.ModifyCqIn](b.page())
	b.describe(queue.Ctx().Wq(), page)
	queue.Ctx().SetCqn(b.cq)
	b.pairs = append(b.pairs, &pair{driver: b.driver, number: b.make(ifc.OpCreateSq, queue), page: page - 64<<logQueue})
	resize.SetCqn(b.cq)
	resize.SetOpMod(1)
	resize.CqContext().SetLogCqSize(logQueue + 1)
	be.PutUint16(resize, uint16(ifc.OpModifyCq))
	b.history = append(b.history, resize)
	return b
}

var opcodes = func() (all []ifc.Opcode) {
	for opcode := range commands {
		all = append(all, opcode)
	}
	slices.Sort(all)
	return all
}()

func (b *badDriver) step() {
	switch p := b.pairs[b.choose(len(b.pairs))]; b.choose(16) {
	case 0, 1:
		b.run(b.slot(b.spoil(b.history[b.choose(len(b.history))]), pageSize))
	case 2:
		numbers := []uint32{p.number, b.cq, b.srq, b.eq, b.uar, b.domain, b.region >> 8, b.window >> 8}
		in := append(naming(numbers[b.choose(len(numbers))]), make([]byte, b.choose(1024))...)
		be.PutUint16(in, uint16(opcodes[b.choose(len(opcodes))]))
		b.run(b.slot(in, b.choose(1024)))
	case 3:
		b.run(b.spoil(b.slot(b.history[b.choose(len(b.history))], pageSize)))
	case 4:
		registers := []int{commandAddress, commandDoorbell, msixTable, registersSize, barSize - 1}
		for _, offset := range []int{connectx.UARArm, uarArmEQ, connectx.UARBlueFlame, connectx.UARBlueFlame + 8, pageSize - 8} {
			registers = append(registers, int(b.uar)*pageSize+offset)
		}
		value := be.AppendUint64(nil, []uint64{uint64(b.cq), uint64(p.number) << 8, uint64(b.eq) << 56}[b.choose(3)])
		b.access(proxyConfigWrite+proxyKind(b.choose(4)), b.spoil(barMessage(registers[b.choose(len(registers))], value[:4<<b.choose(2)])))
	case 5:
		// Of all memory, the doorbell records matter most.
		at := firstFree + uint64(b.choose(int(b.free-firstFree)/pageSize))*pageSize + []uint64{0, recordOffset, recordOffset}[b.choose(3)]
		b.store(at, b.spoil(b.load(at, 8)))
	case 6:
		b.card.SetLink(b.choose(4) > 0)
	case 7:
		b.syndromes()
	case 8:
		link := be.AppendUint32(make([]byte, 0, 16), uint32(b.shared.receives+1)%(1<<logQueue))[:16]
		b.shared.receive(b.spoil(append(link, b.data(1024, 1024)...)))
	case 9, 10:
		p.receive(b.spoil(slices.Concat(b.data(1024, 20), b.data(2048, 1024))))
	default:
		p.post(b.spoil(b.request(p)))
	}
}

func (b *badDriver) request(p *pair) []byte {
	data, remote := b.data(0, uint32(1+b.choose(200))), b.remote([]uint32{b.region, b.window}[b.choose(2)], 8)
	inline := be.AppendUint32(make([]byte, 0, 32), 1<<31|20)[:32]
	return [][]byte{
		p.entry(opSend, 0, data, inline), p.entry(opSend, 0, p.addressVector(), data), p.entry(opSendInvalidate, b.window, data),
		p.entry(opWrite, 0, remote, data), p.entry(opWriteImm, 1, remote, inline), p.entry(opRead, 0, remote, data),
		p.entry(opFetchAdd, 0, remote, make([]byte, 16), b.data(0, 8)), p.bind(),
	}[b.choose(8)]
}

// checkRecovers wants the card to work again once it has been reset, whatever came before.
func checkRecovers(t testing.TB, script []byte) {
	b := newBadDriver(t, script)
	for len(b.script) > 0 {
		b.step()
	}
	b.access(proxyReset, nil)
	b.write(commandAddress, be.AppendUint64(nil, commandPage))
	if open := b.card.QPs(); len(open) > 0 || b.make(ifc.OpAllocPd, naming(0)) != b.domain {
		t.Errorf("a reset left objects: %+v", open)
	}
	b.unplug()
}

func randomScript(seed uint64) []byte {
	script := make([]byte, 600)
	_, _ = rand.NewChaCha8([32]byte(be.AppendUint64(make([]byte, 24), seed))).Read(script)
	return script
}

func FuzzGuest(f *testing.F) {
	for seed := range uint64(8) {
		f.Add(randomScript(seed))
	}
	f.Fuzz(func(t *testing.T, script []byte) { checkRecovers(t, script) })
}

func TestNoGuestBringsTheCardDown(t *testing.T) {
	for seed := range uint64(2000) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { checkRecovers(t, randomScript(seed)) })
	}
}
