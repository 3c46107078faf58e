package frwr

import (
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"
)

// slab is the unit in which arena memory is registered.
type slab struct {
	memory    []byte
	base      uintptr
	set       *slabSet
	class     *class
	blockSize int
	live      []bool // guarded by set.mu
	inUse     int    // how many of them are; guarded likewise

	registrations atomic.Pointer[[]*registration] // one for each Domain
	dropped       bool                            // guarded by catalog.mu
}

// catalog finds the slab behind a slice. It is no cache of registrations by
// address: it keeps its slabs alive, so an address in it means no other memory.
var catalog struct {
	// mu guards each change to slabs, to a slab's registrations and to a
	// Domain's. Readers load a list that is never changed in place.
	mu    sync.Mutex
	slabs atomic.Pointer[[]*slab] // by address
}

func address(buffer []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(buffer))) }

func load[T any](list *atomic.Pointer[[]T]) []T {
	if p := list.Load(); p != nil {
		return *p
	}
	return nil
}

func insert[T any](list *atomic.Pointer[[]T], at int, item T) {
	old := load(list)
	list.Store(new(slices.Concat(old[:at], []T{item}, old[at:])))
}

func remove[T comparable](list *atomic.Pointer[[]T], item T) {
	list.Store(new(slices.DeleteFunc(slices.Clone(load(list)), func(other T) bool { return other == item })))
}

// slabsUpTo counts the slabs that start at or before an address.
func slabsUpTo(slabs []*slab, at uintptr) int {
	low, high := 0, len(slabs)
	for low < high {
		if middle := (low + high) / 2; slabs[middle].base <= at {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low
}

func findSlab(buffer []byte) *slab {
	slabs, at := load(&catalog.slabs), address(buffer)
	n := slabsUpTo(slabs, at)
	if n == 0 || !slabs[n-1].contains(buffer) {
		return nil
	}
	return slabs[n-1]
}

func (s *slab) contains(buffer []byte) bool {
	at := address(buffer)
	return len(buffer) > 0 && at >= s.base && at+uintptr(len(buffer)) <= s.base+uintptr(len(s.memory))
}

func newSlab(set *slabSet, c *class, blockSize, count int) *slab {
	s := &slab{memory: make([]byte, blockSize*count), set: set, class: c, blockSize: blockSize, live: make([]bool, count)}
	s.base = address(s.memory)
	catalog.mu.Lock()
	defer catalog.mu.Unlock()
	insert(&catalog.slabs, slabsUpTo(load(&catalog.slabs), s.base), s)
	return s
}

func (s *slab) registered() bool { return len(load(&s.registrations)) > 0 }

// drop turns the slab into plain memory.
func (s *slab) drop() {
	catalog.mu.Lock()
	s.dropped = true
	remove(&catalog.slabs, s)
	catalog.mu.Unlock()
	for _, r := range load(&s.registrations) {
		r.retire()
	}
}
