package sim

import (
	"slices"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

// CMEventType is the kernel's enum rdma_cm_event_type.
type CMEventType uint32

// The events of rdma_cm.
const (
	AddrResolved CMEventType = iota
	AddrError
	RouteResolved
	RouteError
	ConnectRequest
	ConnectResponse
	ConnectError
	Unreachable
	Rejected
	Established
	Disconnected
	DeviceRemoval
	MulticastJoin
	MulticastError
	AddrChange
	TimewaitExit
)

// CMEvent is an event for an rdma_cm identifier.
type CMEvent struct {
	// ID is the identifier, which for a ConnectRequest is the new one.
	ID   uint32
	Type CMEventType
	// Status is a negative errno, or the reason for Rejected.
	Status int32
}

type cmEvent struct {
	abi.RdmaUcmEventResp
	owner   *cmID
	request *cmID // the new identifier of a ConnectRequest
}

// OnCMEvent shows hook each event before it is queued. It may return Drop,
// Hold or Duplicate, which change only what the process sees. The hook runs
// with the Kernel locked, and must not call it. Nil removes it.
func (k *Kernel) OnCMEvent(hook func(CMEvent) connectx.Fault) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.cm.onEvent = hook
}

// InjectCMEvent queues an event, whatever its identifier's state, and changes
// nothing else. It tells whether the identifier exists and takes events.
func (k *Kernel) InjectCMEvent(event CMEvent) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	id := k.cm.ids[event.ID]
	if id == nil || id.uid == 0 {
		return false
	}
	response := abi.RdmaUcmEventResp{Uid: id.uid, Id: id.number, Event: uint32(event.Type), Status: uint32(event.Status)}
	(&cmEvent{RdmaUcmEventResp: response, owner: id}).queue()
	return true
}

func (e *cmEvent) queue() {
	f := e.owner.file
	f.events = append(f.events, e)
	f.ready.Broadcast()
}

// post sends an identifier an event. One with no uid, as before ACCEPT, gets none.
func (cm *connectionManager) post(id *cmID, event abi.RdmaUcmEventResp) {
	if id.uid != 0 {
		event.Uid, event.Id = id.uid, id.number
		cm.offer(&cmEvent{RdmaUcmEventResp: event, owner: id})
	}
}

func (cm *connectionManager) notify(id *cmID, event CMEventType, failure syscall.Errno) {
	cm.post(id, abi.RdmaUcmEventResp{Event: uint32(event), Status: -uint32(failure)})
}

// offer queues an event unless a test objects. It tells whether the event will ever be seen.
func (cm *connectionManager) offer(e *cmEvent) bool {
	fault := connectx.NoFault
	if hook := cm.onEvent; hook != nil {
		fault = hook(CMEvent{e.Id, CMEventType(e.Event), int32(e.Status)})
	}
	switch {
	case fault == connectx.Drop:
		return false
	case fault == connectx.Hold:
		cm.held = append(cm.held, e)
		return true
	case fault == connectx.Duplicate && e.request == nil:
		e.queue()
	}
	e.queue()
	return true
}

func (cm *connectionManager) release() {
	for _, e := range cm.held {
		e.queue()
	}
	cm.held = nil
}

func getEvent(c *cmCommand, request *abi.RdmaUcmGetEvent) error {
	f := c.file
	switch {
	case c.room < int(unsafe.Offsetof(abi.RdmaUcmEventResp{}.Reserved)):
		return syscall.ENOSPC
	case len(f.events) == 0:
		return errAgain
	}
	e := f.events[0]
	if err := c.reply(request.Response, abi.Bytes(&e.RdmaUcmEventResp), 0); err != nil {
		return err
	}
	f.events = slices.Delete(f.events, 0, 1)
	e.owner.reported++
	if e.request != nil {
		e.owner.backlog++
	}
	return nil
}

func migrateID(c *cmCommand, request *abi.RdmaUcmMigrateId) error {
	open, exists := c.cm.kernel.files[int(request.Fd)]
	from, ok := open.(*cmFile)
	switch {
	case !exists:
		return syscall.ENOENT
	case !ok:
		return syscall.EINVAL
	}
	id, err := from.find(request.Id)
	if err != nil {
		return err
	}
	waiting := from.events
	id.file, from.events = c.file, nil
	for _, e := range waiting {
		e.queue()
	}
	return c.reply(request.Response, abi.Bytes(&id.reported), 0)
}
