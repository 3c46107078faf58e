package responder

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/queue"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/reduce"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
	"github.com/verbena-rdma/verbena/uverbs"
)

// planReply follows the handler. It needs no lock, and does nothing a second time.
func (x *Exchange) planReply() {
	if x.planned {
		return
	}
	if x.responder.config.Raw == nil {
		x.SetHeadFromReply()
	}
	x.plan()
}

// plan decides how a reply travels, and turns x.header into its header. Nothing is
// written until all of it is known to fit.
func (x *Exchange) plan() {
	x.planned, x.reduction, x.header.Type = true, reduce.Reduction{}, wire.Message
	if x.refusal != nil || !x.header.HasChunks() && wire.MinLen+len(x.head)+x.reply.Len() <= x.responder.link.SendLimit() || x.head == nil {
		return
	}
	x.refusal = x.planChunks()
	if x.refusal != nil {
		x.moves, x.placed = x.moves[:0], 0
	}
}

func (x *Exchange) planChunks() error {
	h, items := &x.header, x.reply.Items()
	sendLimit, maxMessage := x.responder.link.SendLimit(), x.responder.config.MaxMessage
	if size := len(x.head) + x.reply.Len(); size > maxMessage {
		return fmt.Errorf("%w: the reply has %d bytes, and MaxMessage is %d", oncrpc.ErrTooLarge, size, maxMessage)
	}
	h.Reads = h.Reads[:0]
	for i, chunk := range h.Writes {
		// A chunk with no segment asks for its item inline (RFC 8166, section 4.3.2.3).
		var data []byte
		if i < len(items) && len(chunk) > 0 {
			data = items[i].Data
			x.reduction.Add(i)
		}
		if err := x.fill(chunk, data); err != nil {
			return err
		}
	}
	size := len(x.head) + x.reduction.Len(&x.reply.Encoder)
	if h.Len()+size <= sendLimit {
		for i := range h.Reply {
			h.Reply[i].Len = 0
		}
		return nil
	}
	if h.Len() > sendLimit || h.Reply.Size() < int64(size) {
		return fmt.Errorf("%w: the reply has %d bytes, and the call left room for %d",
			oncrpc.ErrTooLarge, size, max(h.Reply.Size(), int64(sendLimit-h.Len())))
	}
	h.Type = wire.NoMessage
	if x.reply.Len() == 0 {
		return x.fill(h.Reply, x.head)
	}
	return x.fill(h.Reply, x.appendReply(x.Alloc(size)[:0]))
}

func (x *Exchange) appendReply(dst []byte) []byte {
	return x.reduction.Append(append(dst, x.head...), &x.reply.Encoder)
}

// fill plans to write data into a chunk, and sets each segment to the length
// that it gets. The padding goes nowhere (RFC 8166, section 3.4.6.2).
func (x *Exchange) fill(chunk wire.Chunk, data []byte) error {
	if room := chunk.Size(); int64(len(data)) > room {
		return fmt.Errorf("%w: a result has %d bytes, and its chunk %d", oncrpc.ErrTooLarge, len(data), room)
	}
	x.placed += len(data)
	for i := range chunk {
		s := &chunk[i]
		s.Len = uint32(min(int64(s.Len), int64(len(data))))
		if s.Len > 0 {
			m := queue.Extend(&x.moves)
			m.local, m.key, m.offset = data[:s.Len], s.Key, s.Offset
			data = data[s.Len:]
		}
	}
	return nil
}

// maxReplyHeader is the longest RPC header of a reply, with its verifier.
const maxReplyHeader = 432

// sendPlainReply sends a small reply that fills no chunk and ends no key, if there is room now.
// Most are of that kind, and need no plan.
func (r *Responder) sendPlainReply(x *Exchange) bool {
	if r.config.Raw != nil || x.key != 0 || r.replying.Len() > 0 || wire.MinLen+maxReplyHeader+x.reply.Len() > r.link.SendLimit() {
		return false
	}
	message := r.link.MessageSpace()
	if message == nil {
		return false
	}
	message = x.reply.AppendTo(x.reply.AppendHeader(wire.BeginPlain(message, x.xid, r.grant.offered()), x.xid))
	r.events.Note(trace.ReplySent, x.xid, 0, len(message), nil)
	r.events.AddSent(len(message))
	r.link.AddRing(uverbs.OpSend, message, false)
	r.release(x)
	return true
}

// sendReply adds an exchange's writes and then its Send, and tells whether all
// are in the send queue.
func (r *Responder) sendReply(x *Exchange) bool {
	if x.head == nil && x.refusal == nil {
		r.release(x)
		return true
	}
	if len(x.moves) > 0 && !r.mover.addMoves(x, uverbs.OpWrite) {
		return false
	}
	message := r.link.MessageSpace()
	if message == nil {
		return false
	}
	op := uverbs.OpSend
	if x.refusal != nil {
		message = r.appendError(message, x)
	} else {
		message = r.appendMessage(message, x)
		if x.key != 0 {
			op = uverbs.OpSendInvalidate
			r.events.Note(trace.RemoteInvalidated, x.xid, x.key, 0, nil)
		}
		r.events.Note(trace.ReplySent, x.xid, 0, len(message), nil)
	}
	r.events.AddSent(len(message) + x.placed)
	r.link.AddRing(op, message, false).RKey = x.key
	if len(x.moves) == 0 {
		r.release(x)
		return true
	}
	// The credit is back with this reply, and the writes have copied what lay in the slot.
	r.link.Repost(x.slot)
	x.slot = nil
	x.enter(sending)
	r.mover.endsReply(x)
	return true
}

func (r *Responder) appendMessage(dst []byte, x *Exchange) []byte {
	h := &x.header
	if !h.HasChunks() {
		return x.appendReply(wire.BeginPlain(dst, x.xid, r.grant.offered()))
	}
	h.Version, h.Credits = wire.Version, r.grant.offered()
	dst = h.Append(dst)
	for _, chunk := range h.Writes {
		if size := chunk.Size(); size > 0 {
			r.events.Note(trace.WriteChunk, x.xid, 0, int(size), nil)
		}
	}
	if h.Type == wire.NoMessage {
		r.events.Note(trace.ReplyChunk, x.xid, 0, int(h.Reply.Size()), nil)
		return dst
	}
	return x.appendReply(dst)
}

func (r *Responder) appendError(dst []byte, x *Exchange) []byte {
	h := wire.Header{XID: x.xid, Version: wire.Version, Credits: r.grant.offered(), Type: wire.Error, Code: wire.ErrChunk}
	if errors.Is(x.refusal, wire.ErrVersion) {
		h.Version, h.Code, h.Low, h.High = x.header.Version, wire.ErrVers, wire.Version, wire.Version
	}
	r.events.Note(trace.ErrorSent, x.xid, 0, 0, x.refusal)
	return h.Append(dst)
}
