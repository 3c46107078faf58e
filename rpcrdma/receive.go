package rpcrdma

import (
	"errors"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/uverbs"
)

// receive sorts a message by direction before it looks at the XID, since each
// direction has its own (RFC 8167, section 2.4).
func (c *conn) receive(s *slot, completion *uverbs.Completion) {
	var ended *frwr.Region
	if completion.Flags&uverbs.WithInvalidate != 0 && c.pool != nil {
		ended = c.keyEnded(completion)
	}
	h, message := &c.header, s.buffer[:min(int(completion.Len), len(s.buffer))]
	payload, err := h.Parse(message)
	direction := oncrpc.NotRPC
	if err == nil {
		direction, err = c.direction(payload)
	}
	var answered *request
	switch {
	case direction == oncrpc.ReplyMessage:
		if answered = c.answerable(h.XID); answered == nil {
			err = errUnknownXID
		}
	case c.err != nil:
	case direction == oncrpc.CallMessage && c.handler == nil:
		err = errNoCallbacks
	case direction == oncrpc.CallMessage, c.server != nil && deservesError(h, err):
		c.accept(s, payload, err)
		s, err = nil, nil
	}
	if ended != nil && ended.Tag != answered {
		c.fail(violation("a message with XID %#x invalidated key %#x of another call", h.XID, completion.Imm))
	}
	if answered != nil {
		c.answer(answered, payload, ended)
	} else if err != nil {
		c.note(Dropped, h.XID, 0, len(message), err)
	}
	if s != nil {
		c.recv.repost(s)
	}
}

var (
	errUnknownXID  = errors.New("no call in flight has this XID")
	errNoCallbacks = errors.New("the client takes no calls")
	errNoRPC       = errors.New("the transport header is followed by no RPC message with its XID")
)

func (c *conn) direction(payload []byte) (oncrpc.Direction, error) {
	h := &c.header
	if h.Type == wire.Message {
		if xid, direction := oncrpc.Peek(payload); xid == h.XID && direction != oncrpc.NotRPC {
			return direction, nil
		}
		return oncrpc.NotRPC, errNoRPC
	}
	// Only a call has a Read list, and only a client gets a long reply.
	if h.Type == wire.NoMessage && (c.server != nil || len(h.Reads) > 0) {
		return oncrpc.CallMessage, nil
	}
	return oncrpc.ReplyMessage, nil
}

// deservesError tells whether a server answers a bad message with RDMA_ERROR,
// or discards it (RFC 8166, sections 4.2.4, 4.5 and 4.6.2).
func deservesError(h *wire.Header, err error) bool {
	return errors.Is(err, wire.ErrVersion) || !errors.Is(err, wire.ErrShort) && h.Type != wire.Error && h.Type != wire.Done
}
