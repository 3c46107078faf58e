package main

import (
	"container/list"
	"sync"

	"github.com/verbena-rdma/verbena/frwr"
)

// blobOverhead makes empty values count too, so that they cannot pile up.
const blobOverhead = 256

type blob struct {
	key  string
	data []byte // from the arena; it never changes
	// users counts the store, until it drops the blob, and each reply that is being sent.
	users int
}

func cost(key string, value []byte) int { return len(key) + len(value) + blobOverhead }

// store keeps values in an arena, where the adapter can read them with no copy.
type store struct {
	arena    *frwr.Arena
	capacity int

	mu     sync.Mutex
	byKey  map[string]*list.Element
	recent list.List // of *blob, the last used first
	size   int
}

func newStore(capacity int) *store {
	return &store{arena: frwr.NewArena(), capacity: capacity, byKey: map[string]*list.Element{}}
}

// put keeps a copy of value, and evicts the least recently used blobs to make room. It
// reports whether the value fits at all.
func (s *store) put(key string, value []byte) bool {
	if len(value) > maxValue || cost(key, value) > s.capacity {
		return false
	}
	b := &blob{key: key, data: s.arena.Alloc(len(value)), users: 1}
	copy(b.data, value)

	s.mu.Lock()
	defer s.mu.Unlock()
	if old := s.byKey[key]; old != nil {
		s.drop(old)
	}
	s.byKey[key] = s.recent.PushFront(b)
	s.size += cost(key, value)
	for s.size > s.capacity {
		s.drop(s.recent.Back())
	}
	return true
}

// get returns a blob, or nil. Its data stays valid until release, even if it is evicted.
func (s *store) get(key string) *blob {
	s.mu.Lock()
	defer s.mu.Unlock()
	element := s.byKey[key]
	if element == nil {
		return nil
	}
	s.recent.MoveToFront(element)
	b := element.Value.(*blob)
	b.users++
	return b
}

func (s *store) release(b *blob) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeUser(b)
}

// delete reports whether the key was there.
func (s *store) delete(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	element := s.byKey[key]
	if element != nil {
		s.drop(element)
	}
	return element != nil
}

// The caller of drop and removeUser holds mu.

func (s *store) drop(element *list.Element) {
	b := s.recent.Remove(element).(*blob)
	delete(s.byKey, b.key)
	s.size -= cost(b.key, b.data)
	s.removeUser(b)
}

func (s *store) removeUser(b *blob) {
	b.users--
	if b.users == 0 {
		_ = s.arena.Free(b.data) // it fails only for memory that Alloc did not give
	}
}
