package requester

import (
	"fmt"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/queue"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/reduce"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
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
	// MaxMessage is the largest call or reply.
	MaxMessage = 1 << 30
)

// form is how a call travels. These are the forms that Linux's client sends: its
// server leaves out the padding between several Read chunks.
type form struct {
	reduce.Reduction
	writeChunks, replyChunk bool
	// long puts the whole call in a position-zero chunk, gathered from a scratch
	// buffer and the reduced items. Otherwise at most one item is reduced.
	long bool
}

func (c *Requester) chooseForm(r *request, size int, replyInline bool) (f form, err error) {
	call := r.call
	replySize := call.MaxReplyLen()
	for _, buffer := range call.Buffers {
		replySize += len(buffer)
	}
	switch {
	case c.pool == nil:
		return f, fmt.Errorf("%w: a call to a client must fit in %d bytes and its reply in %d, not %d and %d",
			oncrpc.ErrTooLarge, c.link.SendLimit()-wire.MinLen, c.link.RecvLimit()-wire.MinLen, size, replySize)
	case max(size, replySize) > MaxMessage:
		return f, fmt.Errorf("%w: the call has %d bytes and its reply up to %d, and %d is the most", oncrpc.ErrTooLarge, size, replySize, MaxMessage)
	case len(call.Buffers) > maxBuffers:
		return f, fmt.Errorf("%w: the call has %d buffers, and %d is the most", oncrpc.ErrTooLarge, len(call.Buffers), maxBuffers)
	}
	header := wire.MinLen
	if !replyInline {
		f.writeChunks = len(call.Buffers) > 0
		header += len(call.Buffers) * wire.WriteLen
		f.replyChunk = header+call.MaxReplyLen() > c.link.RecvLimit()
		if f.replyChunk {
			header += wire.ReplyLen
		}
	}
	if header+size <= c.link.SendLimit() {
		return f, nil
	}
	items := call.Args.Items()
	items = items[:min(len(items), reduce.MaxItems)]
	for i, item := range items {
		if header+wire.ReadLen+size-reduce.Padded(len(item.Data)) <= c.link.SendLimit() {
			f.Add(i)
			return f, nil
		}
	}
	f.long, f.KeepPadding = true, true
	gathered := 0
	for i, item := range items {
		if len(item.Data) >= smallestGathered && gathered < maxGathered && !c.bounces(r, item.Data) {
			f.Add(i)
			gathered++
		}
	}
	return f, nil
}

// bounces tells whether a copy of a buffer is opened to the server in its place.
func (c *Requester) bounces(r *request, buffer []byte) bool {
	return !c.peerCancels && c.copiesToCancel(r) ||
		len(buffer) <= maxBounce && c.pool.Strategy() == frwr.Windows && !c.pool.InArena(buffer)
}

func (c *Requester) replyFitsInline(call *oncrpc.Call) bool {
	size := wire.MinLen + call.MaxReplyLen()
	for _, buffer := range call.Buffers {
		size += reduce.Padded(len(buffer))
	}
	return size <= c.link.RecvLimit()
}

