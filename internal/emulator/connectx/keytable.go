package connectx

import "iter"

const (
	// firstKeyIndex keeps keys clear of terminatorKey.
	firstKeyIndex = 0x1000
	keyListUnit   = 64

	minPageShift = 12
	maxPageShift = 43
	// maxPieces bounds the work of one message. It has room for the largest.
	maxPieces = 2 * MaxMessage >> minPageShift
)

// keyTable is an adapter's keys, by the 24-bit index that leads each.
type keyTable struct {
	memory  Memory
	entries []*Key
	free    []uint32
	budget  *budget
}

// add reuses the latest free index first, which is hardest on stale keys.
func (t *keyTable) add(k *Key, listSize int) error {
	if len(t.free) == 0 && firstKeyIndex+len(t.entries) < MaxKeys {
		t.free, t.entries = append(t.free, uint32(firstKeyIndex+len(t.entries))), append(t.entries, nil)
	}
	last := len(t.free) - 1
	if last < 0 || !t.budget.affords(keyCost+listSize) {
		return LimitExceeded
	}
	k.index, k.list, t.free = t.free[last], make([]byte, listSize), t.free[:last]
	t.entries[k.index-firstKeyIndex] = k
	t.budget.used += keyCost + listSize
	return nil
}

func (t *keyTable) remove(k *Key) {
	t.entries[k.index-firstKeyIndex], t.free = nil, append(t.free, k.index)
	t.budget.used -= keyCost + len(k.list)
}

func (t *keyTable) at(index uint32) *Key {
	if index -= firstKeyIndex; index < uint32(len(t.entries)) {
		return t.entries[index]
	}
	return nil
}

// find returns the key whose present name, low byte included, is name.
func (t *keyTable) find(name uint32) *Key {
	if k := t.at(name >> 8); k != nil && k.Name() == name {
		return k
	}
	return nil
}

// Keys visits every key of the adapter.
func (a *Adapter) Keys() iter.Seq[*Key] {
	return func(yield func(*Key) bool) {
		for _, k := range a.keys.entries {
			if k != nil && !yield(k) {
				return
			}
		}
	}
}

// access is one use of a key.
type access struct {
	key, domain, qp uint32
	address, length uint64
	need            Rights
	// direct refuses a key that points into others.
	direct bool
}

// translate appends the memory of an access to pieces, or says why there is none.
func (t *keyTable) translate(pieces [][]byte, a access) (_ [][]byte, problem string) {
	k := t.find(a.key)
	if k == nil || k.context.Free {
		return nil, "the key is dead"
	}
	c := &k.context
	offset := a.address - c.Start
	switch {
	case a.direct && c.Translation == ByKeys:
		return nil, "no region has this key"
	case c.QP != AnyQP && c.QP != a.qp:
		return nil, "the window belongs to another queue pair"
	case c.Domain != a.domain:
		return nil, "the key is of another protection domain"
	case c.Rights&a.need != a.need:
		return nil, "the key lacks the right"
	case a.address < c.Start || !c.Unbounded && (offset > c.Length || a.length > c.Length-offset):
		return nil, "out of the key's bounds"
	case c.Translation == ByKeys:
		return t.throughKeys(pieces, k.list, offset, a)
	case c.Translation == ByPages:
		return t.throughPages(pieces, k, offset, a.length)
	}
	return t.appendMemory(pieces, c.Base+offset, a.length)
}

func (t *keyTable) appendMemory(pieces [][]byte, address, length uint64) (_ [][]byte, problem string) {
	piece := t.memory.At(address, int(length))
	switch {
	case piece == nil:
		return nil, "the key leads to no memory"
	case len(pieces) >= maxPieces:
		return nil, "the message lies in too many pieces"
	}
	return append(pieces, piece), ""
}

func (t *keyTable) throughPages(pieces [][]byte, k *Key, offset, length uint64) (_ [][]byte, problem string) {
	const entrySize, flagBits = 8, 7
	shift := k.context.PageShift
	if shift < minPageShift || shift > maxPageShift {
		return nil, "the key has a bad page size"
	}
	page := uint64(1) << shift
	for offset += k.context.Start % page; length > 0 && problem == ""; {
		if offset>>shift >= uint64(len(k.list)/entrySize) {
			return nil, "the key's list of pages is too short"
		}
		n := min(length, page-offset%page)
		pieces, problem = t.appendMemory(pieces, be.Uint64(k.list[offset>>shift*entrySize:])&^flagBits+offset%page, n)
		offset, length = offset+n, length-n
	}
	return pieces, problem
}

// throughKeys looks each key of a list up at the time of the access, so a
// window outlives its region only as a name.
func (t *keyTable) throughKeys(pieces [][]byte, list []byte, offset uint64, outer access) (_ [][]byte, problem string) {
	inner := access{domain: outer.domain, qp: outer.qp, need: regionRights(outer.need), direct: true}
	for left := outer.length; left > 0 && problem == ""; list = list[segmentSize:] {
		if len(list) == 0 {
			return nil, "the key's list of keys is too short"
		}
		size := uint64(be.Uint32(list))
		if offset < size {
			inner.key, inner.address, inner.length = be.Uint32(list[dataKey:]), be.Uint64(list[dataAddress:])+offset, min(left, size-offset)
			pieces, problem = t.translate(pieces, inner)
			left -= inner.length
		}
		offset -= min(offset, size)
	}
	return pieces, problem
}

// regionRights is what a region must allow for a window in it to grant rights.
func regionRights(window Rights) Rights {
	return LocalRead | LocalWrite.When(window&(LocalWrite|RemoteWrite|RemoteAtomic) != 0)
}
