package rdmacm

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// hub is what all connections and listeners in one kernel share: a single
// rdma_cm channel, the goroutine that reads its events, and the open devices.
// An idle connection therefore costs no descriptor and no goroutine.
type hub struct {
	kernel  sys.Kernel
	channel channel
	devices deviceSet
	stopped chan struct{} // closed when the event loop has returned
	users   int           // guarded by hubs

	mu        sync.Mutex
	endpoints map[uint64]endpoint
	lastUID   uint64 // never reused, so a late event finds no endpoint
	failure   error  // why the event loop returned
}

// endpoint is a Conn or a Listener. The hub holds no lock when it calls one.
type endpoint interface {
	handle(*event)
	end(cause error)
}

var hubs = struct {
	sync.Mutex
	of map[sys.Kernel]*hub
}{of: make(map[sys.Kernel]*hub)}

// acquireHub returns the hub of the current kernel, which the caller must release.
func acquireHub() (*hub, error) {
	kernel := sys.Current()
	hubs.Lock()
	defer hubs.Unlock()
	h := hubs.of[kernel]
	if h == nil {
		file, err := kernel.Open(channelPath)
		if err != nil {
			return nil, explainOpen(err)
		}
		h = &hub{kernel: kernel, channel: channel{file}, stopped: make(chan struct{}), endpoints: make(map[uint64]endpoint)}
		hubs.of[kernel] = h
		go h.run()
	}
	h.users++
	return h, nil
}

// retain adds a user, on behalf of one who has not yet released.
func (h *hub) retain() {
	hubs.Lock()
	defer hubs.Unlock()
	h.users++
}

// release closes the hub after its last user. The event loop never calls it.
func (h *hub) release() error {
	hubs.Lock()
	h.users--
	last := h.users == 0
	if last {
		h.unlist()
	}
	hubs.Unlock()
	if !last {
		return nil
	}
	err := h.channel.file.Close()
	<-h.stopped
	return errors.Join(err, h.devices.close())
}

// unlist makes later users open a new hub. The caller holds hubs.
func (h *hub) unlist() {
	if hubs.of[h.kernel] == h {
		delete(hubs.of, h.kernel)
	}
}

// register returns the uid under which e gets events.
func (h *hub) register(e endpoint) (uint64, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.failure != nil {
		return 0, h.failure
	}
	h.lastUID++
	h.endpoints[h.lastUID] = e
	return h.lastUID, nil
}

func (h *hub) unregister(uid uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.endpoints, uid)
}

func (h *hub) run() {
	defer close(h.stopped)
	for {
		e, err := h.channel.nextEvent()
		if err != nil {
			h.fail(fmt.Errorf("reading connection events: %w", err))
			return
		}
		h.dispatch(e)
	}
}

func (h *hub) dispatch(e *event) {
	h.mu.Lock()
	target := h.endpoints[e.uid]
	h.mu.Unlock()
	switch {
	case target != nil:
		target.handle(e)
	case e.kind == connectRequest:
		h.refuse(e)
	}
}

// refuse turns down a request that no Conn was made for.
func (h *hub) refuse(request *event) {
	// If this fails, closing the channel frees the identifier.
	_ = cmID{h.channel, request.id}.destroy()
}

// fail ends every endpoint, since none would hear of its peer again.
func (h *hub) fail(cause error) {
	hubs.Lock()
	h.unlist()
	hubs.Unlock()
	h.mu.Lock()
	h.failure = cause
	endpoints := slices.Collect(maps.Values(h.endpoints))
	h.mu.Unlock()
	for _, e := range endpoints {
		e.end(cause)
	}
}
