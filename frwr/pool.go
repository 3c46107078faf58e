package frwr

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/uverbs"
)

var (
	// ErrBudgetFull says that other operations hold the locked memory that an
	// exposure needs. The pool is then in line for it: see [PoolConfig.Ready].
	ErrBudgetFull = errors.New("frwr: the budget of locked memory is in use")
	// ErrNotExposed is the error of revoking a region twice, or in another pool.
	ErrNotExposed = errors.New("frwr: the region is not exposed by this pool")
	// ErrQueuePairFailed says that a request has failed, after which no window
	// can be trusted. Only [Pool.Destroy] and [Pool.Close] then end keys.
	ErrQueuePairFailed = errors.New("frwr: the queue pair has failed")
)

// PoolConfig holds the settings of a [Pool]. A nil one means the defaults.
type PoolConfig struct {
	Strategy Strategy
	// Ready is called, from any goroutine, when an Expose that gave
	// [ErrBudgetFull] is worth repeating. It must not block or use this
	// package; the Wake method of a CQ will do. Follow each ErrBudgetFull with
	// another Expose or with [Pool.Withdraw], since memory is set aside for it.
	// If Ready is nil, the pool does not get in line.
	Ready func()
}

// Pool makes and ends the keys of one RC queue pair. It has the same one owner.
// That owner posts through [Pool.Post], and shows every completion of the queue
// pair to [Pool.Complete].
type Pool struct {
	domain   *Domain
	holder   *Holder
	qp       *uverbs.QP
	strategy Strategy
	claim    claim
	inLine   bool
	err      error // once set, no window is bound or reused

	regions []*Region
	// Idle regions are reused oldest first, so a dead key stays dead for long.
	firstIdle, lastIdle *Region
	windows             windowTable
	// destroyed are the windows that went while their keys were out. If there are
	// any, a completion may tell of the peer's end of a key that the pool no longer has.
	destroyed destroyedWindows

	staged   stagedRegions
	batch    int // more requests than the send queue holds
	requests []uverbs.SendWR
}

// NewPool returns a pool for qp, which was made in domain's PD.
func NewPool(domain *Domain, qp *uverbs.QP, config *PoolConfig) (*Pool, error) {
	if config == nil {
		config = new(PoolConfig)
	}
	if qp.PD() != domain.pd {
		return nil, errors.New("frwr: the queue pair belongs to another protection domain; make it with Domain.PD")
	}
	strategy, err := config.Strategy.For(domain.pd.Device())
	if err != nil {
		return nil, err
	}
	return &Pool{
		domain: domain, holder: domain.NewHolder(), qp: qp, strategy: strategy,
		claim: claim{wake: config.Ready}, batch: qp.Config().SendDepth + 1,
	}, nil
}

// Strategy returns Windows or PerCall.
func (p *Pool) Strategy() Strategy { return p.strategy }

func (p *Pool) takeIdle() (*Region, error) {
	r := p.firstIdle
	if r == nil {
		r = &Region{pool: p, index: uint32(len(p.regions))}
		p.regions, p.firstIdle, p.lastIdle = append(p.regions, r), r, r
	}
	if r.window == nil && p.strategy == Windows {
		window, err := p.destroyed.allocate(p.domain.pd)
		if err != nil {
			return nil, err
		}
		r.window, r.windowKey = window, window.RKey()
		p.windows.add(r)
	}
	r.lost = nil
	if p.firstIdle, r.nextIdle = r.nextIdle, nil; p.firstIdle == nil {
		p.lastIdle = nil
	}
	return r, nil
}

// recycle makes a region idle once its window is known to be unbound, or gone.
func (p *Pool) recycle(r *Region) error {
	if err := r.unpin(); err != nil {
		return err
	}
	r.state = idle
	r.generation++
	if p.lastIdle == nil {
		p.firstIdle = r
	} else {
		p.lastIdle.nextIdle = r
	}
	p.lastIdle = r
	return nil
}

func (p *Pool) check(r *Region) error {
	if r == nil || r.pool != p || r.state == idle || r.state == destroyed {
		return ErrNotExposed
	}
	return nil
}

// Revoke ends a region's key, once the peer has finished with it. If it reports
// true, the key is dead and the buffer is the caller's again. Otherwise an
// invalidation goes out with the next [Pool.Post], and [Pool.Complete] returns
// the region when it has run. After any error but [ErrNotCopiedBack], close the pool.
//
// If the peer may still end the key itself, as after a timeout, use
// [Pool.Destroy]: ending a key twice breaks the queue pair.
func (p *Pool) Revoke(r *Region) (revoked bool, err error) {
	if err := p.check(r); err != nil {
		return false, err
	}
	switch r.state {
	case bound:
		if p.err == nil {
			r.state = revoking
			p.staged.push(r)
		}
		return false, p.err
	case revoking, invalidating:
		return false, p.err
	case binding:
		p.staged.remove(r)
	}
	if err := p.recycle(r); err != nil {
		return false, err
	}
	return true, r.lost
}

// Destroy ends a region's key through the kernel, in whatever state it is. When
// it returns nil, the key is dead. A peer that then uses the key breaks the
// queue pair, and reaches no later buffer. With Windows, the pool fails its
// queue pair after 4,096 such keys. Its errors are those of Revoke.
func (p *Pool) Destroy(r *Region) error {
	if err := p.check(r); err != nil {
		return err
	}
	if r.state == registered || r.state == binding || r.state == ended {
		_, err := p.Revoke(r)
		return err
	}
	p.staged.remove(r)
	if p.destroyed.add(r.windowKey); p.destroyed.count() > maxDestroyed {
		_ = p.fail(fmt.Errorf("%d keys were destroyed under the peer; connect again", p.destroyed.count()))
		_ = p.qp.Fail() // if it cannot be failed, it is gone
	}
	if err := p.destroy(r); err != nil {
		return err
	}
	if err := p.recycle(r); err != nil {
		return err
	}
	return r.lost
}

func (p *Pool) destroy(r *Region) error {
	if r.window != nil {
		if err := r.window.Close(); err != nil {
			return err
		}
		p.windows.remove(r)
		r.window = nil
	}
	if err := r.unpin(); err != nil {
		return err
	}
	r.state = destroyed
	return nil
}

// Close puts the queue pair in the error state and ends every key. Close the
// queue pair afterwards: rxe will not destroy one that has a window bound.
// After an error Close can be called again; with none, a second does nothing.
func (p *Pool) Close() error {
	p.Withdraw()
	p.err = fmt.Errorf("frwr: %w", uverbs.ErrClosed)
	p.firstIdle, p.lastIdle = nil, nil
	// A failed queue pair runs no bind that is still in its queue. If it is gone
	// already, or its device is, that holds too.
	_ = p.qp.Fail()
	errs := []error{p.destroyed.close()}
	for _, r := range p.regions {
		p.staged.remove(r)
		exposed := r.mr != nil
		if errs = append(errs, p.destroy(r)); exposed {
			errs = append(errs, r.lost)
		}
	}
	return errors.Join(errs...)
}
