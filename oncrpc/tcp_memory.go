package oncrpc

import (
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/transport/quota"
)

const (
	defaultMaxBuffered = 512 << 20
	// connectionShare is the part of MaxBuffered that one connection may use.
	connectionShare = 8
	// uncountedReply is what a reply holds for free, so that small calls never
	// wait for another client's slow reading. MaxCalls bounds their sum.
	uncountedReply = 4 << 10
)

func newReplyMemory(limit int64) *quota.Pool { return quota.NewPool(limit, limit/connectionShare) }

// replyAccount bounds the replies that a connection is building or has yet to send.
type replyAccount struct {
	*quota.Account
	unsent atomic.Int32 // those that are complete, and counted
}

// replyCharge is what one reply counts for.
type replyCharge struct {
	account *replyAccount
	charge  quota.Charge
	asked   int64 // of Reply.Buffer
}

// awaitTurn holds a call back while its client leaves too much unread. Only that
// bounds the replies whose memory does not come from allocate.
func (c *replyCharge) awaitTurn() {
	if a := c.account; a.unsent.Load() > 0 {
		a.WaitWhileOver(func() bool { return a.unsent.Load() > 0 })
	}
}

// allocate waits for room, also if the connection has ended: all of its handlers
// would otherwise allocate at once. StallTimeout frees the replies ahead.
func (c *replyCharge) allocate(n int) []byte {
	c.asked += int64(n)
	if c.asked > uncountedReply {
		c.account.Wait(&c.charge, c.asked-c.charge.Size())
	}
	return make([]byte, n)
}

// finish counts a complete reply, wherever its memory came from.
func (c *replyCharge) finish(size int) {
	if size > uncountedReply {
		c.account.Force(&c.charge, max(int64(size)-c.charge.Size(), 0))
	}
	if c.charge.Size() > 0 {
		c.account.unsent.Add(1)
	}
}

// release follows the sending or the loss of the reply.
func (c *replyCharge) release() {
	if c.charge.Size() > 0 {
		c.account.unsent.Add(-1)
		c.account.Release(&c.charge)
	}
}
