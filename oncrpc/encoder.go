package oncrpc

import "encoding/binary"

// unit is the size of an XDR word. Every item is padded to a multiple of it.
const unit = 4

var zeros [unit]byte

// Padding returns the zero bytes that follow n bytes of XDR data. The caller
// must not change them.
func Padding(n int) []byte { return zeros[:-n&(unit-1)] }

// Encoder builds XDR. Any XDR library can write to it, since it is an
// [io.Writer]. The zero value is empty and ready. It has one owner.
type Encoder struct {
	buf      []byte
	items    []Item
	itemSize int // the items' bytes, padding included
}

// Item is bulk data that an [Encoder] refers to and does not hold.
type Item struct {
	// Offset is where in [Encoder.Bytes] the data belongs: just after its
	// length word.
	Offset int
	Data   []byte
}

// Reset empties e and keeps its memory.
func (e *Encoder) Reset() {
	if len(e.items) > 0 {
		clear(e.items)
		e.items, e.itemSize = e.items[:0], 0
	}
	e.buf = e.buf[:0]
}

// Write appends bytes that are XDR already. It never fails.
func (e *Encoder) Write(p []byte) (int, error) {
	e.buf = append(e.buf, p...)
	return len(p), nil
}

// Uint32 appends an unsigned integer or an enumeration.
func (e *Encoder) Uint32(v uint32) { e.buf = binary.BigEndian.AppendUint32(e.buf, v) }

// Uint64 appends an unsigned hyper integer.
func (e *Encoder) Uint64(v uint64) { e.buf = binary.BigEndian.AppendUint64(e.buf, v) }

// Bool appends a boolean, which is also the marker of optional data.
func (e *Encoder) Bool(v bool) {
	if v {
		e.Uint32(1)
	} else {
		e.Uint32(0)
	}
}

// FixedOpaque appends a copy of p, padded, with no length.
func (e *Encoder) FixedOpaque(p []byte) { e.buf = append(append(e.buf, p...), Padding(len(p))...) }

// Opaque appends a copy of p as variable-length data.
func (e *Encoder) Opaque(p []byte) {
	e.Uint32(uint32(len(p)))
	e.FixedOpaque(p)
}

// String appends a string.
func (e *Encoder) String(s string) {
	e.Uint32(uint32(len(s)))
	e.buf = append(append(e.buf, s...), Padding(len(s))...)
}

// Bulk appends p as variable-length data, like [Encoder.Opaque], but by
// reference: RDMA can then move it without a copy. p must not change until the
// call has ended or, in a reply, ever after. Use it only for items that the
// program's RDMA binding allows, such as the data of NFS's READ and WRITE.
func (e *Encoder) Bulk(p []byte) {
	e.Uint32(uint32(len(p)))
	e.items = append(e.items, Item{Offset: len(e.buf), Data: p})
	e.itemSize += len(p) + len(Padding(len(p)))
}

// Bytes returns the XDR without the data and padding of its bulk items. It is
// valid until e next changes.
func (e *Encoder) Bytes() []byte { return e.buf }

// Items returns the bulk items in order. It is valid until e next changes.
func (e *Encoder) Items() []Item { return e.items }

// Len returns the size of the whole XDR, bulk items included.
func (e *Encoder) Len() int { return len(e.buf) + e.itemSize }

// AppendTo appends the whole XDR to dst, with copies of the bulk items.
func (e *Encoder) AppendTo(dst []byte) []byte {
	done := 0
	for _, item := range e.items {
		dst = append(dst, e.buf[done:item.Offset]...)
		dst = append(append(dst, item.Data...), Padding(len(item.Data))...)
		done = item.Offset
	}
	if done == len(e.buf) {
		return dst
	}
	return append(dst, e.buf[done:]...)
}

// aligned tells whether Write left every item, and the end, on a word.
func (e *Encoder) aligned() bool {
	offsets := len(e.buf)
	for _, item := range e.items {
		offsets |= item.Offset
	}
	return offsets%unit == 0
}
