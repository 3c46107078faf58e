package rpcrdma

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/lifetime"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	pollBatch = 32
	// drainLimit bounds the wait for flushes that a sick device never delivers.
	drainLimit = 200 * time.Millisecond
)

// conn is one connection. Each side both makes calls and answers them; in the
// reverse direction all are inline. The endpoint's lock guards every field.
type conn struct {
	*endpoint
	link
	requester
	responder
	prober

	// ctx is given to handlers, and ends when err is set.
	ctx  context.Context
	stop context.CancelCauseFunc
	// err is why the connection ended. From then on, only its teardown touches
	// the link.
	err error
	// polled says that some goroutine has the role of polling the CQ.
	polled bool

	completions [pollBatch]uverbs.Completion
	header      wire.Header // of the message at hand
}

// begin makes an established connection its endpoint's current one.
func (c *conn) begin(owner context.Context) {
	c.ctx, c.stop = context.WithCancelCause(c.cm.Context())
	c.ctx = lifetime.With(c.ctx, owner)
	c.peer, c.device = c.cm.RemoteAddr(), c.cm.Device().Name()
	c.initRequester()
	c.probeTimer = stoppedTimer(c.probe)
	c.current, c.conns = c, append(c.conns, c)
	c.note(Connected, 0, 0, 0, nil)
}

// fail ends the connection, and leaves the teardown to its own goroutine.
func (c *conn) fail(cause error) {
	if c.err != nil {
		return
	}
	c.err, c.send.full = cause, true
	c.stop(cause)
	c.stepDown()
}

// stepDown stops the endpoint from sending new calls on this connection.
func (c *conn) stepDown() {
	if c.current == c {
		c.current = nil
	}
	c.leaveBudgetLine()
	c.cq.Wake()
}

// post rings the doorbell for all that has been added.
func (c *conn) post() {
	if c.err == nil {
		if err := c.flush(); err != nil {
			c.fail(err)
		}
	}
}

// canAdd tells whether one more request can join the batch.
func (c *conn) canAdd() bool {
	if c.send.length+c.staged() >= batchSize && !c.send.full {
		c.post()
	}
	return !c.send.full
}

// messageSpace returns room for one inline message, or nil for now.
func (c *conn) messageSpace() []byte {
	if !c.canAdd() {
		return nil
	}
	return c.send.space(c.sendLimit)
}

// pump starts whatever can start, and posts it.
func (c *conn) pump() {
	if c.send.full {
		c.post()
	}
	if c.active > 0 && c.err == nil {
		c.pumpExchanges()
	}
	c.returnLease()
	if c.queue.len() > 0 && c.current == c {
		c.issueCalls()
	}
	c.post()
	if !c.probing && c.waitsForPeer() && c.err == nil {
		c.startProbing()
	}
	if c.cancelling > 0 || c.retired || c.graceTimer != nil || c.clogged() {
		c.reviewCancellations()
	}
}

// wait waits for completions. Goroutines that the last ones made ready go first:
// they are queued on this processor, which is about to spin.
func (c *conn) wait(ctx context.Context) (int, error) {
	if c.readied {
		c.readied = false
		c.mu.Unlock()
		runtime.Gosched()
		c.mu.Lock()
	}
	return c.cq.Wait(ctx, c.completions[:])
}

// poll waits for completions and handles them. It returns only ctx's error.
func (c *conn) poll(ctx context.Context) error {
	n, err := c.wait(ctx)
	return c.handle(ctx, n, err)
}

func (c *conn) handle(ctx context.Context, n int, err error) error {
	for i := range c.completions[:n] {
		c.complete(&c.completions[i])
	}
	if err == nil || ctx.Err() != nil {
		return err
	}
	c.fail(err)
	return nil
}

func (c *conn) complete(completion *uverbs.Completion) {
	var ended *frwr.Region
	if c.pool != nil && (completion.Status != uverbs.Success || completion.ID&frwr.ReservedID != 0) {
		ended = c.keyEnded(completion)
	}
	switch {
	case completion.Status != uverbs.Success:
		if completion.ID&(receiveID|frwr.ReservedID) == receiveID {
			c.recv.take(completion.ID)
		}
		c.failed(completion)
	case completion.ID&frwr.ReservedID != 0:
		if ended != nil {
			c.revoked(ended.Tag.(*request), ended)
		}
	case completion.ID&receiveID != 0:
		if s := c.recv.take(completion.ID); s != nil {
			c.receive(s, completion)
		}
	default:
		if c.send.retire(completion.ID); c.inTransfer.len() > 0 && c.err == nil {
			c.endTransfers()
		}
	}
}

// keyEnded returns the region whose key a completion ended, if any.
func (c *conn) keyEnded(completion *uverbs.Completion) *frwr.Region {
	region, err := c.pool.Complete(completion)
	if err != nil && region == nil && completion.Status == uverbs.Success {
		c.fail(err)
	}
	return region
}

// errFlushed stands until a completion or the connection manager tells more.
var errFlushed = fmt.Errorf("%w by this side's device, which stopped the queue pair; check its link and the kernel log", rdmacm.ErrDisconnected)

func (c *conn) failed(completion *uverbs.Completion) {
	if completion.Status == uverbs.StatusFlushed {
		c.fail(errFlushed)
	} else if c.fail(completion.Err()); errors.Is(c.err, errFlushed) {
		c.err = completion.Err()
	}
}

// teardown runs once, on the connection's own goroutine, when err is set and
// nobody else polls. Nothing is reused and no call ends until the queues have
// drained and are destroyed: only then is every key surely dead.
func (c *conn) teardown(releaseDomain func() error) {
	c.polled = true
	c.probeTimer.Stop()
	if errors.Is(c.err, errFlushed) && c.cm.Context().Err() != nil {
		c.err = context.Cause(c.cm.Context())
	}
	c.mu.Unlock()
	_ = c.cm.Disconnect() // the peer also learns of the end when cm is closed
	c.stopQP()
	c.mu.Lock()
	c.drain()

	c.mu.Unlock()
	err := c.closeLink()
	c.mu.Lock()
	c.endRequests()
	c.endExchanges()

	c.mu.Unlock()
	err = errors.Join(err, releaseDomain(), c.cm.Close())
	c.mu.Lock()
	if err != nil {
		c.err = fmt.Errorf("%w; then closing failed: %w", c.err, err)
	}
	c.note(Disconnected, 0, 0, 0, c.err)
}

// drain takes the replies that arrived before the end, whose calls would
// otherwise have an unknown outcome.
func (c *conn) drain() {
	ctx, cancel := context.WithTimeout(context.Background(), drainLimit)
	defer cancel()
	for c.recv.outstanding() > 0 {
		n, err := c.cq.Wait(ctx, c.completions[:])
		if _ = c.handle(ctx, n, err); err != nil {
			return
		}
	}
}
