package frwr

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// sweepGap is the least time that a registration stays unused before a
	// newcomer may take its place in a full budget.
	sweepGap = 100 * time.Millisecond
	// idleSweep is the same for a server that needs no room.
	idleSweep = time.Second
)

// lastDomain numbers the domains.
var lastDomain atomic.Uint64

// DomainConfig holds the settings of a [Domain]. A nil one means the defaults.
type DomainConfig struct {
	// Server makes the domain draw on the share of locked memory that is kept
	// for servers, and give back what lies idle.
	Server bool
	// MaxPinned bounds the arena memory that the domain keeps registered.
	// Zero leaves that to the process's limit. Adopted memory does not count.
	MaxPinned int64
	// StrictOrdering leaves uverbs.RelaxedOrdering off the domain's registrations. It is for
	// a program that watches memory to learn of a peer's write.
	StrictOrdering bool
}

// Domain is a protection domain with the arena memory that is registered in it.
// A key from the [PerCall] strategy works from every queue pair of its domain,
// so give each peer a Domain of its own unless none is handed such keys. A
// Domain is safe for concurrent use.
type Domain struct {
	id       uint64
	pd       *uverbs.PD
	config   DomainConfig
	budget   *budget
	pageSize int
	access   uverbs.Access
	standing map[*registration]struct{} // guarded by catalog.mu
	retiring int                        // those that have left standing, and are being closed; guarded by catalog.mu
	retired  sync.Cond                  // on catalog.mu
	kept     atomic.Int64               // the charges of standing
	pinned   atomic.Int64               // the charges of every registration that has not ended
	freed    atomic.Bool                // the protection domain is gone

	mu        sync.Mutex // one registration at a time, so that no slab gets two
	lastSweep time.Time
	idleTimer *time.Timer
	closed    bool
}

// NewDomain allocates a protection domain on device.
func NewDomain(device *uverbs.Device, config *DomainConfig) (*Domain, error) {
	pd, err := device.AllocPD()
	if err != nil {
		return nil, err
	}
	kernel := sys.Current()
	d := &Domain{
		retired: sync.Cond{L: &catalog.mu},
		id:      lastDomain.Add(1), pd: pd, budget: budgetOf(kernel), pageSize: kernel.PageSize(),
		access: uverbs.LocalWrite, standing: map[*registration]struct{}{},
	}
	if config != nil {
		d.config = *config
	}
	d.access |= d.Ordering()
	if device.Attr().MemoryWindows {
		d.access |= uverbs.WindowBind
	}
	d.budget.join(d)
	return d, nil
}

// PD returns the protection domain, for making queue pairs. The Domain closes it.
func (d *Domain) PD() *uverbs.PD { return d.pd }

// Ordering returns uverbs.RelaxedOrdering if the domain's registrations have it, or else zero.
func (d *Domain) Ordering() uverbs.Access {
	if d.config.StrictOrdering {
		return 0
	}
	return uverbs.RelaxedOrdering
}

// Pinned returns the bytes that the domain has registered now: arena and adopted memory,
// spares and the buffers of single operations. Like the limit of locked memory,
// it counts whole pages, once for each registration. It leaves out what is
// registered directly with [Domain.PD]. It takes no lock, and is 0 once Close
// has succeeded.
func (d *Domain) Pinned() int64 {
	if d.freed.Load() {
		return 0
	}
	return d.pinned.Load()
}

func (d *Domain) standingUse() use {
	if d.config.Server {
		return serverArenas
	}
	return clientArenas
}

func (d *Domain) charge(buffer []byte) int64 {
	return sys.PinnedSize(address(buffer), len(buffer), d.pageSize)
}

func (d *Domain) hold(buffer []byte) *registration {
	s := findSlab(buffer)
	if s == nil {
		return nil
	}
	if r := d.holdRegistered(s); r != nil {
		return r
	}
	return d.register(s)
}

