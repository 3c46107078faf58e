package uverbs

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// EventType is what an Event reports, with the values of the kernel's ib_event_type.
type EventType uint32

// The events. Each comment names the field of Event that is set.
const (
	EventCQError          EventType = iota // CQ: it overran, and now gives ErrOverrun
	EventQPFatal                           // QP: it is in the error state
	EventQPRequestError                    // QP: the peer sent an invalid request
	EventQPAccessError                     // QP: the peer used a bad key or range
	EventEstablished                       // QP: a message came before RTS
	EventSendQueueDrained                  // QP: the move to StateSQD is complete
	EventPathMigrated                      // QP
	EventMigrationFailed                   // QP
	EventDeviceFatal                       // none: see Device.Removed
	EventPortActive                        // Port
	EventPortDown                          // Port
	EventLIDChanged                        // Port
	EventPKeyChanged                       // Port
	EventSMChanged                         // Port
	EventSRQError                          // SRQ
	EventSRQLimit                          // SRQ: see SRQ.SetLimit
	EventLastReceive                       // QP: it has failed, and takes no more from its SRQ
	EventReregister                        // Port: the subnet manager asks clients to register again
	EventGIDChanged                        // Port
)

var eventNames = []string{
	"completion queue error", "queue pair failed", "invalid request from the peer", "access violation by the peer",
	"communication established", "send queue drained", "path migrated", "path migration failed", "device failed",
	"port active", "port down", "LID changed", "partition keys changed", "subnet manager changed",
	"shared receive queue error", "shared receive queue limit reached", "last receive taken", "reregistration requested", "GIDs changed",
}

func (t EventType) String() string { return nameOf(eventNames, "event", t) }

// eventBacklog is the number of events that wait for NextEvent.
const eventBacklog = 1024

// Event is something that happened outside any request. It needs no
// acknowledgement.
type Event struct {
	Type EventType
	Port int
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	// Lost counts older events that were dropped unread to make room for this.
	Lost int
}

func (e Event) String() string {
	switch {
	case e.QP != nil:
		return fmt.Sprintf("queue pair %d: %v", e.QP.Num(), e.Type)
	case e.Port != 0:
		return fmt.Sprintf("port %d: %v", e.Port, e.Type)
	}
	return e.Type.String()
}

// NextEvent waits for the device's next event. The latest 1024 are kept until
// they are read; a program need not read them. After the last event of a
// device that is closed or removed, it gives ErrClosed or ErrDeviceRemoved.
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	select {
	case event, ok := <-d.events:
		if !ok {
			return Event{}, d.fail("wait for an event", d.unusable())
		}
		return event, nil
	case <-ctx.Done():
		return Event{}, ctx.Err()
	}
}

func (d *Device) watchEvents() {
	defer close(d.events)
	var report abi.IbUverbsAsyncEventDesc
	for {
		// After a removal the read fails, in one of several ways.
		if _, err := d.eventFile.Read(abi.Bytes(&report)); err != nil || EventType(report.EventType) == EventDeviceFatal {
			break
		}
		if event, ok := d.resolve(&report); ok {
			d.deliver(event)
		}
	}
	if !d.closed.Load() {
		close(d.removed)
		for _, o := range d.openObjects() {
			o.shut(ErrDeviceRemoved)
		}
		d.deliver(Event{Type: EventDeviceFatal})
	}
}

// resolve finds the subject of an event, unless that has been closed since.
func (d *Device) resolve(report *abi.IbUverbsAsyncEventDesc) (Event, bool) {
	event := Event{Type: EventType(report.EventType)}
	switch event.Type {
	case EventPortActive, EventPortDown, EventLIDChanged, EventPKeyChanged, EventSMChanged, EventReregister, EventGIDChanged:
		event.Port = int(report.Element)
		return event, true
	}
	d.mu.Lock()
	o := d.objects[report.Element]
	d.mu.Unlock()
	if o == nil {
		return event, false
	}
	switch subject := o.owner.(type) {
	case *QP:
		event.QP = subject
	case *SRQ:
		event.SRQ = subject
	case *CQ:
		event.CQ = subject
		o.shut(ErrOverrun)
	}
	return event, true
}

func (d *Device) deliver(event Event) {
	if len(d.events) == cap(d.events) {
		select {
		case oldest := <-d.events:
			event.Lost = oldest.Lost + 1
		default:
		}
	}
	d.events <- event
}
