package frwr

import (
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs"
)

// Spare is memory that is registered until it is closed.
type Spare struct {
	*uverbs.MR
	domain *Domain
	charge int64 // to the budget, which was asked before the address was known
	pinned int64
}

// TryAllocate returns n registered bytes that its caller can do without, such as
// more receive buffers. It never waits, and returns nil when the budget has no
// room.
func (d *Domain) TryAllocate(n int, access uverbs.Access) *Spare {
	// At worst the memory starts on the last byte of a page.
	charge := sys.PinnedSize(uintptr(d.pageSize-1), n, d.pageSize)
	if !d.budget.tryReserve(spares, charge) {
		return nil
	}
	mr, err := d.pd.Register(make([]byte, n), access|d.Ordering())
	d.budget.settle(charge)
	if err != nil {
		d.budget.release(spares, charge)
		return nil
	}
	pinned := d.charge(mr.Bytes())
	d.pinned.Add(pinned)
	return &Spare{mr, d, charge, pinned}
}

// Close ends the registration and returns its bytes to the budget.
func (s *Spare) Close() error {
	err := s.MR.Close()
	if err == nil {
		s.domain.pinned.Add(-s.pinned)
		s.pinned = 0
	}
	s.domain.budget.release(spares, s.charge)
	s.charge = 0
	return err
}
