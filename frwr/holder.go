package frwr

import "github.com/verbena-rdma/verbena/uverbs"

// Hold keeps a piece of arena memory registered for local use, as the source of
// a send or write or the target of a read. The zero value holds nothing.
type Hold struct {
	// SGE names the memory.
	SGE          uverbs.SGE
	registration *registration
}

// Holder makes and ends the holds of one owner, such as a connection, and is not
// safe for concurrent use. Holds that follow each other in one slab share one
// look-up and one atomic count.
type Holder struct {
	domain *Domain
	// One count in latest stands for this many holds. All other holds have their own.
	latest *registration
	shared int32
}

// NewHolder returns a Holder, which needs no closing.
func (d *Domain) NewHolder() *Holder { return &Holder{domain: d} }

// Hold makes arena memory ready for local use, registers it if need be, and fills
// in hold. It never waits. It reports false for other memory, and when the budget
// has no room.
func (h *Holder) Hold(hold *Hold, buffer []byte) bool {
	r := h.latest
	// A retired registration gets no new users, so that it does end.
	if r != nil && r.slab.contains(buffer) && !r.retired.Load() {
		h.shared++
		r.markUsed()
	} else if r = h.domain.hold(buffer); r == nil {
		return false
	} else {
		if h.shared > 1 {
			h.latest.holds.Add(h.shared - 1)
		}
		h.latest, h.shared = r, 1
	}
	hold.SGE, hold.registration = sge(buffer, r.lkey), r
	return true
}

// Release ends a hold that this Holder made, once every request that uses it has
// completed.
func (h *Holder) Release(hold *Hold) {
	r := hold.registration
	if r == nil {
		return
	}
	if hold.registration = nil; r == h.latest {
		if h.shared--; h.shared > 0 {
			return
		}
		h.latest = nil
	}
	r.release()
}
