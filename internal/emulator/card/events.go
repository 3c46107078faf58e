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
	maxBacklog      = 1 << 16
)

// eventQueue is a ring of events with an interrupt.
type eventQueue struct {
	ring     connectx.Ring
	entries  uint32
	vector   int
	wanted   uint64 // a bit for each kind of event, but for completions
	produced uint32
	consumed uint32
	armed    bool
	// backlog waits for room. A card's events come one by one, but here a whole
	// burst may come before the driver runs.
	backlog [][eqeSize]byte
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
		out.setNumber(number)
	}
	return err
}

func (f *firmware) destroyEQ(in header, _ answer) error {
	delete(f.events.queues, in.number())
	return f.freeNumber(kindEQ, in.number())
}

func (e *eventQueues) queueFor(event connectx.Event) *eventQueue {
	for _, q := range e.queues {
		if q.wanted>>event&1 != 0 {
			return q
		}
	}
	return nil
}

// post gives an entry to a queue, which may be nil.
func (e *eventQueues) post(q *eventQueue, event connectx.Event, entry *[eqeSize]byte) {
	if entry[eqeType] = byte(event); q != nil && len(q.backlog) < maxBacklog {
		q.backlog = append(q.backlog, *entry)
		e.flush(q)
	}
}

// update takes a doorbell: a queue's number, and how many entries the driver has read.
func (e *eventQueues) update(word uint32, arm bool) {
	if q := e.queues[word>>24]; q != nil {
		q.consumed, q.armed = word, q.armed || arm
		e.flush(q)
	}
}

func (e *eventQueues) flush(q *eventQueue) {
	for ; len(q.backlog) > 0 && q.unread() < q.entries; q.backlog = q.backlog[1:] {
		q.write(&q.backlog[0])
	}
	if q.armed && q.unread() > 0 {
		q.armed = false
		e.interrupt(q.vector)
	}
}

func (q *eventQueue) unread() uint32 { return (q.produced - q.consumed) & mask24 }

func (q *eventQueue) write(entry *[eqeSize]byte) {
	if q.produced&q.entries != 0 {
		entry[eqeSize-1] = 1
	}
	slot := q.ring.From(int(q.produced&(q.entries-1)) * eqeSize)
	copy(slot, entry[:eqeLast])
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&slot[eqeLast])), le.Uint32(entry[eqeLast:]))
	q.produced++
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