func (d *Domain) holdRegistered(s *slab) *registration {
	r := s.newest.Load()
	if r == nil || r.domain != d {
		r = s.registrations.floor(d.id)
	}
	if r != nil && r.domain == d && r.tryHold() {
		return r
	}
	return nil
}

func (d *Domain) register(s *slab) *registration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if r := d.holdRegistered(s); r != nil || d.closed {
		return r
	}
	charge := d.charge(s.memory)
	if !d.admit(s, charge) {
		if time.Since(d.lastSweep) < sweepGap {
			return nil
		}
		if d.sweep(true); !d.admit(s, charge) {
			return nil
		}
	}
	r, err := d.pin(s, false)
	d.budget.settle(charge)
	if err != nil {
		d.budget.release(d.standingUse(), charge)
		return nil
	}
	if !d.config.Server {
		d.budget.markEvictable(d)
	} else if d.idleTimer == nil {
		d.idleTimer = time.AfterFunc(idleSweep, d.sweepIdle)
	}
	return r
}

// keep gives a slab a permanent registration.
func (d *Domain) keep(s *slab) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return fmt.Errorf("the domain is %w", uverbs.ErrClosed)
	}
	r := d.holdRegistered(s) // the domain may be named twice
	if r == nil {
		var err error
		if r, err = d.pin(s, true); err != nil {
			return err
		}
	}
	r.release()
	return nil
}

// pin returns a new registration, with the caller as its first user.
func (d *Domain) pin(s *slab, permanent bool) (*registration, error) {
	access := d.access
	if s.readOnly {
		access = d.Ordering()
	}
	if !s.adopted.enter() {
		return nil, uverbs.ErrClosed
	}
	mr, err := d.pd.Register(s.memory, access)
	if err != nil {
		s.adopted.leave()
		return nil, err
	}
	r := &registration{domain: d, slab: s, mr: mr, lkey: mr.LKey(), readOnly: s.readOnly, permanent: permanent, charge: d.charge(s.memory)}
	d.pinned.Add(r.charge)
	r.tryList()
	return r, nil
}

func (d *Domain) admit(s *slab, charge int64) bool {
	if limit := d.config.MaxPinned; limit > 0 && s.adopted == nil && d.kept.Load()+withRoomForSmall(charge, limit) > limit {
		return false
	}
	return d.budget.tryReserve(d.standingUse(), charge)
}

func (d *Domain) registrations() []*registration {
	catalog.mu.Lock()
	defer catalog.mu.Unlock()
	return slices.Collect(maps.Keys(d.standing))
}

// sweep ends the registrations that nothing has used since the sweep before.
// Those of adopted memory, which may be very large, end only to make room.
func (d *Domain) sweep(forRoom bool) {
	d.lastSweep = time.Now()
	for _, r := range d.registrations() {
		if !r.used.Swap(false) && r.holds.Load() == 1 && !r.permanent && (forRoom || r.slab.adopted == nil) {
			r.retire()
		}
	}
}

func (d *Domain) sweepIdle() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.sweep(false); d.kept.Load() > 0 {
		d.idleTimer.Reset(idleSweep)
	} else {
		d.idleTimer = nil
	}
}

// evict ends the registrations that draw on the budget.
func (d *Domain) evict() {
	for _, r := range d.registrations() {
		if !r.permanent {
			r.retire()
		}
	}
}

// Close frees the protection domain. Close its pools and queue pairs and
// release its holds first, or it fails and can be called again.
func (d *Domain) Close() error {
	d.mu.Lock()
	d.closed = true
	if d.idleTimer != nil {
		d.idleTimer.Stop()
	}
	for _, r := range d.registrations() {
		r.retire()
	}
	d.mu.Unlock()
	d.budget.leave(d)
	d.awaitRetired()
	err := d.pd.Close()
	// If the device was closed first, registrations have ended without their owners.
	if err == nil || errors.Is(err, uverbs.ErrClosed) {
		d.freed.Store(true)
	}
	return err
}
