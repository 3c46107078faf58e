package mlx5

import (
	"errors"
	"math/bits"
	"sync"
	"sync/atomic"
)

const (
	leafBits = 12
	leafSize = 1 << leafBits

	// noPair is a key that no queue pair has. Neither has any the key 0, which
	// is what a released ring reads as.
	noPair = max24
	// firstKey starts the keys that we choose. libmlx5 counts from zero, so a card
	// that looks, as the software one does, can tell whose a queue pair is.
	firstKey = 1 << 23
	// besideKey is the byte of a key's word that holds something else.
	besideKey = 0xff
)

var errTooManyPairs = errors.New("every queue pair index is in use")

// pairTable finds a queue pair by the 24-bit key in its completions. It is
// safe for concurrent use, and find takes no lock.
type pairTable struct {
	leaves [(max24 + 1) / leafSize]atomic.Pointer[pairLeaf]

	mu   sync.Mutex
	last uint32
}

type pairLeaf struct {
	pairs [leafSize]atomic.Pointer[QP]
	count int
}

func (t *pairTable) find(key uint32) *QP {
	if leaf := t.leaves[key&max24>>leafBits].Load(); leaf != nil {
		return leaf.pairs[key%leafSize].Load()
	}
	return nil
}

// unlisted is a queue pair that no key names.
var unlisted QP

// isListedAs tells whether find would return q for a key's word, in the adapter's byte order.
func (q *QP) isListedAs(word uint32) bool { return q.listing.Load() == word|besideKey }

// reserve returns a free key. Keys go round, so that a poll which has just
// read a closed queue pair's key does not find a new one under it.
func (t *pairTable) reserve() (uint32, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for range noPair - firstKey {
		if t.last = max((t.last+1)%noPair, firstKey); t.find(t.last) == nil {
			return t.last, nil
		}
	}
	return 0, errTooManyPairs
}

func (t *pairTable) add(q *QP) {
	t.mu.Lock()
	defer t.mu.Unlock()
	root := &t.leaves[q.key>>leafBits]
	if root.Load() == nil {
		root.Store(new(pairLeaf))
	}
	q.listing.Store(bits.ReverseBytes32(q.key) | besideKey)
	leaf := root.Load()
	if previous := leaf.pairs[q.key%leafSize].Swap(q); previous == nil {
		leaf.count++
	} else {
		previous.listing.Store(0)
	}
}

func (t *pairTable) remove(q *QP) {
	t.mu.Lock()
	defer t.mu.Unlock()
	root := &t.leaves[q.key>>leafBits]
	q.listing.Store(0)
	// The kernel may already have given q's number to another.
	if leaf := root.Load(); leaf != nil && leaf.pairs[q.key%leafSize].CompareAndSwap(q, nil) {
		if leaf.count--; leaf.count == 0 {
			root.Store(nil)
		}
	}
}