// marshalChunks opens a call's buffers to the server, and builds its message.
func (c *Requester) marshalChunks(r *request, space []byte, size int, replyInline bool) ([]byte, error) {
	call := r.call
	f, err := c.chooseForm(r, size, replyInline)
	if err != nil {
		return nil, err
	}
	if r.chunks == nil {
		r.chunks = new(chunks)
	}
	k := r.chunks
	c.plan(r, f)
	if err := c.expose(r); err != nil {
		k.free(c.scratch)
		return nil, err
	}
	r.chunked = true

	h := &c.outgoing
	h.ClearChunks()
	h.XID, h.Version, h.Credits, h.Type = r.xid, wire.Version, c.credits.asking(), wire.Message
	for i := range k.writes {
		// Field by field, as it was just written: a wider load would stall.
		offer, s := &k.writes[i], queue.Extend((*[]wire.Segment)(h.AddWrite()))
		s.Key, s.Len, s.Offset = offer.segment.Key, uint32(len(offer.memory)), offer.segment.Offset
		c.events.Note(trace.WriteChunk, r.xid, 0, len(offer.memory), nil)
	}
	h.HasReply = f.replyChunk
	if h.HasReply {
		h.Reply = append(h.Reply, k.reply().segment)
		c.events.Note(trace.ReplyChunk, r.xid, 0, len(k.reply().memory), nil)
	}
	if len(k.reads) == 0 {
		return call.Args.AppendTo(call.AppendHeader(h.Append(space), r.xid)), nil
	}
	for i := range k.reads {
		c.events.AddSent(len(k.reads[i].memory))
	}
	if f.long {
		c.gather(r, f)
		return h.Append(space), nil
	}
	for i := range k.reads {
		offer := &k.reads[i]
		position := uint32(call.HeaderLen() + f.Offset(&call.Args, offer.item))
		h.Reads = append(h.Reads, wire.ReadSegment{Position: position, Segment: offer.segment})
		copy(offer.bounce(), offer.original)
		c.events.Note(trace.ReadChunk, r.xid, 0, len(offer.memory), nil)
	}
	return f.Append(call.AppendHeader(h.Append(space), r.xid), &call.Args), nil
}

// plan lists the memory that the form needs open.
func (c *Requester) plan(r *request, f form) {
	k, call := r.chunks, r.call
	if f.long {
		c.offerScratch(k, call.HeaderLen()+f.Len(&call.Args), uverbs.RemoteRead)
	}
	for i, item := range call.Args.Items() {
		if f.Has(i) {
			c.offerBuffer(r, item.Data, uverbs.RemoteRead).item = i
		}
	}
	reads := len(k.offers)
	if f.writeChunks {
		for _, buffer := range call.Buffers {
			c.offerBuffer(r, buffer, uverbs.RemoteWrite)
		}
	}
	writes := len(k.offers)
	k.hasReply = f.replyChunk
	if k.hasReply {
		c.offerScratch(k, call.MaxReplyLen(), uverbs.RemoteWrite)
	}
	k.reads, k.writes = k.offers[:reads], k.offers[reads:writes]
}

func (c *Requester) offerScratch(k *chunks, n int, access uverbs.Access) *offer {
	k.ours = true
	o := queue.Extend(&k.offers)
	o.memory, o.scratch, o.access = c.scratch.Alloc(n), true, access
	return o
}

func (c *Requester) offerBuffer(r *request, buffer []byte, access uverbs.Access) *offer {
	k := r.chunks
	if c.bounces(r, buffer) {
		o := c.offerScratch(k, len(buffer), access)
		o.original = buffer
		return o
	}
	k.lent = k.lent || len(buffer) > 0
	o := queue.Extend(&k.offers)
	o.memory, o.access = buffer, access
	return o
}

// gather fills the scratch buffer of a long call, and lists its pieces and the
// reduced items in turn as one chunk.
func (c *Requester) gather(r *request, f form) {
	call, h := r.call, &c.outgoing
	stream, items := r.chunks.reads[0], r.chunks.reads[1:]
	f.Append(call.AppendHeader(stream.memory[:0], r.xid), &call.Args)
	h.Type = wire.NoMessage
	done := 0
	addUpTo := func(end int) {
		if end > done {
			piece := wire.Segment{Key: stream.segment.Key, Len: uint32(end - done), Offset: stream.segment.Offset + uint64(done)}
			h.Reads, done = append(h.Reads, wire.ReadSegment{Segment: piece}), end
		}
	}
	for _, item := range items {
		addUpTo(call.HeaderLen() + f.Offset(&call.Args, item.item))
		h.Reads = append(h.Reads, wire.ReadSegment{Segment: item.segment})
		copy(item.bounce(), item.original)
	}
	addUpTo(len(stream.memory))
	c.events.Note(trace.LongCall, r.xid, 0, call.HeaderLen()+call.Args.Len(), nil)
}
