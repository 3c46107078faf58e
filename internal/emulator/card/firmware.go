package card

import (
	"errors"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

const mask24 = 1<<24 - 1

// firmware carries out commands. It trusts nothing in them.
type firmware struct {
	memory  connectx.Memory
	adapter *connectx.Adapter
	events  eventQueues
	clock   func() uint64
	portMTU uint16
	journal []Command

	numbers [kinds]numberSet
	uars    map[uint32]*connectx.UAR
	// sendQueues tells the network interface's from the other queue pairs.
	sendQueues map[uint32]bool
	srqShapes  map[uint32]srqShape
}

func newFirmware(memory connectx.Memory, interrupt func(vector int), clock func() uint64, adapter *connectx.Adapter) *firmware {
	f := &firmware{memory: memory, adapter: adapter, clock: clock, events: eventQueues{interrupt: interrupt}}
	f.reset()
	return f
}

// reset drops every object, as firmware does when it starts again.
func (f *firmware) reset() {
	f.adapter.Reset()
	f.events.queues, f.portMTU, f.numbers = map[uint32]*eventQueue{}, defaultPortMTU, [kinds]numberSet{}
	f.uars, f.sendQueues, f.srqShapes = map[uint32]*connectx.UAR{}, map[uint32]bool{}, map[uint32]srqShape{}
}

// header and answer are how every command and its answer begin. Most have the
// number of their object where those for a protection domain have it.
type (
	header []byte
	answer []byte
)

func (header) Size() int            { return ifc.DeallocPdIn(nil).Size() }
func (h header) opcode() ifc.Opcode { return ifc.Opcode(ifc.DeallocPdIn(h).Opcode()) }
func (h header) modifier() uint16   { return ifc.DeallocPdIn(h).OpMod() }
func (h header) number() uint32     { return ifc.DeallocPdIn(h).Pd() }

func (answer) Size() int                          { return ifc.AllocPdOut(nil).Size() }
func (a answer) setStatus(status connectx.Status) { ifc.AllocPdOut(a).SetStatus(uint8(status)) }
func (a answer) setNumber(number uint32)          { ifc.AllocPdOut(a).SetPd(number) }

// command gets at least a header, and room for an answer. Its error is a connectx.Status.
type command func(f *firmware, in, out []byte) error

// sized makes a command of a function that may rely on the sizes of its types.
func sized[In, Out ifc.Layout](run func(*firmware, In, Out) error) command {
	return func(f *firmware, in, out []byte) error {
		switch {
		case len(in) < In(nil).Size():
			return connectx.BadInputLength
		case len(out) < Out(nil).Size():
			return connectx.BadOutputLength
		}
		return run(f, in, out)
	}
}

// accept is for a command whose effect nothing shows, or whose answer is zeroes.
func accept(*firmware, []byte, []byte) error { return nil }

func (f *firmware) execute(in, out []byte) {
	var err error = connectx.BadOpcode
	if run := commands[header(in).opcode()]; run != nil {
		err = run(f, in, out)
	}
	if status, refused := errors.AsType[connectx.Status](err); refused {
		clear(out)
		answer(out).setStatus(status)
	} else {
		f.note(in)
	}
}

var commands = map[ifc.Opcode]command{
	ifc.OpEnableHca: accept, ifc.OpInitHca: accept, ifc.OpTeardownHca: accept, ifc.OpSetHcaCap: accept, ifc.OpSetIssi: accept,
	ifc.OpQueryPages: accept, ifc.OpManagePages: accept, ifc.OpNop: accept,
	ifc.OpDisableHca:   sized((*firmware).disable),
	ifc.OpQueryIssi:    sized((*firmware).queryISSI),
	ifc.OpQueryHcaCap:  sized((*firmware).queryCapabilities),
	ifc.OpQueryAdapter: sized((*firmware).queryAdapter),

	ifc.OpQueryVportCounter: accept, ifc.OpQueryQCounter: accept, ifc.OpMadIfc: accept,
	ifc.OpQueryVportState:       sized((*firmware).queryPortState),
	ifc.OpQueryNicVportContext:  sized((*firmware).queryPort),
	ifc.OpModifyNicVportContext: sized((*firmware).modifyPort),
	ifc.OpQueryHcaVportPkey:     sized((*firmware).queryPartitionKey),
	ifc.OpAccessReg:             sized((*firmware).accessRegister),
	ifc.OpSetRoceAddress:        sized((*firmware).setAddress),

	ifc.OpAllocUar: sized((*firmware).allocUAR), ifc.OpDeallocUar: sized((*firmware).freeUAR),
	ifc.OpCreateEq: sized((*firmware).createEQ), ifc.OpDestroyEq: sized((*firmware).destroyEQ),
	ifc.OpCreateMkey: sized((*firmware).createKey), ifc.OpDestroyMkey: sized((*firmware).destroyKey),
	ifc.OpCreateCq: sized((*firmware).createCQ), ifc.OpDestroyCq: sized((*firmware).destroyCQ),
	ifc.OpModifyCq:  sized((*firmware).modifyCQ),
	ifc.OpCreateRmp: sized((*firmware).createSRQ), ifc.OpDestroyRmp: sized((*firmware).destroySRQ),
	ifc.OpModifyRmp: sized((*firmware).modifySRQ), ifc.OpQueryRmp: sized((*firmware).querySRQ),
	ifc.OpCreateSq: sized((*firmware).createSendQueue), ifc.OpDestroySq: sized((*firmware).destroySendQueue),
	ifc.OpModifySq: sized((*firmware).modifySendQueue),

	ifc.OpCreateQp: sized((*firmware).createQP), ifc.OpDestroyQp: sized((*firmware).destroyQP),
	ifc.OpQueryQp:    sized((*firmware).queryQP),
	ifc.OpRst2initQp: moveQP(connectx.ResetToInit), ifc.OpInit2initQp: moveQP(connectx.InitToInit),
	ifc.OpInit2rtrQp: moveQP(connectx.InitToRTR), ifc.OpRtr2rtsQp: moveQP(connectx.RTRToRTS),
	ifc.OpRts2rtsQp: moveQP(connectx.RTSToRTS), ifc.OpSqerr2rtsQp: moveQP(connectx.SendErrorToRTS),
	ifc.Op2errQp: stopQP(connectx.ToError), ifc.Op2rstQp: stopQP(connectx.ToReset),
	ifc.OpAttachToMcg: changeGroup((*connectx.QP).Attach), ifc.OpDetachFromMcg: changeGroup((*connectx.QP).Detach),

	// Of these objects the card keeps only the number.
	ifc.OpAllocPd: allocate(kindDomain), ifc.OpDeallocPd: release(kindDomain, header.number),
	ifc.OpAllocQCounter: allocate(kindCounter), ifc.OpDeallocQCounter: release(kindCounter, header.number),
	ifc.OpAllocXrcd: allocate(kindXRCDomain), ifc.OpDeallocXrcd: release(kindXRCDomain, header.number),
	ifc.OpCreateXrcSrq: allocate(kindXRCQueue), ifc.OpDestroyXrcSrq: release(kindXRCQueue, header.number),
	ifc.OpAllocTransportDomain: allocate(kindTransport), ifc.OpDeallocTransportDomain: release(kindTransport, header.number),
	ifc.OpCreateRq: allocate(kindRQ), ifc.OpModifyRq: exists(kindRQ, header.number), ifc.OpDestroyRq: release(kindRQ, header.number),
	ifc.OpCreateRqt: allocate(kindRQT), ifc.OpModifyRqt: exists(kindRQT, header.number), ifc.OpDestroyRqt: release(kindRQT, header.number),
	ifc.OpCreateTir: allocate(kindTIR), ifc.OpModifyTir: exists(kindTIR, header.number), ifc.OpDestroyTir: release(kindTIR, header.number),
	ifc.OpCreateTis: allocate(kindTIS), ifc.OpModifyTis: exists(kindTIS, header.number), ifc.OpDestroyTis: release(kindTIS, header.number),
	ifc.OpCreateFlowGroup: allocate(kindFlowGroup), ifc.OpDestroyFlowGroup: release(kindFlowGroup, ifc.DestroyFlowGroupIn.GroupId),
	ifc.OpCreateFlowTable: allocate(kindFlowTable), ifc.OpDestroyFlowTable: release(kindFlowTable, ifc.DestroyFlowTableIn.TableId),
	ifc.OpModifyFlowTable: inFlowTable, ifc.OpSetFlowTableEntry: inFlowTable, ifc.OpDeleteFlowTableEntry: inFlowTable,
	ifc.OpSetFlowTableRoot: accept,
}

// All these commands name their table in the same place.
var inFlowTable = exists(kindFlowTable, ifc.DestroyFlowTableIn.TableId)

func (f *firmware) disable(header, answer) error {
	f.reset()
	return nil
}
