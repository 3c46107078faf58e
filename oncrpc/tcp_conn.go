package oncrpc

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/lifetime"
	"github.com/verbena-rdma/verbena/internal/transport/quota"
)

// tcpLimits bounds what a peer can take. A time of zero means no limit.
type tcpLimits struct {
	message, calls int
	stall, idle    time.Duration
	replies        *quota.Pool
}

// tcpConn is one connection, of a client or a server: either side can call
// and answer. It is the [Peer] of the calls that it receives.
type tcpConn struct {
	socket  net.Conn
	remote  netip.AddrPort
	limits  tcpLimits
	calls   *tcpCalls
	inbox   *tcpInbox // nil if calls from the peer are dropped
	ctx     context.Context
	end     context.CancelCauseFunc
	writing sync.Mutex
}

// newTCPConn makes a connection that ends at the latest with owner, the context of
// its server or client.
func newTCPConn(owner context.Context, socket net.Conn, limits tcpLimits, calls *tcpCalls, handler Handler) *tcpConn {
	c := &tcpConn{socket: socket, limits: limits, calls: calls}
	c.ctx, c.end = context.WithCancelCause(owner)
	c.ctx = lifetime.With(c.ctx, owner)
	if address, ok := socket.RemoteAddr().(*net.TCPAddr); ok {
		remote := address.AddrPort()
		c.remote = netip.AddrPortFrom(remote.Addr().Unmap(), remote.Port())
	}
	if handler != nil {
		c.inbox = &tcpInbox{conn: c, handler: handler, replies: replyAccount{Account: limits.replies.Open(nil)}, released: newSignal()}
	}
	return c
}

func (c *tcpConn) RemoteAddr() netip.AddrPort { return c.remote }

func (c *tcpConn) Call(ctx context.Context, call *Call) error { return c.calls.call(ctx, call) }

// run carries messages until the connection ends, closes it and says why.
// Handlers may still be running.
func (c *tcpConn) run() error {
	var helpers sync.WaitGroup
	helpers.Go(c.sendCalls)
	helpers.Go(func() {
		<-c.ctx.Done()
		_ = c.socket.Close()
	})
	c.end(c.receive())
	helpers.Wait()
	return fmt.Errorf("the connection to %v ended: %w", c.remote, context.Cause(c.ctx))
}

func (c *tcpConn) sendCalls() {
	var batch []byte
	for c.ctx.Err() == nil {
		batch = c.calls.appendQueued(batch[:0])
		if len(batch) > 0 {
			c.send(net.Buffers{batch})
			continue
		}
		select {
		case <-c.calls.queued:
		case <-c.ctx.Done():
		}
	}
}

// send writes whole records, or ends the connection.
func (c *tcpConn) send(parts net.Buffers) {
	c.writing.Lock()
	defer c.writing.Unlock()
	limitTime(c.socket.SetWriteDeadline, c.limits.stall)
	if _, err := parts.WriteTo(c.socket); err != nil {
		c.end(err)
	}
}

func (c *tcpConn) receive() error {
	reader := bufio.NewReaderSize(c.socket, 16<<10)
	for timeout := c.limits.stall; ; timeout = c.limits.idle {
		limitTime(c.socket.SetReadDeadline, timeout)
		_, err := reader.Peek(1)
		if errors.Is(err, os.ErrDeadlineExceeded) && (c.inbox.busy() || c.calls.outstanding() > 0) {
			continue
		}
		if err != nil {
			return err
		}
		limitTime(c.socket.SetReadDeadline, c.limits.stall)
		if err := c.receiveOne(reader); err != nil {
			return err
		}
	}
}

func (c *tcpConn) receiveOne(reader *bufio.Reader) (err error) {
	m := newTCPMessage()
	m.record, err = readRecord(reader, m.record, c.limits.message)
	switch xid, direction := Peek(m.record); {
	case direction == ReplyMessage && (err == nil || errors.Is(err, ErrTooLarge)):
		// Sent again, the call would only get the same oversized reply.
		c.calls.answer(xid, m.record, err)
	case err != nil:
	case direction == NotRPC:
		err = errors.New("the peer does not speak ONC RPC")
	case c.inbox != nil:
		c.inbox.add(m)
		return nil
	}
	m.free()
	return err
}

func limitTime(set func(time.Time) error, limit time.Duration) {
	if limit > 0 {
		_ = set(time.Now().Add(limit)) // it fails only where the next read or write will
	}
}
