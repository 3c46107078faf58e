package frwr

import "github.com/verbena-rdma/verbena/uverbs"

// state is where a region stands. A window is bound again only from idle, and
// reaches idle only when the end of its key is certain: after a flush, neither
// its key nor whether it is bound can be known.
type state uint8

const (
	idle         state = iota // no key is live
	registered                // PerCall: the key is live
	binding                   // the bind is staged, and the device has not seen it
	bound                     // the bind was published, so the key may be live
	revoking                  // the invalidation is staged
	invalidating              // the invalidation was published
	ended                     // the peer has ended the key
	destroyed                 // the window is gone
)

// Buffer is memory to expose, with the rights that the peer needs.
type Buffer struct {
	// Data is any slice that is not empty. One that Linux will not pin, such as
	// the shared mapping of a file on disk, is copied.
	Data []byte
	// Access is uverbs.RemoteRead, uverbs.RemoteWrite or both.
	Access uverbs.Access
}

// Region is one exposed [Buffer]. It belongs to its [Pool]. Once the pool has
// reported it revoked, only [Region.Err] means anything.
type Region struct {
	// Tag is the caller's own, to find its operation from a completion.
	Tag any

	pool  *Pool
	state state
	index uint32
	// generation tells a completion of this use from a repeat of an earlier one.
	generation uint32
	bind       uverbs.Bind // the range, and the key that the peer is given

	window    *uverbs.MW
	windowKey uint32  // the key that the device has, or will have when it gets there
	sameHash  *Region // in the pool's table of windows
	nextIdle  *Region
	stagedAt  int // its place among the staged, from 1

	hold    Hold       // of arena memory
	mr      *uverbs.MR // of any other
	adopted *Adopted   // that mr lies in, if any
	standIn standIn
	lost    error // why the stand-in was not copied back
	charge  int64 // for mr, from before it is made
}

// Key returns the remote key for the peer.
func (r *Region) Key() uint32 { return r.bind.NewKey }

// Addr returns the address at which the peer finds the buffer's first byte. It
// need not be the buffer's own.
func (r *Region) Addr() uint64 { return r.bind.Range.Addr }

// Err tells whether what the peer wrote has reached a buffer that had to be
// copied. If not, it matches [ErrNotCopiedBack]. Ask when the region has been
// revoked or its pool closed, and before the next Expose.
func (r *Region) Err() error {
	if r.standIn.original != nil {
		return ErrNotCopiedBack
	}
	return r.lost
}

// A key is a window's index, then one byte that changes with each bind.
const keyByteBits = 8

func nextKey(key uint32) uint32 { return key>>keyByteBits<<keyByteBits | uint32(uint8(key)+1) }

// unpin lets go of the memory behind a region whose window is not bound.
func (r *Region) unpin() error {
	r.pool.holder.Release(&r.hold)
	if r.charge == 0 {
		return nil
	}
	if r.mr != nil {
		if err := r.mr.Close(); err != nil {
			return err
		}
		r.mr = nil
		r.pool.domain.pinned.Add(-r.charge)
		r.pool.domain.budget.release(exposures, r.charge)
		r.lost = r.standIn.end()
	}
	r.adopted.leave()
	r.adopted, r.charge = nil, 0
	return nil
}
