package frwr

import (
	"slices"
	"sync/atomic"
)

// A node of a tree has this many entries. Only the root may have fewer.
const (
	mostEntries   = 32
	fewestEntries = mostEntries / 4
)

// tree is an ordered map that is read without a lock: a B-tree whose nodes
// never change. A writer copies the nodes on one path and swaps the root.
// Writers must exclude each other. The zero value is empty.
type tree[T any] struct{ root atomic.Pointer[node[T]] }

// node is sorted by key.
type node[T any] []entry[T]

// entry has either a value, or a child and the least key under it.
type entry[T any] struct {
	key   uint64
	value *T
	child node[T]
}

func (t *tree[T]) load() node[T] {
	if root := t.root.Load(); root != nil {
		return *root
	}
	return nil
}

func (t *tree[T]) empty() bool { return t.root.Load() == nil }

// floor returns the value with the greatest key up to key, or nil.
func (t *tree[T]) floor(key uint64) *T {
	for n := t.load(); ; {
		count := n.upTo(key)
		if count == 0 {
			return nil
		}
		e := &n[count-1]
		if e.value != nil {
			return e.value
		}
		n = e.child
	}
}

// values returns what the tree holds, in order.
func (t *tree[T]) values() []*T { return t.load().appendValues(nil) }

// set gives key a value, or removes it if value is nil.
func (t *tree[T]) set(key uint64, value *T) {
	root := t.load().with(key, value)
	switch {
	case len(root) == 0:
		t.root.Store(nil)
		return
	case len(root) > mostEntries:
		root = root.parents()
	case len(root) == 1 && root[0].value == nil:
		root = root[0].child
	}
	t.root.Store(&root)
}

// upTo counts the entries whose keys are at most key.
func (n node[T]) upTo(key uint64) int {
	low, high := 0, len(n)
	for low < high {
		if middle := int(uint(low+high) / 2); n[middle].key <= key {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low
}

func (n node[T]) appendValues(values []*T) []*T {
	for _, e := range n {
		if e.value != nil {
			values = append(values, e.value)
		}
		values = e.child.appendValues(values)
	}
	return values
}

// with returns a changed copy of n, which may have one entry too many or too few.
func (n node[T]) with(key uint64, value *T) node[T] {
	end := n.upTo(key)
	if len(n) == 0 || n[0].value != nil {
		start := end
		if end > 0 && n[end-1].key == key {
			start--
		}
		if value == nil {
			return slices.Concat(n[:start], n[end:])
		}
		return slices.Concat(n[:start], node[T]{{key: key, value: value}}, n[end:])
	}
	end = max(end, 1)
	start := end - 1
	child := n[start].child.with(key, value)
	if len(child) < fewestEntries {
		if start > 0 {
			start--
			child = slices.Concat(n[start].child, child)
		} else {
			child = slices.Concat(child, n[end].child)
			end++
		}
	}
	return slices.Concat(n[:start], child.parents(), n[end:])
}

// parents returns an entry for n, or one for each half if it is too long.
func (n node[T]) parents() node[T] {
	if len(n) <= mostEntries {
		return node[T]{{key: n[0].key, child: n}}
	}
	// Halves that shared an array would keep each other's removed values alive.
	low, high := slices.Clone(n[:len(n)/2]), slices.Clone(n[len(n)/2:])
	return node[T]{{key: low[0].key, child: low}, {key: high[0].key, child: high}}
}
