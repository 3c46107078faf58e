package rdmanet

import (
	"fmt"

	"github.com/verbena-rdma/verbena/rdmanet/internal/rsocket"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// A receive's ID is receiveID and its number.
	receiveID = 1 << 63
	// Receives are posted again this many at a time.
	repostBatch = 16
	// As many more are for the messages that take no credit.
	recvDepth = rsocket.Credits + 2*repostBatch
)

// receiver takes the peer's messages, and keeps it supplied with credits and targets.
type receiver struct {
	queue  *sendQueue
	flow   *rsocket.Flow
	buffer buffer

	posted, completed uint64 // receives
	// broken says that a message was bad or lost, so no later one may count.
	broken bool

	requests [repostBatch]uverbs.RecvWR
	entry    [rsocket.EntrySize]byte
}

func (r *receiver) outstanding() int { return int(r.posted - r.completed) }

// repost needs no memory, since a message brings only its immediate data to a receive. It never
// fills the queue, where a repeated completion would name the newest receive.
func (r *receiver) repost() error {
	for r.outstanding()+repostBatch < recvDepth {
		for i := range r.requests {
			r.requests[i].ID = receiveID | (r.posted + uint64(i))
		}
		n, err := r.queue.pair.QP.PostRecv(r.requests[:])
		if r.posted += uint64(n); err != nil {
			return err
		}
	}
	return nil
}

func (r *receiver) complete(c *uverbs.Completion) {
	number := c.ID &^ receiveID
	if number < r.completed {
		return // a repeated completion must not count its bytes twice
	}
	var err error
	switch {
	case c.Status != uverbs.Success:
		r.broken = true
	case r.broken:
	case number > r.completed:
		err = fmt.Errorf("the device skipped %d completions", number-r.completed)
	case c.Op != uverbs.OpRecvWriteImm:
		err = fmt.Errorf("%w: it used a Send, as on iWARP", ErrProtocol)
	default:
		err = r.flow.Receive(rsocket.Message(c.Imm), c.Len)
	}
	if r.completed = number + 1; err != nil {
		r.broken = true
		r.queue.pair.Fail(err)
	}
}

// unread returns the next bytes of the stream, if there are any.
func (r *receiver) unread() []byte {
	i, from, to := r.flow.In.Unread()
	if from == to {
		return nil
	}
	return r.buffer.halves[i].memory[from:to]
}

func (r *receiver) read(p []byte) int {
	n := copy(p, r.unread())
	if n > 0 {
		r.flow.In.Consume(n)
	}
	return n
}

func (h *half) target() rsocket.Target {
	sge := h.mr.SGE(h.memory)
	return rsocket.Target{Addr: sge.Addr, Key: h.mr.RKey(), Len: sge.Len}
}

// pump posts receives, and then offers what has become free.
func (r *receiver) pump() {
	if err := r.repost(); err != nil {
		r.queue.pair.Fail(err)
	}
	for in := &r.flow.In; r.flow.Peer == rsocket.Open && r.queue.fitsControl() && r.queue.pair.Err() == nil; {
		if i, ok := in.Vacant(); ok {
			r.queue.write(in.Offer(r.buffer.renew(i).target(), &r.entry), r.entry[:], nil, false)
		} else if in.GrantIsDue() {
			r.queue.write(in.Grant(), nil, nil, false)
		} else {
			return
		}
	}
}
