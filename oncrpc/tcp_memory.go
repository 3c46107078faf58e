package oncrpc

import "sync"

const (
	defaultMaxBuffered = 512 << 20
	// connectionShare is the part of MaxBuffered that one connection may use.
	connectionShare = 8
	// uncountedReply is what a reply holds for free, so that small calls never
	// wait for another client's slow reading. MaxCalls bounds their sum.
	uncountedReply = 4 << 10
)

// replyMemory bounds the replies that a server is building or has yet to send.
type replyMemory struct {
	mu    sync.Mutex
	freed sync.Cond
	all   replyAccount
}

func newReplyMemory(limit int64) *replyMemory {
	m := &replyMemory{all: replyAccount{limit: limit}}
	m.freed.L = &m.mu
	return m
}

// replyAccount is the use of a server or of one connection.
type replyAccount struct {
	used, limit int64
	unsent      int // replies that are complete
	// beyond is the one reply that may pass the limit. Without it, handlers that each
	// hold a buffer and want another would wait for each other.
	beyond *replyCharge
}

func (m *replyMemory) newAccount() *replyAccount {
	return &replyAccount{limit: m.all.limit / connectionShare}
}

func (a *replyAccount) admits(c *replyCharge, n int64) bool {
	return a.used+n <= a.limit || a.beyond == nil || a.beyond == c
}

// replyCharge is what one reply counts for.
type replyCharge struct {
	memory     *replyMemory
	connection *replyAccount
	asked      int64 // of Reply.Buffer
	counted    int64
	complete   bool
}

func (c *replyCharge) accounts() [2]*replyAccount {
	return [...]*replyAccount{c.connection, &c.memory.all}
}

// awaitTurn holds a call back while its client leaves too much unread. Only that
// bounds the replies whose memory does not come from allocate.
func (c *replyCharge) awaitTurn() {
	m, own := c.memory, c.connection
	m.mu.Lock()
	defer m.mu.Unlock()
	for own.unsent > 0 && (own.used > own.limit || m.all.used > m.all.limit) {
		m.freed.Wait()
	}
}

// allocate waits for room, also if the connection has ended: all of its handlers
// would otherwise allocate at once. StallTimeout frees the replies ahead.
func (c *replyCharge) allocate(n int) []byte {
	if c.asked += int64(n); c.asked > uncountedReply {
		m, more := c.memory, c.asked-c.counted
		m.mu.Lock()
		for m.all.beyond != c && (!c.connection.admits(c, more) || !m.all.admits(c, more)) {
			m.freed.Wait()
		}
		c.add(more)
		m.mu.Unlock()
	}
	return make([]byte, n)
}

func (c *replyCharge) add(n int64) {
	c.counted += n
	for _, a := range c.accounts() {
		if a.used += n; a.used > a.limit && a.beyond == nil {
			a.beyond = c
		}
	}
}

// finish counts a complete reply, wherever its memory came from.
func (c *replyCharge) finish(size int) {
	if size <= uncountedReply && c.counted == 0 {
		return
	}
	c.memory.mu.Lock()
	defer c.memory.mu.Unlock()
	c.add(max(int64(size)-c.counted, 0))
	c.complete = true
	c.connection.unsent++
}

// release follows the sending or the loss of the reply.
func (c *replyCharge) release() {
	if c.complete {
		c.memory.mu.Lock()
		defer c.memory.mu.Unlock()
		c.connection.unsent--
		for _, a := range c.accounts() {
			if a.used -= c.counted; a.beyond == c {
				a.beyond = nil
			}
		}
		c.memory.freed.Broadcast()
	}
}
