package sim

import (
	"slices"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/lists"
)

// Event is an asynchronous event, numbered as in the kernel's enum ib_event_type.
type Event uint32

// The asynchronous events.
const (
	EventCQError Event = iota
	EventQPFatal
	EventRequestError
	EventAccessError
	EventEstablished
	EventSendDrained
	EventPathMigrated
	EventPathMigrationError
	EventDeviceFatal
	EventPortActive
	EventPortError
	EventLIDChange
	EventPKeyChange
	EventSMChange
	EventSRQError
	EventSRQLimit
	EventLastEntryReached
	EventReregister
	EventGIDChange
)

// eventFile is a completion channel, or a file of asynchronous events.
type eventFile struct {
	file
	ctx   *context
	async bool
	ended bool // by the device's removal
	queue []queuedEvent
}

type queuedEvent struct {
	element uint64
	event   Event
	source  *eventCount
}

// eventCount counts one object's events in one file.
type eventCount struct{ unread, reported uint32 }

func (ctx *context) newEventFile(async bool) *eventFile {
	f := &eventFile{ctx: ctx, async: async}
	ctx.kernel.install(f, &f.file, func() { ctx.eventFiles = lists.Without(ctx.eventFiles, f) })
	ctx.eventFiles = append(ctx.eventFiles, f)
	return f
}

func (f *eventFile) push(e queuedEvent) {
	if f.closed || f.ended {
		return
	}
	if e.source != nil {
		e.source.unread++
	}
	f.queue = append(f.queue, e)
	f.ready.Broadcast()
}

// forget drops the unread events of an object that is being destroyed.
func (f *eventFile) forget(source *eventCount) {
	if f != nil {
		f.queue = slices.DeleteFunc(f.queue, func(e queuedEvent) bool { return e.source == source })
	}
}

func (f *eventFile) Read(event []byte) (n int, err error) {
	size := int(unsafe.Sizeof(abi.IbUverbsAsyncEventDesc{}))
	if !f.async {
		size = int(unsafe.Sizeof(abi.IbUverbsCompEventDesc{}))
		f.kernel.gap(BeforeSleep)
	}
	err = f.await(func() error {
		switch {
		case len(f.queue) == 0 && f.ended:
			return syscall.EIO
		case len(f.queue) == 0:
			return errAgain
		case len(event) < size:
			return syscall.EINVAL
		}
		e := f.queue[0]
		f.queue = slices.Delete(f.queue, 0, 1)
		if e.source != nil {
			e.source.unread--
			e.source.reported++
		}
		n = copy(event[:size], abi.Bytes(&abi.IbUverbsAsyncEventDesc{Element: e.element, EventType: uint32(e.event)}))
		return nil
	})
	return n, err
}

// eventTarget is where an object's asynchronous events go.
type eventTarget struct {
	file    *eventFile
	element uint64
	count   eventCount
}

func (t *eventTarget) raise(event Event) {
	if t.file != nil {
		t.file.push(queuedEvent{t.element, event, &t.count})
	}
}

var eventsOfAdapter = map[connectx.Event]Event{
	connectx.EventEstablished: EventEstablished, connectx.EventCQError: EventCQError, connectx.EventQPFatal: EventQPFatal,
	connectx.EventRequestError: EventRequestError, connectx.EventAccessError: EventAccessError,
	connectx.EventLastReceive: EventLastEntryReached, connectx.EventSRQLimit: EventSRQLimit,
}

func (t *eventTarget) notify(event connectx.Event) { t.raise(eventsOfAdapter[event]) }

func (t *eventTarget) forget() { t.file.forget(&t.count) }

// RaiseQPEvent sends an asynchronous event about a queue pair, and changes nothing else.
func (k *Kernel) RaiseQPEvent(number uint32, event Event) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if q := k.qps[number]; q != nil {
		q.events.raise(event)
	}
}
