// Package queues is what every kind of connection does with its queue pair and its
// completion queue: make them, wait on them, find a dead peer, and end them in order.
package queues

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	pollBatch = 32
	// drainLimit bounds the wait for flushes that a sick device never delivers.
	drainLimit = 200 * time.Millisecond
)

// errFlushed stands until a completion or the connection manager tells more.
var errFlushed = fmt.Errorf("%w by this side's device, which stopped the queue pair; check its link and the kernel log", rdmacm.ErrDisconnected)

// Pair has one owner: whoever holds its lock. It works from Begin until Fail. Then only its
// teardown touches it, on one goroutine: Stop, Drain and Close.
type Pair struct {
	QP *uverbs.QP

	cq     *uverbs.CQ
	cm     *rdmacm.Conn
	lock   *sync.Mutex
	prober prober

	ctx    context.Context
	stop   context.CancelCauseFunc
	err    error
	failed func()

	completions [pollBatch]uverbs.Completion
}

// Config is what a pair is opened with.
type Config struct {
	Lock                            *sync.Mutex
	Polling                         uverbs.Polling
	SendDepth, RecvDepth, MaxInline int
}

// Open makes the queues. After an error too, the pair must be closed.
func (p *Pair) Open(cm *rdmacm.Conn, pd *uverbs.PD, config Config) (err error) {
	p.cm, p.lock = cm, config.Lock
	// A failure flushes every request, and a device may round the send queue up.
	p.cq, err = cm.Device().CreateCQ(uverbs.CQConfig{Depth: 2*config.SendDepth + config.RecvDepth, Polling: config.Polling, Locker: config.Lock})
	if err == nil {
		p.QP, err = cm.CreateQP(pd, uverbs.QPConfig{SendCQ: p.cq, SendDepth: config.SendDepth, RecvDepth: config.RecvDepth, MaxInline: config.MaxInline})
	}
	return err
}

// Begin follows the handshake. failed is called at the first Fail.
func (p *Pair) Begin(failed func(), probing Probing) {
	p.ctx, p.stop = context.WithCancelCause(p.cm.Context())
	p.failed = failed
	p.prober = prober{Probing: probing, pair: p, timer: StoppedTimer(p.prober.tick)}
}

// Context ends with Fail, or when the connection manager reports the end.
func (p *Pair) Context() context.Context { return p.ctx }

// Err returns why the pair has failed, or nil.
func (p *Pair) Err() error { return p.err }

// Fail ends the pair, and leaves the teardown to its connection's goroutine.
func (p *Pair) Fail(cause error) {
	if p.err != nil {
		return
	}
	p.err = cause
	p.stop(cause)
	p.failed()
	p.cq.Wake()
}

// FailAt is Fail for a completion that is no success.
func (p *Pair) FailAt(c *uverbs.Completion) {
	cause := errFlushed
	if c.Status != uverbs.StatusFlushed {
		cause = c.Err()
	}
	p.Fail(cause)
	if p.err == errFlushed {
		p.err = cause
	}
}

// Wake ends a Wait, now or the next. It needs no lock.
func (p *Pair) Wake() { p.cq.Wake() }

// Wait waits for completions, with the lock released. They last until the next Wait or
// Poll. Its only error is that of ctx: any other fails the pair.
func (p *Pair) Wait(ctx context.Context) ([]uverbs.Completion, error) {
	n, err := p.cq.Wait(ctx, p.completions[:])
	if err != nil && ctx.Err() == nil {
		p.Fail(err)
		err = nil
	}
	return p.completions[:n], err
}

// Poll returns the completions that are there. Another goroutine may be in Wait.
func (p *Pair) Poll() []uverbs.Completion {
	n, err := p.cq.Poll(p.completions[:])
	if err != nil {
		p.Fail(err)
	}
	return p.completions[:n]
}

// Stop begins the teardown of a pair that has failed. It releases the lock, and returns
// only once the queue pair can reach no memory: firmware may refuse for a while.
func (p *Pair) Stop() {
	p.prober.timer.Stop()
	if p.err == errFlushed && p.cm.Context().Err() != nil {
		p.err = context.Cause(p.cm.Context())
	}
	p.lock.Unlock()
	defer p.lock.Lock()
	_ = p.cm.Disconnect() // the peer also learns of the end when cm is closed
	var pause backoff.Backoff
	for pause.Wait(context.Background()) == nil {
		if err := p.QP.Fail(); err == nil || errors.Is(err, uverbs.ErrDeviceRemoved) || errors.Is(err, uverbs.ErrClosed) {
			return
		}
	}
}

// Drain handles completions until no receive is posted, and so takes the messages that
// arrived before the end.
func (p *Pair) Drain(posted func() int, handle func([]uverbs.Completion)) {
	ctx, cancel := context.WithTimeout(context.Background(), drainLimit)
	defer cancel()
	for posted() > 0 {
		n, err := p.cq.Wait(ctx, p.completions[:])
		if err != nil {
			return
		}
		handle(p.completions[:n])
	}
}

// Close destroys the queues. The caller does not hold the lock.
func (p *Pair) Close() (err error) {
	if p.QP != nil {
		err = CloseTwice(p.QP)
	}
	if p.cq != nil {
		err = errors.Join(err, CloseTwice(p.cq))
	}
	return err
}

// CloseTwice tries again after a failure, since nobody will hold the object to try later.
func CloseTwice(object io.Closer) error {
	err := object.Close()
	if err != nil && object.Close() == nil {
		return nil
	}
	return err
}
