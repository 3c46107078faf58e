package oncrpc

import (
	"container/heap"
	"container/list"
	"net/netip"
)

// replyStore decides which of the kept replies go when there is no room: the oldest
// of the connection that has the most. A client that has lost its connection then
// finds its last replies, however busy the others are meanwhile.
type replyStore struct {
	size   int
	byAge  list.List // of *cacheEntry
	shares map[netip.AddrPort]*share
	bySize shareHeap
}

// share is the replies of one connection.
type share struct {
	peer    netip.AddrPort
	entries []*cacheEntry // oldest first
	size    int
	index   int // in the heap
}

func (s *replyStore) add(peer netip.AddrPort, e *cacheEntry) {
	own := s.shares[peer]
	if own == nil {
		own = &share{peer: peer}
		s.shares[peer] = own
		heap.Push(&s.bySize, own)
	}
	e.share, e.place = own, s.byAge.PushBack(e)
	own.entries = append(own.entries, e)
	s.resize(own, e.size())
}

func (s *replyStore) resize(own *share, by int) {
	s.size, own.size = s.size+by, own.size+by
	heap.Fix(&s.bySize, own.index)
}

// oldest returns nil if the store is empty.
func (s *replyStore) oldest() *cacheEntry {
	if s.byAge.Len() == 0 {
		return nil
	}
	e, _ := s.byAge.Front().Value.(*cacheEntry)
	return e
}

func (s *replyStore) largest() *share { return s.bySize[0] }

// removeOldest takes out the first reply of a share.
func (s *replyStore) removeOldest(own *share) *cacheEntry {
	e := own.entries[0]
	own.entries[0], own.entries = nil, own.entries[1:]
	s.byAge.Remove(e.place)
	s.resize(own, -e.size())
	if len(own.entries) == 0 {
		heap.Remove(&s.bySize, own.index)
		delete(s.shares, own.peer)
	}
	return e
}

// shareHeap has the largest share on top, and of equal ones that with the oldest reply.
type shareHeap []*share

func (h shareHeap) Len() int { return len(h) }

func (h shareHeap) Less(i, j int) bool {
	a, b := h[i], h[j]
	if a.size != b.size || a.size == 0 {
		return a.size > b.size
	}
	return a.entries[0].expires.Before(b.entries[0].expires)
}

func (h shareHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *shareHeap) Push(x any) {
	own, _ := x.(*share)
	own.index, *h = len(*h), append(*h, own)
}

func (h *shareHeap) Pop() any {
	last := len(*h) - 1
	own := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return own
}
