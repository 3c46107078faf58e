package frwr

import (
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs"
)

// use is what a part of the budget is spent on.
type use int

const (
	exposures    use = iota // registrations that end with one operation
	clientArenas            // given up when an exposure needs the room
	serverArenas
	spares
	uses
)

// The shares of the limit, in eighths. Exposures may take all that is left.
var eighths = [uses]int64{clientArenas: 2, serverArenas: 3, spares: 1}

// headroomEighths stay free for the rings and buffers of new connections.
const headroomEighths = 1

// budget divides the process's limit of locked memory. The ledger tells what is
// pinned, by this package or any other.
type budget struct {
	kernel sys.Kernel

	mu       sync.Mutex
	limit    int64
	spent    [uses]int64
	reserved int64 // the part of spent that the ledger does not show yet
	domains  map[*Domain]struct{}
	servers  int
	// evictable are the clients that have registered a slab since the last
	// eviction. Without it, each release in an eviction would start another.
	evictable map[*Domain]struct{}
	waiting   list[claim] // in order of arrival, so that a large claim is not starved
}

// claim is a pool's place in the line for the budget. Its fields are guarded by
// the budget's lock.
type claim struct {
	wanted, granted int64
	wake            func()
	place           link[claim]
}

func budgetOf(kernel sys.Kernel) *budget {
	shared := &kernel.Ledger().Budget
	shared.Do(func() { shared.Value = &budget{kernel: kernel, domains: map[*Domain]struct{}{}} })
	return shared.Value.(*budget)
}

func (b *budget) join(d *Domain) {
	limit := b.kernel.LockLimit()
	b.update(func() {
		b.limit = limit
		b.domains[d] = struct{}{}
		if d.config.Server {
			b.servers++
		}
	})
}

func (b *budget) leave(d *Domain) {
	b.update(func() {
		if _, member := b.domains[d]; member && d.config.Server {
			b.servers--
		}
		delete(b.domains, d)
		delete(b.evictable, d)
	})
}

// markEvictable says that a client has listed a registration.
func (b *budget) markEvictable(d *Domain) {
	b.update(func() {
		if b.evictable == nil {
			b.evictable = map[*Domain]struct{}{}
		}
		b.evictable[d] = struct{}{}
	})
}

func (b *budget) share(u use) int64 { return b.limit / 8 * eighths[u] }

// ceiling is how much may be pinned in all, once u has had its part.
func (b *budget) ceiling(u use) int64 {
	ceiling := b.limit - b.limit/8*headroomEighths
	if b.servers > 0 && u != serverArenas {
		ceiling -= max(0, b.share(serverArenas)-b.spent[serverArenas])
	}
	return ceiling
}

func (b *budget) room(u use) int64 { return b.ceiling(u) - b.kernel.Ledger().Pinned() - b.reserved }

// largestExposure is the room that there will be when all that can end has ended.
func (b *budget) largestExposure() int64 {
	return b.ceiling(exposures) - max(0, b.kernel.Ledger().Pinned()-b.spent[exposures]-b.spent[clientArenas])
}

// withRoomForSmall makes a large slab leave part of a share to small ones,
// through which data of any size can be moved.
func withRoomForSmall(charge, share int64) int64 {
	if charge > 2*sharedSlab {
		return charge + share/6
	}
	return charge
}

func (b *budget) reserve(u use, n int64) {
	b.spent[u] += n
	b.reserved += n
}

// tryReserve takes n bytes that the caller can do without. It must then settle.
func (b *budget) tryReserve(u use, n int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	share := b.share(u)
	if n > b.room(u) || b.spent[u]+withRoomForSmall(n, share) > share || (u == clientArenas && b.waiting.len > 0) {
		return false
	}
	b.reserve(u, n)
	return true
}

// claim takes n bytes for exposures, which the caller must then settle. If it
// reports false with no error, c is in line and will be woken.
func (b *budget) claim(c *claim, n int64) (taken bool, err error) {
	b.update(func() {
		// What was set aside goes first to this claim, whatever its size now.
		first := c.granted > 0 || b.waiting.len == 0 || b.waiting.first() == c
		b.reserve(exposures, -c.granted)
		c.granted = 0
		switch {
		case n > b.largestExposure():
			b.dequeue(c)
			err = fmt.Errorf("frwr: %w: one operation wants %d bytes pinned, and the limit of %d bytes (RLIMIT_MEMLOCK) leaves it %d; "+
				"use smaller buffers, or raise the limit with ulimit -l or LimitMEMLOCK", uverbs.ErrLockedMemory, n, b.limit, max(0, b.largestExposure()))
		case first && n <= b.room(exposures):
			b.dequeue(c)
			b.reserve(exposures, n)
			taken = true
		case c.wake != nil:
			if c.wanted == 0 {
				b.waiting.push(&c.place, c)
			}
			c.wanted = n
		}
	})
	return taken, err
}

func (b *budget) dequeue(c *claim) {
	c.wanted = 0
	c.place.unlink()
}

// withdraw takes c out of the line, and takes back what was set aside for it.
func (b *budget) withdraw(c *claim) {
	b.update(func() {
		b.dequeue(c)
		b.reserve(exposures, -c.granted)
		c.granted = 0
	})
}

// settle says that n reserved bytes are in the ledger now, or never will be.
func (b *budget) settle(n int64) { b.update(func() { b.reserved -= n }) }

// release returns n settled bytes.
func (b *budget) release(u use, n int64) { b.update(func() { b.spent[u] -= n }) }

// update makes a change and then serves the line.
func (b *budget) update(change func()) {
	b.mu.Lock()
	change()
	var evict map[*Domain]struct{}
	for b.waiting.len > 0 {
		c := b.waiting.first()
		if c.wanted <= b.room(exposures) {
			c.granted = c.wanted
			b.reserve(exposures, c.granted)
		} else if c.wanted <= b.largestExposure() {
			if b.spent[exposures] == 0 {
				evict, b.evictable = b.evictable, nil
			}
			break
		}
		// A claim that can no longer fit is woken too, and learns so.
		b.dequeue(c)
		c.wake()
	}
	b.mu.Unlock()
	for d := range evict {
		d.evict()
	}
}
