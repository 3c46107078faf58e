// Package quota bounds what a server's calls hold, memory or handlers, for all its
// connections together and for each one.
package quota

import (
	"container/list"
	"sync"
	"sync/atomic"
)

// Pool is the whole of a limit. It is safe for concurrent use, as are its accounts.
type Pool struct {
	mu    sync.Mutex
	freed sync.Cond
	all   usage
	share int64
	line  list.List // of the *Account whose Try has failed for the sake of others
	waits uint64
}

// usage is that of a pool or of one account.
type usage struct {
	used, limit int64
	// beyond is the one charge that Wait lets pass the limit. Without it, calls that
	// each hold a part and want more would wait for each other.
	beyond *Charge
	full   atomic.Bool
}

func (u *usage) add(n int64) {
	u.used += n
	if full := u.used >= u.limit; full != u.full.Load() {
		u.full.Store(full)
	}
}

func (u *usage) fits(n int64) bool { return u.used == 0 || u.used+n <= u.limit }

func (u *usage) admits(c *Charge, n int64) bool {
	return u.used+n <= u.limit || u.beyond == nil || u.beyond == c
}

// NewPool returns a pool of which each account may use share.
func NewPool(limit, share int64) *Pool {
	p := &Pool{all: usage{limit: limit}, share: share}
	p.freed.L = &p.mu
	return p
}

// Stats returns what is in use, and how often Wait has had to wait.
func (p *Pool) Stats() (used int64, waits uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.all.used, p.waits
}

// Account is the part of one connection.
type Account struct {
	pool  *Pool
	own   usage
	wake  func()
	place *list.Element // in the line
}

// Open returns an account. wake says that a Try which failed for the sake of other
// accounts may now succeed; it must not block or use the pool.
func (p *Pool) Open(wake func()) *Account {
	return &Account{pool: p, own: usage{limit: p.share}, wake: wake}
}

// Charge is what one call holds. The zero value is nothing.
type Charge struct{ n int64 }

// Size returns the amount. It is for the charge's owner.
func (c *Charge) Size() int64 { return c.n }

// Merge moves another charge of the same account into c.
func (c *Charge) Merge(other *Charge) { c.n, other.n = c.n+other.n, 0 }

// Try adds n to a charge if there is room, or if nothing else is held. Accounts get
// their turn in order: follow a failure with another Try, or with Leave.
func (a *Account) Try(c *Charge, n int64) bool {
	p := a.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case !a.own.fits(n):
		a.leave()
		return false
	case p.line.Front() != a.place && p.line.Len() > 0, !p.all.fits(n):
		if a.place == nil {
			a.place = p.line.PushBack(a)
		}
		return false
	}
	a.add(c, n)
	a.leave()
	return true
}

// TryNow adds n to a charge if there is room, with no turn to wait for.
func (a *Account) TryNow(c *Charge, n int64) bool {
	p := a.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if a.own.used+n > a.own.limit || p.all.used+n > p.all.limit {
		return false
	}
	a.add(c, n)
	return true
}

// Full tells, with no lock, whether the account or its pool has nothing left.
func (a *Account) Full() bool { return a.own.full.Load() || a.pool.all.full.Load() }

// Leave gives up the account's turn.
func (a *Account) Leave() {
	a.pool.mu.Lock()
	defer a.pool.mu.Unlock()
	a.leave()
}

func (a *Account) leave() {
	if a.place != nil {
		a.pool.line.Remove(a.place)
		a.place = nil
		a.pool.wakeFirst()
	}
}

func (p *Pool) wakeFirst() {
	if first := p.line.Front(); first != nil {
		a, _ := first.Value.(*Account)
		a.wake()
	}
}

// Wait adds n to a charge, once there is room.
func (a *Account) Wait(c *Charge, n int64) {
	p := a.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	for waited := false; p.all.beyond != c && (!a.own.admits(c, n) || !p.all.admits(c, n)); waited = true {
		if !waited {
			p.waits++
		}
		p.freed.Wait()
	}
	a.add(c, n)
	for _, u := range [...]*usage{&a.own, &p.all} {
		if u.used > u.limit && u.beyond == nil {
			u.beyond = c
		}
	}
}

// Force adds n to a charge, for what is in use already.
func (a *Account) Force(c *Charge, n int64) {
	a.pool.mu.Lock()
	defer a.pool.mu.Unlock()
	a.add(c, n)
}

func (a *Account) add(c *Charge, n int64) {
	c.n += n
	a.own.add(n)
	a.pool.all.add(n)
}

// Release gives a whole charge back.
func (a *Account) Release(c *Charge) {
	if c.n != 0 {
		a.release(c)
	}
}

func (a *Account) release(c *Charge) {
	p := a.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	a.add(c, -c.n)
	for _, u := range [...]*usage{&a.own, &p.all} {
		if u.beyond == c {
			u.beyond = nil
		}
	}
	p.freed.Broadcast()
	p.wakeFirst()
}

// WaitWhileOver waits while the account or the pool is beyond its limit and holds
// returns true. A Release must follow whatever makes holds false.
func (a *Account) WaitWhileOver(holds func() bool) {
	p := a.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	for (a.own.used > a.own.limit || p.all.used > p.all.limit) && holds() {
		p.freed.Wait()
	}
}
