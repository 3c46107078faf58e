package frwr

import (
	"sync/atomic"

	"github.com/verbena-rdma/verbena/uverbs"
)

// registration keeps one slab registered in one Domain. It grants a peer
// nothing: only a window bound to it does.
type registration struct {
	domain *Domain
	slab   *slab
	mr     *uverbs.MR
	lkey   uint32
	// readOnly repeats the slab's, to save the data path a load.
	readOnly bool
	// permanent ones were asked for by name. They lie outside the budget's shares, and
	// end only with their domain or their memory.
	permanent bool
	charge    int64
	// holds counts the users, and one more while the slab lists it. The last
	// to let go ends the registration.
	holds   atomic.Int32
	used    atomic.Bool // since the last sweep
	retired atomic.Bool // the slab does not list it
}

// tryList gives a new registration its first user, and keeps it for later ones
// unless its arena has let the slab go meanwhile.
func (r *registration) tryList() {
	r.holds.Store(1)
	r.used.Store(true)
	catalog.mu.Lock()
	defer catalog.mu.Unlock()
	if !r.slab.dropped {
		r.holds.Add(1)
		r.domain.standing[r] = struct{}{}
		r.slab.registrations.set(r.domain.id, r)
		r.slab.newest.Store(r)
		r.domain.kept.Add(r.kept())
	}
	r.retired.Store(r.slab.dropped)
}

// kept is its part of [DomainConfig.MaxPinned], and spent that of the budget.

func (r *registration) kept() int64 {
	if r.slab.adopted != nil {
		return 0
	}
	return r.charge
}

func (r *registration) spent() int64 {
	if r.permanent {
		return 0
	}
	return r.charge
}

func (r *registration) tryHold() bool {
	if !addUnlessZero(&r.holds) {
		return false
	}
	r.markUsed()
	return true
}

// addUnlessZero adds a user to something that its last user ends.
func addUnlessZero(users *atomic.Int32) bool {
	for {
		n := users.Load()
		if n == 0 || users.CompareAndSwap(n, n+1) {
			return n != 0
		}
	}
}

func (r *registration) markUsed() {
	if !r.used.Load() {
		r.used.Store(true)
	}
}

func (r *registration) release() {
	if r.holds.Add(-1) == 0 {
		// Nobody will hold the region to try later, and it keeps its domain from
		// closing. One that fails twice goes with its device, and opens nothing.
		if r.mr.Close() != nil {
			_ = r.mr.Close()
		}
		r.domain.pinned.Add(-r.charge)
		r.domain.budget.release(r.domain.standingUse(), r.spent())
		r.slab.adopted.leave()
	}
}

// retire makes the registration end with its last user.
func (r *registration) retire() {
	catalog.mu.Lock()
	_, listed := r.domain.standing[r]
	if listed {
		r.retired.Store(true)
		delete(r.domain.standing, r)
		r.slab.registrations.set(r.domain.id, nil)
		r.slab.newest.CompareAndSwap(r, nil)
		r.domain.kept.Add(-r.kept())
		r.domain.retiring++
	}
	catalog.mu.Unlock()
	if !listed {
		return
	}
	r.release()
	catalog.mu.Lock()
	defer catalog.mu.Unlock()
	r.domain.retiring--
	r.domain.retired.Broadcast()
}

// awaitRetired waits for registrations that other goroutines have taken off the list,
// and not yet closed.
func (d *Domain) awaitRetired() {
	catalog.mu.Lock()
	defer catalog.mu.Unlock()
	for d.retiring > 0 {
		d.retired.Wait()
	}
}

func sge(buffer []byte, lkey uint32) uverbs.SGE {
	return uverbs.SGE{Addr: uint64(address(buffer)), Len: uint32(len(buffer)), LKey: lkey}
}
