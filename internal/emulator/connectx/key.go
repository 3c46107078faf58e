package connectx

import (
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

// Rights is what a key or a queue pair allows.
type Rights uint8

const (
	LocalRead Rights = 1 << iota
	LocalWrite
	RemoteRead
	RemoteWrite
	RemoteAtomic

	RemoteRights = RemoteRead | RemoteWrite | RemoteAtomic
)

// When returns r if set is true, and else no rights.
func (r Rights) When(set bool) Rights {
	if set {
		return r
	}
	return 0
}

// Translation is how a key finds its memory.
type Translation uint8

// The translations, with the firmware's values.
const (
	// Contiguous memory starts at the key's Base.
	Contiguous Translation = iota
	// ByPages takes a list of pages, as a region has.
	ByPages
	// ByKeys takes a list of ranges of other keys, as a window has.
	ByKeys
)

// AnyQP is the QP of a key that is bound to none.
const AnyQP = mask24

// KeyContext is all that the adapter knows of a memory key, but for its list.
type KeyContext struct {
	// Free keys open nothing.
	Free bool
	// Variant is the key's low byte.
	Variant    uint8
	Domain, QP uint32
	Rights     Rights
	// Start is the address by which requests name the first byte.
	Start, Length uint64
	// Unbounded keys have no Length.
	Unbounded   bool
	Translation Translation
	Base        uint64
	PageShift   uint8
	// Modifiable keys take UMR requests, and Revocable ones a peer's invalidation.
	Modifiable, Revocable bool
	// These let accesses overtake each other on the bus. Here none does.
	RelaxedWrites, RelaxedReads bool
}

// ParseKeyContext reads the form that commands and UMR requests carry.
func ParseKeyContext(c ifc.Mkc) KeyContext {
	return KeyContext{
		Free: c.Free(), Variant: c.Mkey70(), Domain: c.Pd(), QP: c.Qpn(),
		Rights: LocalRead.When(c.Lr()) | LocalWrite.When(c.Lw()) | RemoteRead.When(c.Rr()) | RemoteWrite.When(c.Rw()) | RemoteAtomic.When(c.A()),
		Start:  c.StartAddr(), Base: c.StartAddr(), Length: c.Len(), Unbounded: c.Length64(),
		Translation: Translation(c.AccessMode42()<<2 | c.AccessMode10()), PageShift: c.LogPageSize(),
		Modifiable: c.UmrEn(), Revocable: c.EnRinval(),
		RelaxedWrites: c.RelaxedOrderingWrite(), RelaxedReads: c.RelaxedOrderingRead(),
	}
}

// Key is a region or a window.
type Key struct {
	context KeyContext
	adapter *Adapter
	index   uint32
	list    []byte

	// These serve only the rule WindowOutlived.
	windows *windowCount // of a region
	region  *windowCount // of the one that a window is bound in
	binder  *QP
}

// windowCount is how many are bound in one registration. The key's next has its own.
type windowCount int

// bindIn notes that q has bound the key, a window, in a region.
func (k *Key) bindIn(region *Key, q *QP) {
	if region.windows == nil {
		region.windows = new(windowCount)
	}
	k.region, k.binder = region.windows, q
	*k.region++
	q.windows++
}

// CreateKey makes a key with room for listSize bytes of list, which starts as given.
func (a *Adapter) CreateKey(context KeyContext, listSize int, list []byte) (*Key, error) {
	if context.Translation > ByKeys || context.Translation == ByKeys && listSize > MaxKeysInList*segmentSize {
		return nil, BadParameter
	}
	k := &Key{context: context, adapter: a}
	if err := a.keys.add(k, extent.RoundUp(listSize, keyListUnit)); err != nil {
		return nil, err
	}
	copy(k.list, list)
	return k, nil
}

// Key returns the key that has an index, or nil.
func (a *Adapter) Key(index uint32) *Key { return a.keys.at(index) }

// Index is the part of the key that never changes.
func (k *Key) Index() uint32 { return k.index }

// Name is what a request must give now.
func (k *Key) Name() uint32 { return k.index<<8 | uint32(k.context.Variant) }

// Context returns the key's present state.
func (k *Key) Context() KeyContext { return k.context }

// Renew gives a free key a new context under its old name, as the driver's
// cache of keys does.
func (k *Key) Renew(context KeyContext) {
	context.Variant = k.context.Variant
	k.context = context
}

// Revoke makes the key free.
func (k *Key) Revoke() {
	if k.windows != nil && *k.windows > 0 {
		k.adapter.fabric.Violate(WindowOutlived, 0, "region %#x was deregistered under %d windows", k.Name(), *k.windows)
	}
	if k.binder != nil {
		*k.region--
		k.binder.windows--
	}
	k.context.Free, k.context.QP, k.windows, k.region, k.binder = true, AnyQP, nil, nil, nil
}

// Destroy frees the key's index, which the next key may get.
func (k *Key) Destroy() {
	k.Revoke()
	k.adapter.keys.remove(k)
}

// Exposed returns the memory that some peer can reach by the key.
func (k *Key) Exposed() [][]byte {
	c := &k.context
	if c.Free || c.Rights&RemoteRights == 0 || c.QP != AnyQP && k.adapter.QP(c.QP) == nil {
		return nil
	}
	pieces, _ := k.adapter.keys.translate(nil, access{key: k.Name(), domain: c.Domain, qp: c.QP, address: c.Start, length: c.Length})
	return pieces
}
