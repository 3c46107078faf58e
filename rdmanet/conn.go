package rdmanet

import (
	"context"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/polling"
	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmanet/internal/rsocket"
)

// lingerLimit bounds Close, for a peer that posts its receives very slowly.
const lingerLimit = 30 * time.Second

// Conn is a [net.Conn]. It is safe for concurrent use. Its errors are [*net.OpError]s, but
// for [io.EOF], which comes only after the peer's Close or CloseWrite. A connection that
// ends in any other way gives what has arrived, and then [syscall.ECONNRESET] with the cause.
type Conn struct {
	cm      *rdmacm.Conn
	domain  *frwr.Domain // its own, so that no other peer can use its keys
	list    []byte       // where the peer writes its targets
	onClose func()

	// mu guards all below. No goroutine holds it while it waits.
	mu   sync.Mutex
	pair queues.Pair
	role polling.Role
	flow rsocket.Flow

	queue            sendQueue
	in               receiver
	out              sender
	reading, writing direction
	closing          polling.Waiter

	// drained says that the pair has failed, and its last messages have been taken.
	drained bool
	// told says that a call has returned the loss of the connection.
	told bool
	// freed is closed when the device holds nothing of the connection, or freeErr says why it does.
	freed   chan struct{}
	freeErr error
}

// Read implements [net.Conn].
func (c *Conn) Read(p []byte) (n int, err error) {
	c.reading.turn.Lock()
	defer c.reading.turn.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.role.Visit()
	for {
		if err := c.refusal(&c.reading); err != nil {
			return 0, c.opError("read", err)
		}
		switch n = c.in.read(p); {
		case n > 0 || len(p) == 0:
			c.pump()
			return n, nil
		case c.flow.Peer != rsocket.Open:
			return 0, io.EOF
		case c.drained:
			return 0, c.opError("read", c.loss())
		}
		c.await(&c.reading)
	}
}

// Write implements [net.Conn]. What it has counted goes out with no further call, but a
// program that exits without Close may lose it.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.writing.turn.Lock()
	defer c.writing.turn.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.role.Visit()
	for {
		if c.out.peerIsBehind() {
			c.poll()
		}
		if err := c.writeRefusal(); err != nil {
			return n, c.opError("write", err)
		}
		taken := 0
		if c.pair.Err() == nil {
			taken = c.out.write(p[n:])
		}
		if n += taken; n == len(p) {
			return n, nil
		}
		if taken == 0 {
			c.await(&c.writing)
		}
	}
}

func (c *Conn) await(d *direction) {
	d.waiter.Reset()
	_ = c.role.Await(context.Background(), &d.waiter) // which never ends
}

// isClosed tells whether Close has been called.
func (c *Conn) isClosed() bool { return c.out.ending == rsocket.Disconnect }

func (c *Conn) refusal(d *direction) error {
	switch {
	case c.isClosed():
		return net.ErrClosed
	case d.expired:
		return os.ErrDeadlineExceeded
	}
	return nil
}

func (c *Conn) writeRefusal() error {
	switch err := c.refusal(&c.writing); {
	case err != nil:
		return err
	case c.out.ending == rsocket.Shutdown:
		return errShutDown
	case c.flow.Peer == rsocket.Closed:
		return errPeerClosed
	case c.drained:
		return c.loss()
	}
	return nil
}

func (c *Conn) loss() error {
	c.told = true
	return lost(c.pair.Err())
}

func (c *Conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// CloseWrite ends this side's stream: the peer reads what was written, and then [io.EOF].
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.isClosed():
		return c.opError("close", net.ErrClosed)
	case c.drained && c.flow.Peer != rsocket.Closed:
		return c.opError("close", c.loss())
	}
	c.out.end(rsocket.Shutdown)
	c.writing.notify()
	return nil
}

// Close ends the calls that wait, and returns once the peer's device has all that was
// written. That takes about a round trip, whether or not the peer reads. Its error tells of
// data that may not have arrived, unless another call has told of the loss.
func (c *Conn) Close() error {
	c.mu.Lock()
	if c.isClosed() {
		c.mu.Unlock()
		return c.opError("close", net.ErrClosed)
	}
	c.out.end(rsocket.Disconnect)
	for _, d := range []*direction{&c.reading, &c.writing} {
		d.setDeadline(time.Time{})
		d.notify()
	}
	err := c.linger()
	c.mu.Unlock()
	c.reset()
	if err == nil {
		err = c.freeErr
	}
	return c.opError("close", err)
}

func (c *Conn) linger() error {
	ctx, cancel := context.WithTimeout(context.Background(), lingerLimit)
	defer cancel()
	for !c.out.finished() && !c.drained {
		c.closing.Reset()
		if c.role.Await(ctx, &c.closing) != nil {
			c.pair.Fail(os.ErrDeadlineExceeded)
			break
		}
	}
	if c.out.delivered() || c.flow.Peer == rsocket.Closed || c.told {
		return nil
	}
	return c.loss()
}

// reset ends the connection with no word of an orderly end.
func (c *Conn) reset() {
	c.mu.Lock()
	c.pair.Fail(net.ErrClosed)
	c.mu.Unlock()
	<-c.freed
	if c.onClose != nil {
		c.onClose()
	}
}

// LocalAddr returns a [*net.TCPAddr], since programs look for one. The port is RDMA's.
func (c *Conn) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.cm.LocalAddr()) }

// RemoteAddr is LocalAddr for the peer.
func (c *Conn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.cm.RemoteAddr()) }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadline(t, &c.reading, &c.writing) }

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(t, &c.reading) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, &c.writing) }

func (c *Conn) setDeadline(t time.Time, directions ...*direction) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isClosed() {
		return c.opError("set", net.ErrClosed)
	}
	for _, d := range directions {
		d.setDeadline(t)
	}
	return nil
}
