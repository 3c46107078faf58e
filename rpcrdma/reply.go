package rpcrdma

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/uverbs"
)

// planReply decides how a handler's reply travels, and turns x.header into its
// header. Nothing is written until all of it is known to fit. It needs no lock.
func (x *exchange) planReply() {
	if x.planned {
		return
	}
	x.planned = true
	h := &x.header
	if !x.relayed {
		x.rpcHeader = x.reply.AppendHeader(x.rpcHeader[:0], h.XID)
	}
	x.reduction = reduction{}
	if x.refusal != nil || !h.HasChunks() && wire.MinLen+len(x.rpcHeader)+x.reply.Len() <= x.conn.sendLimit {
		return
	}
	if x.refusal = x.planChunks(); x.refusal != nil {
		x.moves = x.moves[:0]
	}
}

func (x *exchange) planChunks() error {
	h, c, items := &x.header, x.conn, x.reply.Items()
	if size := len(x.rpcHeader) + x.reply.Len(); c.server != nil && size > c.server.config.MaxMessage {
		return fmt.Errorf("%w: the reply has %d bytes, and MaxMessage is %d", oncrpc.ErrTooLarge, size, c.server.config.MaxMessage)
	}
	h.Type, h.Reads = wire.Message, h.Reads[:0]
	for i, chunk := range h.Writes {
		// A chunk with no segment asks for its item inline (RFC 8166, section 4.3.2.3).
		var data []byte
		if i < len(items) && len(chunk) > 0 {
			data = items[i].Data
			x.reduction.items |= 1 << i
		}
		if err := x.fill(chunk, data); err != nil {
			return err
		}
	}
	size := len(x.rpcHeader) + x.reduction.len(&x.reply.Encoder)
	if h.Len()+size <= c.sendLimit {
		return x.fill(h.Reply, nil)
	}
	if h.Len() > c.sendLimit || h.Reply.Size() < int64(size) {
		return fmt.Errorf("%w: the reply has %d bytes, and the call left room for %d",
			oncrpc.ErrTooLarge, size, max(h.Reply.Size(), int64(c.sendLimit-h.Len())))
	}
	h.Type = wire.NoMessage
	if x.relayed && x.reply.Len() == 0 {
		return x.fill(h.Reply, x.rpcHeader)
	}
	return x.fill(h.Reply, x.appendReply(x.allocate(size)[:0]))
}

func (x *exchange) appendReply(dst []byte) []byte {
	return x.reduction.append(append(dst, x.rpcHeader...), &x.reply.Encoder)
}

// fill plans to write data into a chunk, and sets each segment to the length
// that it gets. The padding goes nowhere (RFC 8166, section 3.4.6.2).
func (x *exchange) fill(chunk wire.Chunk, data []byte) error {
	if room := chunk.Size(); int64(len(data)) > room {
		return fmt.Errorf("%w: a result has %d bytes, and its chunk %d", oncrpc.ErrTooLarge, len(data), room)
	}
	for i := range chunk {
		s := &chunk[i]
		if s.Len = uint32(min(int64(s.Len), int64(len(data)))); s.Len > 0 {
			m := extend(&x.moves)
			m.local, m.key, m.offset = data[:s.Len], s.Key, s.Offset
			data = data[s.Len:]
		}
	}
	return nil
}

// sendReply adds an exchange's writes and then its Send, and tells whether all
// are in the send queue.
func (c *conn) sendReply(x *exchange) bool {
	if x.refusal == errNoReply {
		c.release(x)
		return true
	}
	if len(x.moves) > 0 && !c.addMoves(x, uverbs.OpWrite) {
		return false
	}
	message := c.messageSpace()
	if message == nil {
		return false
	}
	h, op := &x.header, uverbs.OpSend
	if x.refusal != nil {
		message = c.appendError(message, x)
	} else {
		h.Version, h.Credits = wire.Version, uint32(c.grant)
		if h.HasChunks() {
			message = h.Append(message)
			c.noteWrites(h)
		} else {
			message = wire.AppendPlain(message, h.XID, h.Credits)
		}
		if h.Type == wire.Message {
			message = x.appendReply(message)
		}
		if x.key != 0 {
			op = uverbs.OpSendInvalidate
			c.note(RemoteInvalidated, h.XID, x.key, 0, nil)
		}
		c.note(ReplySent, h.XID, 0, len(message), nil)
	}
	// Only now, since the results may have referred to the arguments.
	c.recv.repost(x.slot)
	c.send.addRing(op, message, false).RKey = x.key
	if len(x.moves) > 0 {
		c.releaseOnceSent(x)
	} else {
		c.release(x)
	}
	return true
}

func (c *conn) noteWrites(h *wire.Header) {
	for _, chunk := range h.Writes {
		if size := chunk.Size(); size > 0 {
			c.note(WriteChunk, h.XID, 0, int(size), nil)
		}
	}
	if h.Type == wire.NoMessage {
		c.note(ReplyChunk, h.XID, 0, int(h.Reply.Size()), nil)
	}
}

func (c *conn) appendError(dst []byte, x *exchange) []byte {
	h := wire.Header{XID: x.header.XID, Version: wire.Version, Credits: uint32(c.grant), Type: wire.Error, Code: wire.ErrChunk}
	if errors.Is(x.refusal, wire.ErrVersion) {
		h.Version, h.Code, h.Low, h.High = x.header.Version, wire.ErrVers, wire.Version, wire.Version
	}
	c.note(ErrorSent, h.XID, 0, 0, x.refusal)
	return h.Append(dst)
}
