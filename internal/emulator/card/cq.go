package card

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

func (f *firmware) record(address uint64) []byte { return f.memory.At(address, connectx.RecordSize) }

func (f *firmware) cqRing(context ifc.Cqc, addresses []byte) (ring connectx.CQRing, err error) {
	const padded128 = 2 // the last of the three sizes of entry
	if context.LogCqSize() > log2(connectx.MaxCQEntries) || context.CqeSz() > padded128 || context.CqeCompEn() {
		return ring, connectx.BadParameter
	}
	ring.Entries, ring.Stride = 1<<context.LogCqSize(), 64<<min(context.CqeSz(), 1)
	pages := connectx.PageList{Addresses: addresses, LogSize: context.LogPageSize(), Offset: context.PageOffset()}
	ring.Ring, err = pages.Ring(f.memory, int(ring.Entries)*ring.Stride)
	return ring, err
}

func (f *firmware) createCQ(in ifc.CreateCqIn, out answer) error {
	context := in.CqContext()
	eq := context.CEqnOrApuElement()
	if err := f.checkNumber(kindEQ, eq); err != nil {
		return err
	}
	ring, err := f.cqRing(context, in.Pas())
	if err != nil {
		return err
	}
	var cq *connectx.CQ
	cq, err = f.adapter.CreateCQ(connectx.CQSpec{
		CQRing: ring, Record: f.record(context.DbrAddr()), UAR: f.uars[context.UarPage()], IgnoreOverrun: context.Oi(), Clock: f.clock,
		Notify: func(event connectx.Event) { f.events.ofCQ(event, cq.Number(), eq) },
	})
	if err == nil {
		out.setNumber(cq.Number())
	}
	return err
}

// modifyCQ moderates or resizes a queue.
func (f *firmware) modifyCQ(in ifc.ModifyCqIn, _ answer) error {
	const resize = 1
	cq := f.adapter.CQ(in.Cqn())
	switch {
	case cq == nil:
		return connectx.BadResource
	case in.OpMod() != resize:
		cq.Moderate(int(in.CqContext().CqMaxCount()), time.Duration(in.CqContext().CqPeriod())*time.Microsecond)
		return nil
	}
	ring, err := f.cqRing(in.CqContext(), in.Pas())
	if err != nil {
		return err
	}
	return cq.Resize(ring)
}

func (f *firmware) destroyCQ(in header, _ answer) error {
	if cq := f.adapter.CQ(in.number()); cq != nil {
		return cq.Destroy()
	}
	return connectx.BadResource
}
