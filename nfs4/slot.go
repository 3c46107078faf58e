package nfs4

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
)

// slot is the right to one call in flight. By its sequence number the server tells
// a call that is sent again from a new one (RFC 8881, section 2.10.6).
//
//	free ──acquire──▶ in use ──release──▶ free
//	                     └──abandon──▶ in doubt ──resolve──▶ free
type slot struct{ id, sequence uint32 }

// doubt is a call that ended with no answer. The server may yet run it.
type doubt struct {
	slot      slot
	footprint footprint
	resolved  chan struct{} // closed once the call has run, or never will
}

// slotTable hands out the slots of a session, lowest first, so that the server can
// take back the high ones. Nobody holds a slot while waiting for anything but its
// reply, so one slot is enough for progress.
type slotTable struct {
	closed chan struct{} // when the session is lost
	first  chan struct{} // held by the waiter whose turn is next
	freed  chan struct{} // wakes that waiter

	mu        sync.Mutex
	sequences [maxSlots]uint32 // the last one used
	taken     [maxSlots]bool
	top       uint32 // one more than the highest taken slot
	limit     uint32 // how many slots the server wants used
	waiters   int
	doubts    []*doubt
	inDoubt   atomic.Bool // whether there are any
}

func newSlotTable(limit uint32) *slotTable {
	return &slotTable{limit: min(limit, maxSlots), closed: make(chan struct{}), first: make(chan struct{}, 1), freed: make(chan struct{}, 1)}
}

// acquire waits for a slot. It gives up when ctx ends or the table is closed.
func (t *slotTable) acquire(ctx context.Context) (s slot, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.waiters == 0 {
		if s, ok = t.take(); ok {
			return s, true
		}
	}
	t.waiters++
	t.mu.Unlock()
	s, ok = t.await(ctx)
	t.mu.Lock()
	t.waiters--
	return s, ok
}

func (t *slotTable) await(ctx context.Context) (slot, bool) {
	select {
	case t.first <- struct{}{}:
		defer func() { <-t.first }()
	case <-ctx.Done():
		return slot{}, false
	}
	for {
		t.mu.Lock()
		s, ok := t.take()
		t.mu.Unlock()
		if ok {
			return s, true
		}
		select {
		case <-t.freed:
		case <-t.closed:
			return slot{}, false
		case <-ctx.Done():
			return slot{}, false
		}
	}
}

func (t *slotTable) take() (slot, bool) {
	id := slices.Index(t.taken[:t.limit], false)
	if id < 0 || t.isClosed() {
		return slot{}, false
	}
	t.taken[id], t.top = true, max(t.top, uint32(id)+1)
	return slot{uint32(id), t.sequences[id] + 1}, true
}

// highest returns the highest slot that is in use or in doubt.
func (t *slotTable) highest() uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.top - 1
}

// release frees a slot. used says that the server has taken its sequence number.
func (t *slotTable) release(s slot, used bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if used {
		t.sequences[s.id] = s.sequence
	}
	t.taken[s.id] = false
	for t.top > 0 && !t.taken[t.top-1] {
		t.top--
	}
	t.wake()
}

// setHighest follows the server's wish for the highest slot.
func (t *slotTable) setHighest(id uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.limit = min(id, maxSlots-1) + 1
	t.wake()
}

func (t *slotTable) wake() {
	if t.waiters > 0 {
		notify(t.freed)
	}
}

// abandon keeps a slot taken, and the footprint of its call, until resolve.
func (t *slotTable) abandon(s slot, f *footprint) *doubt {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := &doubt{slot: s, footprint: f.clone(), resolved: make(chan struct{})}
	t.doubts = append(t.doubts, d)
	t.inDoubt.Store(true)
	return d
}

func (t *slotTable) resolve(d *doubt) {
	t.release(d.slot, true)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.doubts = slices.DeleteFunc(t.doubts, func(other *doubt) bool { return other == d })
	t.inDoubt.Store(len(t.doubts) > 0)
	close(d.resolved)
}

// findDoubt returns one whose footprint matches, or nil.
func (t *slotTable) findDoubt(matches func(*footprint) bool) *doubt {
	if !t.inDoubt.Load() {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, d := range t.doubts {
		if matches(&d.footprint) {
			return d
		}
	}
	return nil
}

// awaitDoubt returns when d is resolved, the table is closed or ctx has ended.
func (t *slotTable) awaitDoubt(ctx context.Context, d *doubt) {
	select {
	case <-d.resolved:
	case <-t.closed:
	case <-ctx.Done():
	}
}

// close ends every wait, for good.
func (t *slotTable) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.isClosed() {
		close(t.closed)
	}
}

func (t *slotTable) isClosed() bool {
	select {
	case <-t.closed:
		return true
	default:
		return false
	}
}

// notify wakes the one receiver of a channel with room for one, now or later.
func notify(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}
