package frwr

import (
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// slab is the unit in which arena memory is registered.
type slab struct {
	memory    []byte
	base      uintptr
	set       *slabSet
	class     *class
	blockSize int
	// adopted is set, and the three above are not, for memory of the program's own.
	adopted  *Adopted
	readOnly bool

	// These are guarded by set.mu.
	live      []bool
	free      []uint16   // the blocks that are not live, the latest to be freed last
	available link[slab] // in class.warm or class.cold, while any block is free
	idle      link[slab] // in class.idle, while all are

	registrations tree[registration]           // by Domain.id
	newest        atomic.Pointer[registration] // one of them or nil; it saves most holds a search
	dropped       bool                         // guarded by catalog.mu
}

// catalog finds the slab behind a slice. It is no cache of registrations by
// address: it keeps its slabs alive, so an address in it means no other memory.
var catalog struct {
	// mu guards each change to slabs, to a slab's registrations and to a
	// Domain's. Readers of the trees need no lock.
	mu    sync.Mutex
	slabs tree[slab] // by address
}

func address(buffer []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(buffer))) }

// findSlab spells out tree.floor, which is too large to inline, to save the
// data path a call.
func findSlab(buffer []byte) *slab {
	for n := catalog.slabs.load(); ; {
		count := n.upTo(uint64(address(buffer)))
		if count == 0 {
			return nil
		}
		e := &n[count-1]
		if e.value == nil {
			n = e.child
		} else if e.value.contains(buffer) {
			return e.value
		} else {
			return nil
		}
	}
}

func (s *slab) contains(buffer []byte) bool {
	at := address(buffer)
	return len(buffer) > 0 && at >= s.base && at+uintptr(len(buffer)) <= s.end()
}

func newSlab(set *slabSet, c *class, blockSize, count int) *slab {
	s := &slab{memory: allocate(blockSize * count), set: set, class: c, blockSize: blockSize, live: make([]bool, count)}
	s.base, s.free = address(s.memory), make([]uint16, count)
	for i := range s.free {
		s.free[i] = uint16(count - 1 - i)
	}
	catalog.mu.Lock()
	defer catalog.mu.Unlock()
	catalog.slabs.set(uint64(s.base), s)
	return s
}

// allocate lays large memory on huge pages, if the host allows those. They pin many times
// faster, and a card needs one translation for each.
func allocate(size int) []byte {
	const hugePage = 2 << 20
	if size < hugePage {
		return make([]byte, size)
	}
	space := make([]byte, size+hugePage)
	memory := space[-address(space)%hugePage:][:size]
	sys.AdviseHugePages(memory)
	return memory
}

// listAlone puts a slab in the catalog, unless a part of its memory is there.
func (s *slab) listAlone() error {
	catalog.mu.Lock()
	defer catalog.mu.Unlock()
	if other := catalog.slabs.floor(uint64(s.end() - 1)); other != nil && other.end() > s.base {
		return errors.New("a part of it is an arena's, or has been adopted already")
	}
	catalog.slabs.set(uint64(s.base), s)
	return nil
}

func (s *slab) end() uintptr { return s.base + uintptr(len(s.memory)) }

func (s *slab) registered() bool { return !s.registrations.empty() }

// drop turns the slab into plain memory.
func (s *slab) drop() {
	catalog.mu.Lock()
	s.dropped = true
	catalog.slabs.set(uint64(s.base), nil)
	catalog.mu.Unlock()
	for _, r := range s.registrations.values() {
		r.retire()
	}
}
