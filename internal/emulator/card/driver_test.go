package card

import (
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

// The guest's memory, as the test's driver lays it out.
const (
	ramStart     = 0x10_0000
	ramSize      = 64 * pageSize
	commandPage  = ramStart
	inputBlocks  = commandPage + pageSize
	outputBlocks = inputBlocks + 4*pageSize
	firstFree    = outputBlocks + 4*pageSize
	blockStride  = 1024

	logQueue = 4 // every queue has 16 entries of 64 bytes
)

// driver does to a card what mlx5_core would, as far as the tests need.
type driver struct {
	testing.TB
	card       *Card
	ram        []byte
	free       uint64
	interrupts int
	// history has each command that it sent, for the fuzzer to spoil.
	history [][]byte

	uar, domain, eq, cq, srq uint32
	eqRing, cqRing, srqRing  uint64
	polled                   int
	// region opens the page at buffer by its list of pages, and window is free.
	buffer         uint64
	region, window uint32
}

var portGID = [16]byte{0: 0xfe, 1: 0x80, 15: 1}

func newDriver(t testing.TB) *driver {
	d := &driver{TB: t, ram: make([]byte, ramSize), free: firstFree}
	d.card = New(Config{}, func(uint64, uint32) { d.interrupts++ })
	d.card.memory.segments = []segment{{ramStart, d.ram}}
	t.Cleanup(d.unplug)
	d.write(commandAddress, be.AppendUint64(nil, commandPage))
	d.access(proxyConfigWrite, le.AppendUint32(le.AppendUint32(le.AppendUint32(nil, configMSIX), msixEnabled), 4))
	d.write(msixTable, le.AppendUint64(nil, interruptAddress))
	d.write(msixTable+msixControl, make([]byte, 4))

	d.uar, d.domain = d.make(ifc.OpAllocUar, ifc.New[header]()), d.make(ifc.OpAllocPd, ifc.New[header]())
	address := ifc.New[ifc.SetRoceAddressIn]()
	copy(address.RoceAddress().SourceL3Address(), portGID[:])
	d.make(ifc.OpSetRoceAddress, address)
	d.makeQueues()
	d.buffer = d.page()
	d.region, d.window = d.make(ifc.OpCreateMkey, d.keyCommand(connectx.ByPages))<<8, d.make(ifc.OpCreateMkey, d.keyCommand(connectx.ByKeys))<<8
	return d
}

func (d *driver) unplug() {
	d.card.mu.Lock()
	defer d.card.mu.Unlock()
	d.card.fabric.Close()
}

// store and load take the card's lock, since its timer reaches the memory too.
func (d *driver) store(address uint64, data []byte) {
	d.card.mu.Lock()
	defer d.card.mu.Unlock()
	copy(d.ram[address-ramStart:], data)
}

func (d *driver) load(address uint64, length int) []byte {
	d.card.mu.Lock()
	defer d.card.mu.Unlock()
	return slices.Clone(d.ram[address-ramStart:][:length])
}

func (d *driver) page() uint64 {
	d.free += pageSize
	return d.free - pageSize
}

func (d *driver) access(kind proxyKind, message []byte) [8]byte {
	var body [proxyMaxBody]byte
	copy(body[:], message)
	value, err := d.card.access(kind, &body)
	if err != nil {
		d.Fatal(err)
	}
	return value
}

func barMessage(offset int, data []byte) []byte {
	var value [8]byte
	copy(value[:], data)
	return le.AppendUint32(append(le.AppendUint64(nil, uint64(offset)), value[:]...), uint32(len(data)))
}

func (d *driver) write(offset int, data []byte) { d.access(proxyBARWrite, barMessage(offset, data)) }

// slot lays a command out in the queue's first slot, and in blocks.
func (d *driver) slot(in []byte, outLength int) []byte {
	slot := make([]byte, 1<<logCommandSize)
	be.PutUint32(slot[slotInputLength:], uint32(len(in)))
	be.PutUint32(slot[slotOutputLength:], uint32(outLength))
	be.PutUint64(slot[slotInputBlocks:], inputBlocks)
	be.PutUint64(slot[slotOutputBlocks:], outputBlocks)
	slot[slotStatus], in = ownedByFirmware, in[copy(slot[slotInput:slotOutput], in):]
	for block := uint64(inputBlocks); block < firstFree; block += blockStride {
		d.store(block, in[:min(len(in), blockData)])
		d.store(block+blockNext, be.AppendUint64(nil, block+blockStride))
		in = in[min(len(in), blockData):]
	}
	return slot
}

func (d *driver) run(slot []byte) (delivery, answer) {
	d.store(commandPage, slot)
	d.write(commandDoorbell, be.AppendUint32(nil, 1))
	slot = d.load(commandPage, len(slot))
	return delivery(slot[slotStatus] >> 1), answer(slot[slotOutput:slotOutputBlocks])
}

// try returns the status of a command, and the number of what it made.
func (d *driver) try(opcode ifc.Opcode, in []byte) (connectx.Status, uint32) {
	d.Helper()
	be.PutUint16(in, uint16(opcode))
	d.history = append(d.history, in)
	how, out := d.run(d.slot(in, pageSize))
	if how != delivered {
		d.Fatalf("command %#x was not delivered: %d", opcode, how)
	}
	return connectx.Status(out[0]), ifc.AllocPdOut(out).Pd()
}

func (d *driver) make(opcode ifc.Opcode, in []byte) uint32 {
	d.Helper()
	status, number := d.try(opcode, in)
	if status != 0 {
		d.Fatalf("command %#x: %v", opcode, status)
	}
	return number
}

// naming is a command that has only the number of an object.
func naming(number uint32) header {
	in := ifc.New[ifc.DeallocPdIn]()
	in.SetPd(number)
	return header(in)
}

// withPage is a command whose list has one page.
func withPage[T ifc.Layout](page uint64) T { return be.AppendUint64(ifc.New[T](), page) }

func (d *driver) makeQueues() {
	d.eqRing = d.page()
	eq := withPage[ifc.CreateEqIn](d.eqRing)
	eq.EqContextEntry().SetLogEqSize(logQueue)
	eq.EqContextEntry().SetUarPage(d.uar)
	be.PutUint64(eq.EventBitmask(), ^uint64(1<<eventCommand))
	d.eq = d.make(ifc.OpCreateEq, eq)

	d.cqRing = d.page()
	d.store(d.cqRing, slices.Repeat([]byte{0xf1}, 64<<logQueue))
	d.cq = d.make(ifc.OpCreateCq, d.cqCommand(d.cqRing))

	d.srqRing = d.page()
	srq := withPage[ifc.CreateRmpIn](d.srqRing)
	d.describe(srq.Ctx().Wq(), d.srqRing)
	d.srq = d.make(ifc.OpCreateRmp, srq)
}

// recordOffset is where each queue's page has its doorbell record.
const recordOffset = pageSize - 64

func (d *driver) describe(wq ifc.Wq, page uint64) {
	wq.SetPd(d.domain)
	wq.SetUarPage(d.uar)
	wq.SetLogWqSz(logQueue)
	wq.SetLogWqStride(6)
	wq.SetDbrAddr(page + recordOffset)
}

func (d *driver) cqCommand(page uint64) ifc.CreateCqIn {
	in := withPage[ifc.CreateCqIn](page)
	c := in.CqContext()
	c.SetLogCqSize(logQueue)
	c.SetUarPage(d.uar)
	c.SetCEqnOrApuElement(d.eq)
	c.SetDbrAddr(page + recordOffset)
	return in
}

func (d *driver) keyCommand(translation connectx.Translation) ifc.CreateMkeyIn {
	in := withPage[ifc.CreateMkeyIn](d.buffer)
	c := in.MemoryKeyMkeyEntry()
	for _, allow := range []func(bool){c.SetLr, c.SetLw, c.SetRr, c.SetRw, c.SetA, c.SetUmrEn, c.SetEnRinval} {
		allow(true)
	}
	c.SetFree(translation == connectx.ByKeys)
	c.SetAccessMode10(uint8(translation))
	c.SetQpn(connectx.AnyQP)
	c.SetPd(d.domain)
	c.SetStartAddr(d.buffer)
	c.SetLen(pageSize)
	c.SetLogPageSize(12)
	c.SetTranslationsOctwordSize(4)
	return in
}
