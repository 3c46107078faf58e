package card

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

// The firmware's numbers for kinds of queue pair, and for requests.
const (
	reliable, unreliable, datagram = 0, 1, 2

	opSendInvalidate, opWrite, opWriteImm, opSend, opRead, opFetchAdd, opUMR = 0x01, 0x08, 0x09, 0x0a, 0x10, 0x12, 0x25

	ourProvider, libmlx5 = 1 << 23, 0 // user indexes
	qkey                 = 7
)

// pair is the driver's side of a queue pair. Its page has the receives, then the sends.
type pair struct {
	*driver
	number          uint32
	page            uint64
	sends, receives uint16
}

func (d *driver) qpCommand(transport uint8, userIndex uint32, page uint64) ifc.CreateQpIn {
	in := withPage[ifc.CreateQpIn](page)
	c := in.Qpc()
	c.SetSt(transport)
	c.SetUserIndex(userIndex)
	c.SetLogSqSize(logQueue)
	c.SetLogRqSize(logQueue)
	c.SetLogRqStride(2)
	c.SetCqnSnd(d.cq)
	c.SetCqnRcv(d.cq)
	c.SetUarPage(d.uar)
	c.SetDbrAddr(page + recordOffset)
	return in
}

// loop makes a queue pair that is connected to itself.
func (d *driver) loop(transport uint8, userIndex uint32, change func(ifc.Qpc)) *pair {
	p := &pair{driver: d, page: d.page()}
	in := d.qpCommand(transport, userIndex, p.page)
	if change != nil {
		change(in.Qpc())
	}
	p.number = d.make(ifc.OpCreateQp, in)
	for _, opcode := range []ifc.Opcode{ifc.OpRst2initQp, ifc.OpInit2rtrQp, ifc.OpRtr2rtsQp} {
		d.make(opcode, p.moveCommand())
	}
	return p
}

func (p *pair) moveCommand() ifc.Rst2initQpIn {
	in := ifc.New[ifc.Rst2initQpIn]()
	in.SetQpn(p.number)
	formatQPContext(in.Qpc(), &connectx.QPContext{
		Domain: p.domain, Rights: connectx.RemoteRights, MTU: 5, RemoteQP: p.number, QKey: qkey, Timeout: 1, Path: connectx.Path{GID: portGID},
	})
	return in
}

func (d *driver) data(offset, length uint32) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, length), d.region), d.buffer+uint64(offset))
}

func (d *driver) remote(key uint32, offset uint64) []byte {
	return append(be.AppendUint32(be.AppendUint64(nil, d.buffer+offset), key), 0, 0, 0, 0)
}

// entry is a signalled request, for the next place in the ring.
func (p *pair) entry(opcode uint8, general uint32, segments ...[]byte) []byte {
	const signalled = 0x08
	body := slices.Concat(segments...)
	control := be.AppendUint32(be.AppendUint32(nil, uint32(p.sends)<<8|uint32(opcode)), p.number<<8|uint32(1+len(body)/16))
	return append(be.AppendUint32(be.AppendUint32(control, signalled), general), body...)
}

// bind is the request that gives the window the first bytes of the region.
func (p *pair) bind() []byte {
	const inlineAndFree, everyField = 0xa0, 0x203f_e041
	control := make([]byte, 48)
	control[0], control[5] = inlineAndFree, 4
	be.PutUint64(control[8:], everyField)
	context := p.keyCommand(connectx.ByPages).MemoryKeyMkeyEntry()[:64]
	context.SetQpn(p.number)
	context.SetLen(256)
	return p.entry(opUMR, p.window, control, context, p.data(0, 256), make([]byte, 48))
}

func (p *pair) addressVector() []byte {
	vector := make([]byte, 48)
	be.PutUint32(vector, qkey)
	be.PutUint32(vector[8:], 1<<31|p.number)
	copy(vector[32:], portGID[:])
	return vector
}

func (p *pair) post(entry []byte) {
	for block := range slices.Chunk(entry, 64) {
		p.store(p.page+64<<logQueue+uint64(p.sends%(1<<logQueue))*64, block)
		p.sends++
	}
	p.store(p.page+recordOffset+4, be.AppendUint32(nil, uint32(p.sends)))
	p.write(int(p.uar)*pageSize+connectx.UARBlueFlame, entry[:8])
}

func (p *pair) receive(segments []byte) {
	p.store(p.page+uint64(p.receives%(1<<logQueue))*64, segments)
	p.receives++
	p.store(p.page+recordOffset, be.AppendUint32(nil, uint32(p.receives)))
}

// syndromes returns those of the new completions.
func (d *driver) syndromes() (all []byte) {
	const syndrome, kindAndOwner, sendError, receiveError = 55, 63, 13, 14
	for ; ; d.polled++ {
		entry := d.load(d.cqRing+uint64(d.polled%(1<<logQueue))*64, 64)
		if int(entry[kindAndOwner]&1) != d.polled>>logQueue&1 {
			d.store(d.cqRing+recordOffset, be.AppendUint32(nil, uint32(d.polled)))
			return all
		}
		if kind := entry[kindAndOwner] >> 4; kind != sendError && kind != receiveError {
			entry[syndrome] = 0 // it is the end of a timestamp
		}
		all = append(all, entry[syndrome])
	}
}
