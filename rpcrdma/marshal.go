package rpcrdma

import (
	"fmt"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// maxBuffers and maxGathered keep a header within the smallest inline
	// threshold, and a chunk within the 16 segments that every server takes.
	maxBuffers  = 16
	maxGathered = 7
	// smallestGathered is the item that is worth a key of its own in a long call.
	smallestGathered = 4 << 10
	// maxBounce is the largest buffer outside an arena that is copied, which
	// costs less than registering it for a window.
	maxBounce = 256 << 10
)

// form is how a call travels. These are the forms that Linux's client sends: its
// server leaves out the padding between several Read chunks.
type form struct {
	reduction
	writeChunks, replyChunk bool
	// long puts the whole call in a position-zero chunk, gathered from a scratch
	// buffer and the reduced items. Otherwise at most one item is reduced.
	long bool
}

func (c *conn) chooseForm(call *oncrpc.Call) (f form, err error) {
	size := call.HeaderLen() + call.Args.Len()
	replySize := call.MaxReplyLen()
	for _, buffer := range call.Buffers {
		replySize += len(buffer)
	}
	switch {
	case c.pool == nil:
		return f, fmt.Errorf("%w: a call to a client must fit in %d bytes and its reply in %d, not %d and %d",
			oncrpc.ErrTooLarge, c.sendLimit-wire.MinLen, c.recvLimit-wire.MinLen, size, replySize)
	case max(size, replySize) > maxMessage:
		return f, fmt.Errorf("%w: the call has %d bytes and its reply up to %d, and %d is the most", oncrpc.ErrTooLarge, size, replySize, maxMessage)
	case len(call.Buffers) > maxBuffers:
		return f, fmt.Errorf("%w: the call has %d buffers, and %d is the most", oncrpc.ErrTooLarge, len(call.Buffers), maxBuffers)
	}
	header := wire.MinLen
	if !c.replyFitsInline(call) {
		f.writeChunks = len(call.Buffers) > 0
		header += len(call.Buffers) * wire.WriteLen
		if f.replyChunk = header+call.MaxReplyLen() > c.recvLimit; f.replyChunk {
			header += wire.ReplyLen
		}
	}
	if header+size <= c.sendLimit {
		return f, nil
	}
	items := call.Args.Items()
	items = items[:min(len(items), reducibleItems)]
	for i, item := range items {
		if header+wire.ReadLen+size-padded(len(item.Data)) <= c.sendLimit {
			f.items = 1 << i
			return f, nil
		}
	}
	f.long, f.keepPadding = true, true
	gathered := 0
	for i, item := range items {
		if len(item.Data) >= smallestGathered && gathered < maxGathered && !c.bounces(item.Data) {
			f.items |= 1 << i
			gathered++
		}
	}
	return f, nil
}

func (c *conn) bounces(buffer []byte) bool {
	return len(buffer) <= maxBounce && c.pool.Strategy() == frwr.Windows && !frwr.InArena(buffer)
}

// marshalChunks opens a call's buffers to the server, and builds its message.
func (c *conn) marshalChunks(r *request, space []byte) ([]byte, error) {
	call := r.call
	f, err := c.chooseForm(call)
	if err != nil {
		return nil, err
	}
	if r.chunks == nil {
		r.chunks = new(chunks)
	}
	k := r.chunks
	c.plan(k, call, f)
	if err := c.expose(r); err != nil {
		k.free(c.scratch)
		return nil, err
	}
	r.chunked = true

	h := &c.outgoing
	h.ClearChunks()
	h.XID, h.Version, h.Credits, h.Type = r.xid, wire.Version, c.asked, wire.Message
	for i := range k.writes {
		offer, chunk := &k.writes[i], h.AddWrite()
		*chunk = append(*chunk, offer.segment)
		c.note(WriteChunk, r.xid, 0, len(offer.memory), nil)
	}
	if h.HasReply = f.replyChunk; h.HasReply {
		h.Reply = append(h.Reply, k.reply().segment)
		c.note(ReplyChunk, r.xid, 0, len(k.reply().memory), nil)
	}
	if f.long {
		c.gather(r, f)
		return h.Append(space), nil
	}
	for i := range k.reads {
		offer := &k.reads[i]
		position := uint32(call.HeaderLen() + f.offset(&call.Args, offer.item))
		h.Reads = append(h.Reads, wire.ReadSegment{Position: position, Segment: offer.segment})
		copy(offer.bounce(), offer.original)
		c.note(ReadChunk, r.xid, 0, len(offer.memory), nil)
	}
	return f.append(call.AppendHeader(h.Append(space), r.xid), &call.Args), nil
}

// plan lists the memory that the form needs open.
func (c *conn) plan(k *chunks, call *oncrpc.Call, f form) {
	if f.long {
		c.offerScratch(k, call.HeaderLen()+f.len(&call.Args), uverbs.RemoteRead)
	}
	for i, item := range call.Args.Items() {
		if f.has(i) {
			c.offerBuffer(k, item.Data, uverbs.RemoteRead).item = i
		}
	}
	reads := len(k.offers)
	if f.writeChunks {
		for _, buffer := range call.Buffers {
			c.offerBuffer(k, buffer, uverbs.RemoteWrite)
		}
	}
	writes := len(k.offers)
	if k.hasReply = f.replyChunk; k.hasReply {
		c.offerScratch(k, call.MaxReplyLen(), uverbs.RemoteWrite)
	}
	k.reads, k.writes = k.offers[:reads], k.offers[reads:writes]
}

func (c *conn) offerScratch(k *chunks, n int, access uverbs.Access) *offer {
	o := extend(&k.offers)
	o.memory, o.scratch, o.access = c.scratch.Alloc(n), true, access
	return o
}

func (c *conn) offerBuffer(k *chunks, buffer []byte, access uverbs.Access) *offer {
	if c.bounces(buffer) {
		o := c.offerScratch(k, len(buffer), access)
		o.original = buffer
		return o
	}
	k.lent = k.lent || len(buffer) > 0
	o := extend(&k.offers)
	o.memory, o.access = buffer, access
	return o
}

// gather fills the scratch buffer of a long call, and lists its pieces and the
// reduced items in turn as one chunk.
func (c *conn) gather(r *request, f form) {
	call, h := r.call, &c.outgoing
	stream, items := r.chunks.reads[0], r.chunks.reads[1:]
	f.append(call.AppendHeader(stream.memory[:0], r.xid), &call.Args)
	h.Type = wire.NoMessage
	done := 0
	addUpTo := func(end int) {
		if end > done {
			piece := wire.Segment{Key: stream.segment.Key, Len: uint32(end - done), Offset: stream.segment.Offset + uint64(done)}
			h.Reads, done = append(h.Reads, wire.ReadSegment{Segment: piece}), end
		}
	}
	for _, item := range items {
		addUpTo(call.HeaderLen() + f.offset(&call.Args, item.item))
		h.Reads = append(h.Reads, wire.ReadSegment{Segment: item.segment})
		copy(item.bounce(), item.original)
	}
	addUpTo(len(stream.memory))
	c.note(LongCall, r.xid, 0, call.HeaderLen()+call.Args.Len(), nil)
}
