package frwr

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/uverbs"
)

// maxExposure is the most bytes that one key opens: what a window can cover.
const maxExposure = 1<<31 - 1

// Expose makes a key for each buffer, and appends their regions to regions. It
// exposes all of them or none, and never waits. The keys work for a peer that
// learns them from a message in the next [Pool.Post], or later. Until a region
// is revoked, its buffer belongs to the peer.
//
// When locked memory is short, the error is [ErrBudgetFull] if waiting will
// help, and uverbs.ErrLockedMemory if it cannot.
func (p *Pool) Expose(regions []*Region, buffers ...Buffer) ([]*Region, error) {
	if p.err != nil {
		return regions, p.err
	}
	before := len(regions)
	regions, charge, err := p.gather(regions, buffers)
	added := regions[before:]
	if err == nil && (charge > 0 || p.inLine) {
		err = p.register(added, buffers, charge)
	}
	if err != nil {
		for _, r := range added {
			// No peer has learnt the key, and Close tries again.
			_ = p.recycle(r)
		}
		return regions[:before], err
	}
	for i, r := range added {
		if p.strategy == PerCall {
			r.state, r.bind.NewKey = registered, r.mr.RKey()
			continue
		}
		r.state, r.bind.NewKey, r.bind.Access = binding, nextKey(r.windowKey), buffers[i].Access
		p.staged.push(r)
	}
	return regions, nil
}

// gather finds a region for each buffer, and adds up what is left to pin.
func (p *Pool) gather(regions []*Region, buffers []Buffer) (_ []*Region, charge int64, _ error) {
	for i := range buffers {
		b := &buffers[i]
		if len(b.Data) == 0 || len(b.Data) > maxExposure {
			return regions, 0, fmt.Errorf("frwr: cannot expose %d bytes: a key opens 1 to %d", len(b.Data), maxExposure)
		}
		if b.Access == 0 || b.Access&^(uverbs.RemoteRead|uverbs.RemoteWrite) != 0 {
			return regions, 0, fmt.Errorf("frwr: access %#x is not RemoteRead, RemoteWrite or both", uint32(b.Access))
		}
		r, err := p.takeIdle()
		if err != nil {
			return regions, 0, err
		}
		regions = append(regions, r)
		if p.strategy == Windows && p.holder.Hold(&r.hold, b.Data) && (!r.hold.registration.readOnly || p.bindsReadOnly(b.Access)) {
			r.bind.Range, r.charge = sge(b.Data, r.hold.SGE.LKey), 0
			continue
		}
		if err := p.prepareToPin(r, b); err != nil {
			return regions, 0, err
		}
		charge += r.charge
	}
	return regions, charge, nil
}

// bindsReadOnly tells whether a window can open memory that is not pinned for writing.
// Linux counts WindowBind as writing, and only mlx5 binds without that right.
func (p *Pool) bindsReadOnly(remote uverbs.Access) bool {
	return remote == uverbs.RemoteRead && p.domain.pd.Device().Driver() == "mlx5"
}

// prepareToPin is for a buffer that needs a registration of its own.
func (p *Pool) prepareToPin(r *Region, b *Buffer) error {
	p.holder.Release(&r.hold)
	r.charge = p.domain.charge(b.Data)
	switch s := findSlab(b.Data); {
	case s == nil:
	case s.readOnly && b.Access&uverbs.RemoteWrite != 0:
		return errSendOnly
	case s.adopted.enter():
		r.adopted = s.adopted
	}
	return nil
}

// register gives a registration of its own to each region that holds none.
func (p *Pool) register(regions []*Region, buffers []Buffer, charge int64) error {
	if charge == 0 {
		p.Withdraw()
		return nil
	}
	budget := p.domain.budget
	taken, err := budget.claim(&p.claim, charge)
	if p.inLine = !taken && err == nil; p.inLine {
		return ErrBudgetFull
	}
	if err != nil {
		return err
	}
	defer budget.settle(charge)
	unspent := charge
	for i, r := range regions {
		if r.charge == 0 {
			continue
		}
		if err := p.pin(r, &buffers[i]); err != nil {
			budget.release(exposures, unspent)
			return err
		}
		unspent -= r.charge
	}
	return nil
}

// pin registers a buffer for a region, or else a copy of it.
func (p *Pool) pin(r *Region, b *Buffer) (err error) {
	at := uint64(address(b.Data))
	if p.strategy == PerCall {
		at = freshAddress(b.Data)
	}
	pd, access := p.domain.pd, p.regionAccess(b.Access)
	if r.mr, err = pd.RegisterAt(b.Data, at, access); errors.Is(err, syscall.EFAULT) {
		var s standIn
		if s, err = newStandIn(b, p.domain.pageSize); err != nil {
			return err
		}
		if r.mr, err = pd.RegisterAt(s.memory, at, access); err == nil {
			r.standIn = s
		}
	}
	if err == nil {
		p.domain.pinned.Add(r.charge)
		r.bind.Range = r.mr.SGE(r.mr.Bytes())
	}
	return err
}

// regionAccess is the least that a registration needs for the peer to get remote.
func (p *Pool) regionAccess(remote uverbs.Access) (access uverbs.Access) {
	switch {
	case p.strategy == PerCall:
		access = remote
	case !p.bindsReadOnly(remote):
		access = uverbs.WindowBind
	}
	if remote&uverbs.RemoteWrite != 0 {
		access |= uverbs.LocalWrite
	}
	return access | p.domain.Ordering()
}

// Withdraw gives up the pool's place in line after [ErrBudgetFull].
func (p *Pool) Withdraw() {
	if p.inLine {
		p.inLine = false
		p.domain.budget.withdraw(&p.claim)
	}
}

// InArena is the function of that name, and quicker for memory beside the last exposed.
func (p *Pool) InArena(buffer []byte) bool {
	r := p.holder.latest
	return r != nil && r.slab.contains(buffer) && !r.retired.Load() || InArena(buffer)
}
