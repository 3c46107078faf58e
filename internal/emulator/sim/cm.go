package sim

import (
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/lists"
)

const cmNode = "rdma_cm"

// connectionManager is rdma_cm, after ucma.c, cma.c and cm.c. Its messages take no time.
type connectionManager struct {
	kernel   *Kernel
	ids      map[uint32]*cmID
	bound    map[uint16][]*cmID // by port
	lastPort uint16
	lastPSN  uint32
	held     []*cmEvent
	onEvent  func(CMEvent) connectx.Fault
}

// cmState is the kernel's enum rdma_cm_state, without the states that take no time here.
type cmState uint8

const (
	cmIdle cmState = iota
	cmBound
	cmListening
	cmAddressResolved
	cmRouteResolved
	cmConnecting
	cmDisconnected
	cmRemoved
)

// cmID is a connection identifier.
type cmID struct {
	number   uint32
	uid      uint64
	file     *cmFile
	state    cmState
	reported uint32
	timer    *time.Timer

	local, remote netip.AddrPort
	dev           *device
	holdsPort     bool
	reuse         bool
	oneFamily     bool
	familyChosen  bool // by the AFONLY option
	backlog       int  // room for requests that have not been read

	class      uint8
	mtu        uint8 // of the path
	ackTimeout uint8

	link                linkState
	peer                *cmID
	qp, peerQP          uint32
	psn, peerPSN        uint32
	responderResources  uint8
	initiatorDepth      uint8
	retries, rnrRetries uint8
}

// cmFile is an open rdma_cm device.
type cmFile struct {
	file
	events []*cmEvent
}

func (cm *connectionManager) open() *cmFile {
	if cm.ids == nil {
		cm.ids, cm.bound = make(map[uint32]*cmID), make(map[uint16][]*cmID)
	}
	f := new(cmFile)
	cm.kernel.install(f, &f.file, func() {
		for _, id := range cm.sorted() {
			if id.file == f && cm.ids[id.number] == id {
				cm.destroy(id)
			}
		}
	})
	return f
}

func (cm *connectionManager) sorted() []*cmID {
	ids := make([]*cmID, 0, len(cm.ids))
	for _, id := range cm.ids {
		ids = append(ids, id)
	}
	slices.SortFunc(ids, func(a, b *cmID) int { return int(a.number) - int(b.number) })
	return ids
}

// defaultAckTimeout is one more than the packet lifetime that rdma_cm assumes.
const defaultAckTimeout = 17

// newID takes the lowest free number, so a stale one soon names another identifier.
func (cm *connectionManager) newID(f *cmFile, uid uint64) *cmID {
	const psnStep = 0x9e3779
	cm.lastPSN += psnStep
	id := &cmID{file: f, uid: uid, psn: cm.lastPSN & mask24, ackTimeout: defaultAckTimeout}
	for cm.ids[id.number] != nil {
		id.number++
	}
	cm.ids[id.number] = id
	return id
}

func (cm *connectionManager) destroy(id *cmID) {
	cm.abandon(id)
	delete(cm.ids, id.number)
	var unread []*cmID
	mine := func(e *cmEvent) bool {
		if e.owner == id && e.request != nil {
			unread = append(unread, e.request)
		}
		return e.owner == id
	}
	id.file.events, cm.held = slices.DeleteFunc(id.file.events, mine), slices.DeleteFunc(cm.held, mine)
	for _, request := range unread {
		if cm.ids[request.number] == request {
			cm.destroy(request)
		}
	}
}

// abandon gives up an identifier's port, device and peer.
func (cm *connectionManager) abandon(id *cmID) {
	id.state = cmRemoved
	cm.hangUp(id)
	cm.after(id, 0, nil)
	if port := id.local.Port(); id.holdsPort {
		if cm.bound[port] = lists.Without(cm.bound[port], id); len(cm.bound[port]) == 0 {
			delete(cm.bound, port)
		}
	}
	id.holdsPort, id.dev, id.peer = false, nil, nil
}

// deviceRemoved tells the users of d. A listener on the wildcard address has no device.
func (cm *connectionManager) deviceRemoved(d *device) {
	d.adapter.SetLink(false) // nothing leaves it any more
	for _, id := range cm.sorted() {
		if id.dev == d {
			cm.post(id, abi.RdmaUcmEventResp{Event: uint32(DeviceRemoval)})
			cm.abandon(id)
		}
	}
}

// after replaces an identifier's timer. A nil action only stops it.
func (cm *connectionManager) after(id *cmID, wait time.Duration, action func()) {
	if id.timer != nil {
		id.timer.Stop()
	}
	if id.timer = nil; action == nil {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(wait, func() {
		cm.kernel.mu.Lock()
		defer cm.kernel.mu.Unlock()
		if id.timer == timer {
			action()
		}
	})
	id.timer = timer
}

// find returns an identifier of f that can still take commands.
func (f *cmFile) find(number uint32) (*cmID, error) {
	switch id := f.kernel.cm.ids[number]; {
	case id == nil:
		return nil, syscall.ENOENT
	case id.file != f:
		return nil, syscall.EINVAL
	case id.state == cmRemoved:
		return id, syscall.ENXIO
	default:
		return id, nil
	}
}

// Connection is the kernel's view of an rdma_cm identifier.
type Connection struct {
	ID            uint32
	Local, Remote netip.AddrPort
	// QP is zero until the identifier has connected or accepted.
	QP          uint32
	Listening   bool
	Established bool
}

// Connections returns the identifiers, by number.
func (k *Kernel) Connections() (all []Connection) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, id := range k.cm.sorted() {
		all = append(all, Connection{id.number, id.local, id.remote, id.qp, id.state == cmListening, id.link == linkEstablished})
	}
	return all
}
