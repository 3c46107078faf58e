package frwr

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// depth also checks that n is balanced, and its keys are those of its children.
func depth(t *testing.T, n node[uint64], fewest int) int {
	if len(n) < fewest || len(n) > mostEntries {
		t.Fatalf("a node has %d entries", len(n))
	}
	below := 0
	for i, e := range n {
		d := 0
		if e.value == nil {
			if d = depth(t, e.child, fewestEntries); e.key != e.child[0].key {
				t.Fatalf("key %d leads to key %d", e.key, e.child[0].key)
			}
		}
		if i > 0 && d != below {
			t.Fatalf("one node has children of depths %d and %d", below, d)
		}
		below = d
	}
	return below + 1
}

func TestATreeAgreesWithASortedListAndStaysBalanced(t *testing.T) {
	const keys = 4000
	random := rand.New(rand.NewPCG(1, 2))
	var tr tree[uint64]
	var want []uint64
	set := func(key uint64, present bool) {
		at, found := slices.BinarySearch(want, key)
		if found {
			want = slices.Delete(want, at, at+1)
		}
		if present {
			want = slices.Insert(want, at, key)
			tr.set(key, &key)
		} else {
			tr.set(key, nil)
		}
		probe := random.Uint64N(keys)
		upTo, _ := slices.BinarySearch(want, probe+1)
		if got := tr.floor(probe); (got == nil) != (upTo == 0) || got != nil && *got != want[upTo-1] {
			t.Fatalf("the floor of %d is wrong", probe)
		}
	}
	same := func(got *uint64, want uint64) bool { return *got == want }
	for _, percent := range []int{90, 10, 50, 0, 100} {
		earlier, held := tr.load(), slices.Clone(want)
		for i, key := range random.Perm(keys) {
			if set(uint64(key), random.IntN(100) < percent); i%50 == 0 && depth(t, tr.load(), 0) > 4 {
				t.Fatal("the tree is too deep")
			}
		}
		if !slices.EqualFunc(tr.values(), want, same) || tr.empty() != (len(want) == 0) {
			t.Fatal("the tree holds other values")
		}
		if !slices.EqualFunc(earlier.appendValues(nil), held, same) {
			t.Fatal("a writer changed what a reader had loaded")
		}
	}
}
