package oncrpc

import (
	"net"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/recordmark"
)

const (
	// messageOverhead is what a waiting call counts for beyond its bytes.
	messageOverhead = 1 << 10
	// linger is how long a peer gets to read its last replies. Closing a socket
	// with unread bytes resets it, which can destroy them.
	linger = time.Second
)

// tcpMessage is a received record and, for a call, the memory to answer it.
type tcpMessage struct {
	record  []byte
	request Request
	reply   Reply
	charge  replyCharge
	header  []byte
	parts   net.Buffers
}

var tcpMessages = sync.Pool{New: func() any {
	m := new(tcpMessage)
	m.reply.Allocate = m.charge.allocate
	return m
}}

func newTCPMessage() *tcpMessage {
	m, _ := tcpMessages.Get().(*tcpMessage)
	return m
}

func (m *tcpMessage) free() {
	m.request, m.charge = Request{}, replyCharge{}
	m.reply.Reset()
	clear(m.parts)
	tcpMessages.Put(m)
}

func (m *tcpMessage) cost() int { return len(m.record) + messageOverhead }

// replyRecord returns the reply's record in pieces, with no copy of its items.
func (m *tcpMessage) replyRecord() net.Buffers {
	m.header = m.reply.AppendHeader(recordmark.Append(m.header[:0], 0), m.request.XID)
	recordmark.Append(m.header[:0], len(m.header)-recordmark.Len+m.reply.Len())
	m.parts = append(m.parts[:0], m.header)
	results, done := m.reply.Bytes(), 0
	for _, item := range m.reply.Items() {
		m.parts = append(m.parts, results[done:item.Offset], item.Data, Padding(len(item.Data)))
		done = item.Offset
	}
	m.parts = append(m.parts, results[done:])
	return m.parts
}

// tcpInbox runs the calls that a connection receives. Calls beyond the limit
// wait here and not in the socket, where they would hide the replies to the
// running handlers' own calls.
type tcpInbox struct {
	conn     *tcpConn
	handler  Handler
	replies  replyAccount
	released signal // held has shrunk
	workers  sync.WaitGroup

	mu       sync.Mutex
	waiting  []*tcpMessage
	running  int
	held     int // the cost of the running and waiting calls
	draining bool
}

// add takes a call, and returns when there is room for another.
func (in *tcpInbox) add(m *tcpMessage) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.draining {
		m.free()
		return
	}
	in.held += m.cost()
	if in.running < in.conn.limits.calls {
		in.running++
		in.workers.Go(func() { in.work(m) })
	} else {
		in.waiting = append(in.waiting, m)
	}
	for in.held > in.conn.limits.message+in.conn.limits.calls*messageOverhead && in.conn.ctx.Err() == nil {
		in.mu.Unlock()
		select {
		case <-in.released:
		case <-in.conn.ctx.Done():
		}
		in.mu.Lock()
	}
}

// work answers one call, and hands its place to the next. That happens in a
// deferred call, since a handler may end its goroutine.
func (in *tcpInbox) work(m *tcpMessage) {
	defer in.finish(m)
	m.charge = replyCharge{account: &in.replies}
	m.charge.awaitTurn()
	m.request.Parse(m.record)
	m.request.Peer = in.conn
	Serve(in.conn.ctx, in.handler, &m.request, &m.reply)
}

func (in *tcpInbox) finish(m *tcpMessage) {
	if m.reply.Len() > in.conn.limits.message {
		logFailure(&m.request, ErrTooLarge)
		m.reply.fail(ErrSystem)
	}
	m.charge.finish(m.reply.Len())
	if in.conn.ctx.Err() == nil {
		in.conn.send(m.replyRecord())
	}
	m.charge.release()
	m.reply.Finish()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.held -= m.cost()
	m.free()
	in.released.raise()
	if len(in.waiting) > 0 && in.conn.ctx.Err() == nil {
		next := in.waiting[0]
		in.waiting[0], in.waiting = nil, in.waiting[1:]
		in.workers.Go(func() { in.work(next) })
		return
	}
	in.running--
	in.hangUpIfDrained()
}

func (in *tcpInbox) busy() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.running > 0
}

// drain takes no more calls, and ends the connection after the last reply.
func (in *tcpInbox) drain() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.draining = true
	in.hangUpIfDrained()
}

func (in *tcpInbox) hangUpIfDrained() {
	if !in.draining || in.running > 0 {
		return
	}
	end := func() { in.conn.end(ErrServerClosed) }
	if socket, ok := in.conn.socket.(interface{ CloseWrite() error }); ok && socket.CloseWrite() == nil {
		time.AfterFunc(linger, end)
	} else {
		end()
	}
}
