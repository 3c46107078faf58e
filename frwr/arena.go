package frwr

import (
	"errors"
	"math/bits"
	"runtime"
	"sync"
)

const (
	smallestClass = 1 << 10
	// Small buffers share a slab. Slabs of a class start small and grow, so
	// that a lightly used arena pins little.
	smallestSlab = 32 << 10
	sharedSlab   = 256 << 10
	// maxIdle bounds the memory that an arena keeps in slabs with no live buffer.
	maxIdle = 128 << 20
)

// ErrNotAllocated is the error of freeing what an arena did not hand out, or
// of freeing it twice.
var ErrNotAllocated = errors.New("frwr: not a live buffer of this arena")

// Arena hands out buffers that stay registered once they have been used. They
// are ordinary Go memory: any part of one counts as arena memory, it works with
// any connection, and a stale slice stays valid. An Arena is safe for
// concurrent use.
type Arena struct{ *slabSet }

// slabSet is apart from Arena so that a forgotten Arena can become unreachable.
type slabSet struct {
	mu      sync.Mutex
	classes map[int]*class
	slabs   map[*slab]struct{}
	idle    int // bytes in slabs with no live buffer
	closed  bool
}

// class holds the slabs of one size that have free buffers.
type class struct {
	total int
	// Slabs that are registered are reused first: when locked memory is short,
	// the same few then serve every operation. The latest to be used is last.
	warm, cold list[slab]
	idle       list[slab] // those with no live buffer, oldest first
}

// NewArena returns an empty arena. It grows on demand, keeps up to 128 MiB that
// is not in use, and pins nothing until a connection uses its buffers.
func NewArena() *Arena {
	a := &Arena{&slabSet{classes: map[int]*class{}, slabs: map[*slab]struct{}{}}}
	runtime.AddCleanup(a, (*slabSet).close, a.slabSet)
	return a
}

// classSize rounds n up to one of four sizes for each power of two.
func classSize(n int) int {
	if n <= smallestClass {
		return smallestClass
	}
	step := max(1<<(bits.Len(uint(n-1))-3), smallestClass)
	return (n + step - 1) &^ (step - 1)
}

// Alloc returns n bytes. They may hold what an earlier buffer of this arena
// held. A closed arena returns plain memory.
func (a *Arena) Alloc(n int) []byte {
	if n <= 0 {
		return nil
	}
	size := classSize(n)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return make([]byte, n)
	}
	c := a.classes[size]
	if c == nil {
		c = new(class)
		a.classes[size] = c
	}
	s := c.warm.last()
	if s == nil {
		if s = c.cold.last(); s == nil {
			s = a.grow(c, size)
		}
	}
	if len(s.free) == len(s.live) {
		s.idle.unlink()
		a.idle -= len(s.memory)
	}
	last := len(s.free) - 1
	index := int(s.free[last])
	s.live[index], s.free = true, s.free[:last]
	if last == 0 {
		s.available.unlink()
	}
	return s.memory[index*size:][:n:n]
}

func (s *slabSet) grow(c *class, size int) *slab {
	count := max(1, min(max(c.total, smallestSlab), sharedSlab)/size)
	added := newSlab(s, c, size, count)
	s.slabs[added] = struct{}{}
	c.total += size * count
	s.idle += size * count
	c.cold.push(&added.available, added)
	return added
}

// Free gives back a buffer from [Arena.Alloc], or a slice that starts where it
// does. No operation may still use it. After Close it does nothing.
func (a *Arena) Free(buffer []byte) error {
	if cap(buffer) == 0 {
		return nil
	}
	s := findSlab(buffer[:1])
	a.mu.Lock()
	surplus, err := a.free(s, address(buffer))
	a.mu.Unlock()
	for _, each := range surplus {
		each.drop()
	}
	return err
}

func (s *slabSet) free(owner *slab, at uintptr) (surplus []*slab, err error) {
	if s.closed {
		return nil, nil
	}
	if owner == nil || owner.set != s {
		return nil, ErrNotAllocated
	}
	size, offset := owner.blockSize, int(at-owner.base)
	index := offset / size
	if offset != index*size || !owner.live[index] {
		return nil, ErrNotAllocated
	}
	owner.live[index], owner.free = false, append(owner.free, uint16(index))
	c := owner.class
	if owner.registered() {
		c.warm.push(&owner.available, owner)
	} else {
		c.cold.push(&owner.available, owner)
	}
	if len(owner.free) == len(owner.live) {
		c.idle.push(&owner.idle, owner)
		if s.idle += len(owner.memory); s.idle > maxIdle {
			return s.trim(owner), nil
		}
	}
	return nil, nil
}

// trim takes out enough idle slabs to get within maxIdle, now that latest is
// idle too. Other sizes go first, or a past burst would crowd out the size in use.
func (s *slabSet) trim(latest *slab) (surplus []*slab) {
	takeOut := func(idle *slab) {
		idle.available.unlink()
		idle.idle.unlink()
		idle.class.total -= len(idle.memory)
		s.idle -= len(idle.memory)
		delete(s.slabs, idle)
		surplus = append(surplus, idle)
	}
	if len(latest.memory) <= maxIdle {
		for _, c := range s.classes {
			for c != latest.class && s.idle > maxIdle && c.idle.len > 0 {
				takeOut(c.idle.first())
			}
		}
	}
	if s.idle > maxIdle {
		takeOut(latest)
	}
	return surplus
}

// Close ends the arena's registrations, each as soon as no operation uses it.
// Its buffers become plain memory. Closing twice does no harm.
func (a *Arena) Close() error {
	a.close()
	return nil
}

func (s *slabSet) close() {
	s.mu.Lock()
	slabs := s.slabs
	s.closed, s.slabs, s.classes = true, nil, nil
	s.mu.Unlock()
	for each := range slabs {
		each.drop()
	}
}

// InArena tells whether all of buffer lies in an open [Arena], or has been adopted.
func InArena(buffer []byte) bool { return findSlab(buffer) != nil }
