package card

import (
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

// Shared receive queues and the network interface's send queues are both
// described as a work queue.

func (f *firmware) workQueueMemory(wq ifc.Wq, size int) (memory connectx.QueueMemory, err error) {
	pages := connectx.PageList{Addresses: wq.Pas(), LogSize: wq.LogWqPgSz(), Offset: wq.PageOffset()}
	memory.Ring, err = pages.Ring(f.memory, size)
	memory.Record = f.record(wq.DbrAddr())
	return memory, err
}

// srqShape is what a query gives back of a shared queue's creation.
type srqShape struct {
	domain             uint32
	logSize, logStride uint8
}

func (f *firmware) createSRQ(in ifc.CreateRmpIn, out answer) error {
	wq := in.Ctx().Wq()
	if err := f.checkNumber(kindDomain, wq.Pd()); err != nil {
		return err
	}
	var srq *connectx.SRQ
	spec := connectx.SRQSpec{
		Entries: 1 << wq.LogWqSz(), Stride: 1 << wq.LogWqStride(), Domain: wq.Pd(),
		Notify: func(event connectx.Event) { f.events.ofQueue(event, srq.Number()) },
	}
	size, err := spec.RingSize()
	if err != nil {
		return err
	}
	if spec.QueueMemory, err = f.workQueueMemory(wq, size); err != nil {
		return err
	}
	if srq, err = f.adapter.CreateSRQ(spec); err != nil {
		return err
	}
	f.srqShapes[srq.Number()] = srqShape{wq.Pd(), wq.LogWqSz(), wq.LogWqStride()}
	out.setNumber(srq.Number())
	return nil
}

func (f *firmware) modifySRQ(in ifc.ModifyRmpIn, _ answer) error {
	srq := f.adapter.SRQ(in.Rmpn())
	if srq == nil {
		return connectx.BadResource
	}
	srq.SetLimit(in.Ctx().Wq().Lwm())
	return nil
}

func (f *firmware) querySRQ(in header, out ifc.QueryRmpOut) error {
	const ready = 1
	srq := f.adapter.SRQ(in.number())
	if srq == nil {
		return connectx.BadResource
	}
	wq, shape := out.RmpContext().Wq(), f.srqShapes[in.number()]
	out.RmpContext().SetState(ready)
	wq.SetLwm(srq.Limit())
	wq.SetPd(shape.domain)
	wq.SetLogWqSz(shape.logSize)
	wq.SetLogWqStride(shape.logStride)
	return nil
}

func (f *firmware) destroySRQ(in header, _ answer) error {
	srq := f.adapter.SRQ(in.number())
	if srq == nil {
		return connectx.BadResource
	}
	if err := srq.Destroy(); err != nil {
		return err
	}
	delete(f.srqShapes, in.number())
	return nil
}

// createSendQueue makes one that only completes its entries. mlx5e does not
// come up until one has, and the driver tests write-combining on another.
func (f *firmware) createSendQueue(in ifc.CreateSqIn, out answer) error {
	wq, cq := in.Ctx().Wq(), f.adapter.CQ(in.Ctx().Cqn())
	spec := connectx.QPSpec{
		Transport: connectx.Ethernet, SendBlocks: 1 << wq.LogWqSz(), SendCQ: cq, ReceiveCQ: cq, UAR: f.uars[wq.UarPage()],
		UserIndex: in.Ctx().UserIndex(), Notify: func(connectx.Event) {},
	}
	size, err := spec.RingSize()
	if err != nil {
		return err
	}
	if spec.QueueMemory, err = f.workQueueMemory(wq, size); err != nil {
		return err
	}
	queue, err := f.adapter.CreateQP(spec)
	if err == nil {
		f.sendQueues[queue.Number()] = true
		out.setNumber(queue.Number())
	}
	return err
}

func (f *firmware) modifySendQueue(in header, _ answer) error {
	if !f.sendQueues[in.number()] {
		return connectx.BadResource
	}
	return nil
}

func (f *firmware) destroySendQueue(in header, _ answer) error {
	if !f.sendQueues[in.number()] {
		return connectx.BadResource
	}
	delete(f.sendQueues, in.number())
	f.adapter.QP(in.number()).Destroy()
	return nil
}
