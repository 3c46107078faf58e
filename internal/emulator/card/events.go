package card

import (
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

// An event queue entry, after the driver's struct mlx5_eqe.
const (
	eqeSize    = 64
	eqeType    = 1
	eqeSubtype = 3
	eqeLast    = 60 // the word that ends with the owner bit

	eqeCommands   = 32
	eqeFailedCQ   = 32
	eqePort       = 40
	eqeCQSyndrome = 43
	eqeQueue      = 56

	eventPort    connectx.Event = 0x09
	eventCommand connectx.Event = 0x0a

	logMaxEQEntries = 22
)

// eventQueue is a ring of events with an interrupt.
type eventQueue struct {
	ring     connectx.Ring
	entries  uint32
	vector   int
	wanted   uint64 // a bit for each kind of event, but for completions
	produced uint32
	armed    bool
}

// eventQueues is how the firmware tells the driver of things.
type eventQueues struct {
	queues    map[uint32]*eventQueue
	interrupt func(vector int)
}

func (f *firmware) createEQ(in ifc.CreateEqIn, out answer) (err error) {
	context := in.EqContextEntry()
	if context.LogEqSize() > logMaxEQEntries || context.Intr() >= vectors {
		return connectx.BadParameter
	}
	if err := f.checkNumber(kindUAR, context.UarPage()); err != nil {
		return err
	}
	q := &eventQueue{entries: 1 << context.LogEqSize(), vector: int(context.Intr()), wanted: be.Uint64(in.EventBitmask())}
	pages := connectx.PageList{Addresses: in.Pas(), LogSize: context.LogPageSize(), Offset: context.PageOffset()}
	if q.ring, err = pages.Ring(f.memory, int(q.entries)*eqeSize); err != nil {
		return err
	}
	number, err := f.newNumber(kindEQ)
	if err == nil {
		f.events.queues[number] = q
		out.SetPd(number)
	}
	return err
}

func (f *firmware) destroyEQ(in header, _ answer) error {
	delete(f.events.queues, in.Pd())
	return f.freeNumber(kindEQ, in.Pd())
}

func (e *eventQueues) queueFor(event connectx.Event) *eventQueue {
	for _, q := range e.queues {
		if q.wanted>>event&1 != 0 {
			return q
		}
	}
	return nil
}

// post writes an entry to a queue, which may be nil.
func (e *eventQueues) post(q *eventQueue, event connectx.Event, entry *[eqeSize]byte) {
	if q == nil {
		return
	}
	if entry[eqeType] = byte(event); q.produced&q.entries != 0 {
		entry[eqeSize-1] = 1
	}
	slot := q.ring.From(int(q.produced&(q.entries-1)) * eqeSize)
	copy(slot, entry[:eqeLast])
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&slot[eqeLast])), le.Uint32(entry[eqeLast:]))
	if q.produced++; q.armed {
		q.armed = false
		e.interrupt(q.vector)
	}
}

// arm takes a doorbell: a queue's number, and how many entries the driver has read.
func (e *eventQueues) arm(word uint32) {
	q := e.queues[word>>24]
	if q == nil {
		return
	}
	if q.armed = (q.produced-word)&mask24 == 0; !q.armed {
		e.interrupt(q.vector)
	}
}

func (e *eventQueues) commandEnded(slot int) {
	var entry [eqeSize]byte
	be.PutUint32(entry[eqeCommands:], 1<<slot)
	e.post(e.queueFor(eventCommand), eventCommand, &entry)
}

func (e *eventQueues) portChanged(up bool) {
	const subtypeDown, subtypeActive, firstPort = 1, 4, 1 << 4
	entry := [eqeSize]byte{eqeSubtype: subtypeDown, eqePort: firstPort}
	if up {
		entry[eqeSubtype] = subtypeActive
	}
	e.post(e.queueFor(eventPort), eventPort, &entry)
}

// ofQueue tells of a queue pair or a shared receive queue.
func (e *eventQueues) ofQueue(event connectx.Event, number uint32) {
	var entry [eqeSize]byte
	be.PutUint32(entry[eqeQueue:], number)
	e.post(e.queueFor(event), event, &entry)
}

// ofCQ tells of a completion queue, whose completions have an event queue of their own.
func (e *eventQueues) ofCQ(event connectx.Event, number, completionEQ uint32) {
	const overrun = 1
	var entry [eqeSize]byte
	if event == connectx.EventCompletion {
		be.PutUint32(entry[eqeQueue:], number)
		e.post(e.queues[completionEQ], event, &entry)
		return
	}
	be.PutUint32(entry[eqeFailedCQ:], number)
	entry[eqeCQSyndrome] = overrun
	e.post(e.queueFor(event), event, &entry)
}
