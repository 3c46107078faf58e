// Package reduce cuts the bulk items that travel in chunks out of a message.
package reduce

import "github.com/verbena-rdma/verbena/oncrpc"

func Padded(n int) int { return n + len(oncrpc.Padding(n)) }

// Reduction says which bulk items of a message travel apart from it (RFC 8166,
// section 3.4.1). Only the first 64 can.
type Reduction struct {
	items uint64
	// KeepPadding leaves their padding in the message. A position-zero chunk
	// holds the stream as TCP would, whichever memory each segment names.
	KeepPadding bool
}

const MaxItems = 64

// Add cuts out the item with this index.
func (r *Reduction) Add(item int) { r.items |= 1 << item }

func (r Reduction) Has(item int) bool { return item < MaxItems && r.items&(1<<item) != 0 }

// itemLen returns what the message keeps of an item.
func (r Reduction) itemLen(index int, item oncrpc.Item) int {
	switch {
	case !r.Has(index):
		return Padded(len(item.Data))
	case r.KeepPadding:
		return len(oncrpc.Padding(len(item.Data)))
	}
	return 0
}

// itemsLen returns what the message keeps of the items before end.
func (r Reduction) itemsLen(e *oncrpc.Encoder, end int) (n int) {
	for i, item := range e.Items()[:end] {
		n += r.itemLen(i, item)
	}
	return n
}

// Len returns the size of the reduced XDR.
func (r Reduction) Len(e *oncrpc.Encoder) int { return len(e.Bytes()) + r.itemsLen(e, len(e.Items())) }

// Offset returns where in the reduced XDR an item was cut out.
func (r Reduction) Offset(e *oncrpc.Encoder, item int) int {
	return e.Items()[item].Offset + r.itemsLen(e, item)
}

// Append appends the reduced XDR.
func (r Reduction) Append(dst []byte, e *oncrpc.Encoder) []byte {
	xdr, done := e.Bytes(), 0
	for i, item := range e.Items() {
		dst, done = append(dst, xdr[done:item.Offset]...), item.Offset
		if !r.Has(i) {
			dst = append(dst, item.Data...)
		}
		if !r.Has(i) || r.KeepPadding {
			dst = append(dst, oncrpc.Padding(len(item.Data))...)
		}
	}
	if done == len(xdr) {
		return dst
	}
	return append(dst, xdr[done:]...)
}
