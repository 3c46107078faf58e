package rsocket

import "encoding/binary"

// Inflow is what the peer may send, and has sent. The receiver has ListLen buffers, and
// offers them in turn. Each is offered again once it has been filled and read.
type Inflow struct {
	buffers [ListLen]struct{ size, filled, read uint32 }
	// These count buffers since the start: read ≤ filled ≤ offered ≤ read+ListLen.
	read, filled, offered uint64
	// These count data messages.
	received, limit uint16

	list  Target // the peer's
	order binary.ByteOrder
}

func (in *Inflow) offer(size uint32) {
	b := &in.buffers[in.offered%ListLen]
	b.size, b.filled, b.read = size, 0, 0
	in.offered++
}

func (in *Inflow) fill(n uint32) error {
	b := &in.buffers[in.filled%ListLen]
	switch {
	case in.received == in.limit:
		return violation("it sent data with no credit")
	case in.filled == in.offered || n > b.size-b.filled:
		return violation("it sent %d bytes, which its target has no room for", n)
	}
	in.received++
	if b.filled += n; b.filled == b.size {
		in.filled++
	}
	return nil
}

// Unread tells which buffer has the next bytes, and where. There may be none.
func (in *Inflow) Unread() (buffer int, from, to uint32) {
	buffer = int(in.read % ListLen)
	return buffer, in.buffers[buffer].read, in.buffers[buffer].filled
}

// Consume drops the first n of those bytes, of which there must be at least one.
func (in *Inflow) Consume(n int) {
	b := &in.buffers[in.read%ListLen]
	if b.read += uint32(n); b.read == b.size {
		in.read++
	}
}

// Vacant returns the buffer that is to be offered now, if there is one.
func (in *Inflow) Vacant() (buffer int, ok bool) {
	return int(in.offered % ListLen), in.offered-in.read < ListLen
}

// Offer gives the peer the vacant buffer, and credits. The Write must carry entry.
func (in *Inflow) Offer(t Target, entry *[EntrySize]byte) Write {
	t.put(entry[:], in.order)
	w := in.Grant()
	w.Addr, w.Key = in.list.Addr+in.offered%uint64(in.list.Len)*EntrySize, in.list.Key
	in.offer(t.Len)
	return w
}

// GrantIsDue tells whether the peer has used half of its credits.
func (in *Inflow) GrantIsDue() bool { return in.limit-in.received <= Credits/2 }

// Grant gives back all credits. A message needs no room once it has been received, so
// that does not wait for the reader.
func (in *Inflow) Grant() Write {
	in.limit = in.received + Credits
	return Write{Message: update | Message(in.limit)}
}
