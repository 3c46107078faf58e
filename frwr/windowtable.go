package frwr

import "math/bits"

// windowTable finds the region that has a window, by the index in its key. The
// zero value is empty.
type windowTable struct {
	buckets []*Region // a power of two of them, and at least one for each window
	count   int
}

func (t *windowTable) bucket(key uint32) **Region {
	// Pools that take turns at a device get every nth index. Multiplying spreads those.
	const golden = 0x9e3779b9
	at, _ := bits.Mul32((key>>keyByteBits)*golden, uint32(len(t.buckets)))
	return &t.buckets[at]
}

func (t *windowTable) find(key uint32) *Region {
	if t.count == 0 {
		return nil
	}
	r := *t.bucket(key)
	for r != nil && r.windowKey != key {
		r = r.sameHash
	}
	return r
}

func (t *windowTable) add(r *Region) {
	if t.count++; t.count > len(t.buckets) {
		t.grow()
	}
	t.chain(r)
}

func (t *windowTable) chain(r *Region) {
	bucket := t.bucket(r.windowKey)
	r.sameHash, *bucket = *bucket, r
}

func (t *windowTable) grow() {
	old := t.buckets
	t.buckets = make([]*Region, max(256, 2*len(old)))
	for _, r := range old {
		for r != nil {
			next := r.sameHash
			t.chain(r)
			r = next
		}
	}
}

func (t *windowTable) remove(r *Region) {
	at := t.bucket(r.windowKey)
	for *at != r {
		at = &(*at).sameHash
	}
	*at, r.sameHash = r.sameHash, nil
	t.count--
}
