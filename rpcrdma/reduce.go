package rpcrdma

import "github.com/verbena-rdma/verbena/oncrpc"

func padded(n int) int { return n + len(oncrpc.Padding(n)) }

// reduction says which bulk items of a message travel apart from it (RFC 8166,
// section 3.4.1). Only the first 64 can.
type reduction struct {
	items uint64
	// keepPadding leaves their padding in the message. A position-zero chunk
	// holds the stream as TCP would, whichever memory each segment names.
	keepPadding bool
}

const reducibleItems = 64

func (r reduction) has(item int) bool { return item < reducibleItems && r.items&(1<<item) != 0 }

// itemLen returns what the message keeps of an item.
func (r reduction) itemLen(index int, item oncrpc.Item) int {
	switch {
	case !r.has(index):
		return padded(len(item.Data))
	case r.keepPadding:
		return len(oncrpc.Padding(len(item.Data)))
	}
	return 0
}

// itemsLen returns what the message keeps of the items before end.
func (r reduction) itemsLen(e *oncrpc.Encoder, end int) (n int) {
	for i, item := range e.Items()[:end] {
		n += r.itemLen(i, item)
	}
	return n
}

// len returns the size of the reduced XDR.
func (r reduction) len(e *oncrpc.Encoder) int { return len(e.Bytes()) + r.itemsLen(e, len(e.Items())) }

// offset returns where in the reduced XDR an item was cut out.
func (r reduction) offset(e *oncrpc.Encoder, item int) int {
	return e.Items()[item].Offset + r.itemsLen(e, item)
}

// append appends the reduced XDR.
func (r reduction) append(dst []byte, e *oncrpc.Encoder) []byte {
	xdr, done := e.Bytes(), 0
	for i, item := range e.Items() {
		dst, done = append(dst, xdr[done:item.Offset]...), item.Offset
		if !r.has(i) {
			dst = append(dst, item.Data...)
		}
		if !r.has(i) || r.keepPadding {
			dst = append(dst, oncrpc.Padding(len(item.Data))...)
		}
	}
	if done == len(xdr) {
		return dst
	}
	return append(dst, xdr[done:]...)
}
