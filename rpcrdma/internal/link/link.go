// Package link is the RDMA resources of one connection: its queues, the memory of its
// messages, and its end. It knows nothing of calls.
package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"sync"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/backoff"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	pollBatch = 32
	// Linux's server sends up to its own 4 KiB, whatever a client advertises.
	smallestSlot = 4 << 10
)

// Link has one owner: whoever holds [Config.Lock]. It works until [Link.Fail], and then
// only its teardown touches it: Stop, the last completions, and Close.
type Link struct {
	sendQueue
	recvQueue
	prober prober
	lock   *sync.Mutex

	cm   *rdmacm.Conn
	cq   *uverbs.CQ
	qp   *uverbs.QP
	pool *frwr.Pool // nil on a server, which hands out no keys
	mr   *uverbs.MR

	// The largest inline message in each direction.
	sendLimit, recvLimit int

	ctx    context.Context
	stop   context.CancelCauseFunc
	err    error
	failed func()

	completions [pollBatch]uverbs.Completion
}

// Config is what a link is opened with.
type Config struct {
	Lock       *sync.Mutex
	Polling    uverbs.Polling
	InlineSize int
	// Slots receives count as claimed from the start.
	Slots, MaxSlots int
}

// Open makes the queues and posts the first receives. After an error too, the
// link must be closed.
func Open(cm *rdmacm.Conn, domain *frwr.Domain, config Config) (l *Link, err error) {
	l = &Link{cm: cm, recvQueue: recvQueue{domain: domain, slotSize: max(config.InlineSize, smallestSlot), maxSlots: config.MaxSlots, claimed: config.Slots}}
	l.lock = config.Lock
	// A failure flushes every request, and a device may round the send queue up.
	l.cq, err = cm.Device().CreateCQ(uverbs.CQConfig{Depth: 2*sendDepth + config.MaxSlots, Polling: config.Polling, Locker: config.Lock})
	if err != nil {
		return l, err
	}
	l.qp, err = cm.CreateQP(domain.PD(), uverbs.QPConfig{
		SendCQ: l.cq, RecvCQ: l.cq, SendDepth: sendDepth, RecvDepth: config.MaxSlots,
		SendSGEs: 1, RecvSGEs: 1, MaxInline: wantedInline,
	})
	if err != nil {
		return l, err
	}
	ringSize := max(smallestRing, 4<<bits.Len(uint(config.InlineSize-1)))
	memory := make([]byte, ringSize+config.Slots*l.SlotCost())
	if l.mr, err = domain.PD().Register(memory, uverbs.LocalWrite|domain.Ordering()); err != nil {
		return l, err
	}
	l.sendQueue = sendQueue{ring: memory[:ringSize], ringSGE: l.mr.SGE(memory[:ringSize]), maxInline: l.qp.Config().MaxInline}
	l.adopt(l.mr, memory[ringSize:])
	return l, l.postReceives(l.qp)
}

// OpenPool makes the pool whose binds and invalidations go out with the link's sends.
func (l *Link) OpenPool(config *frwr.PoolConfig) (_ *frwr.Pool, err error) {
	l.pool, err = frwr.NewPool(l.domain, l.qp, config)
	return l.pool, err
}

// Agree sets the inline thresholds (RFC 8797), and returns what the peer said.
func (l *Link) Agree(inlineSize int) wire.Hello {
	peer := wire.ParseHello(l.cm.Peer().PrivateData)
	l.sendLimit, l.recvLimit = min(inlineSize, peer.RecvSize), min(inlineSize, peer.SendSize)
	return peer
}

func (l *Link) SendLimit() int { return l.sendLimit }
func (l *Link) RecvLimit() int { return l.recvLimit }

// Pinned returns the memory of the send ring and of the first receives.
func (l *Link) Pinned() int64 { return int64(len(l.mr.Bytes())) }

// Begin follows the handshake. failed is called at the first Fail, and waiting tells
// whether this side waits for the peer.
func (l *Link) Begin(failed func(), waiting func() bool) {
	l.ctx, l.stop = context.WithCancelCause(l.cm.Context())
	l.failed = failed
	l.prober.begin(l, waiting)
}

// Context ends with Fail, or when the connection manager reports the end.
func (l *Link) Context() context.Context { return l.ctx }

// Err returns why the link has failed, or nil.
func (l *Link) Err() error { return l.err }

// Fail ends the link, and leaves the teardown to its connection's goroutine.
func (l *Link) Fail(cause error) {
	if l.err != nil {
		return
	}
	l.err, l.full = cause, true
	l.stop(cause)
	l.failed()
	l.cq.Wake()
}

// Wake ends a Wait, now or the next. It needs no lock.
func (l *Link) Wake() { l.cq.Wake() }

// Wait waits for completions, with the lock released. They last until the next Wait.
func (l *Link) Wait(ctx context.Context) ([]uverbs.Completion, error) {
	n, err := l.cq.Wait(ctx, l.completions[:])
	return l.completions[:n], err
}

// errFlushed stands until a completion or the connection manager tells more.
var errFlushed = fmt.Errorf("%w by this side's device, which stopped the queue pair; check its link and the kernel log", rdmacm.ErrDisconnected)

// Event is what a completion meant.
type Event uint8

const (
	Nothing  Event = iota
	Received       // a slot holds a message
	Sent           // requests have completed
	KeyEnded       // a local invalidation has run
)

// Complete takes a completion. The slot comes with Received. The region is one whose
// key it has ended: with KeyEnded, or with a message that invalidated it.
func (l *Link) Complete(c *uverbs.Completion) (Event, *Slot, *frwr.Region) {
	switch {
	case c.Status != uverbs.Success:
		l.completeWithError(c)
	case c.ID&frwr.ReservedID != 0:
		if region := l.endedKey(c); region != nil {
			return KeyEnded, nil, region
		}
	case c.ID&receiveID == 0:
		l.retire(c.ID)
		return Sent, nil, nil
	default:
		s := l.take(c.ID)
		if s != nil && c.Flags&uverbs.WithInvalidate != 0 {
			return Received, s, l.endedKey(c)
		} else if s != nil {
			return Received, s, nil
		}
	}
	return Nothing, nil, nil
}

func (l *Link) endedKey(c *uverbs.Completion) *frwr.Region {
	if l.pool == nil {
		return nil
	}
	region, err := l.pool.Complete(c)
	if err != nil && region == nil && c.Status == uverbs.Success {
		l.Fail(err)
	}
	return region
}

func (l *Link) completeWithError(c *uverbs.Completion) {
	l.endedKey(c)
	if c.ID&(receiveID|frwr.ReservedID) == receiveID {
		l.take(c.ID)
	}
	cause := errFlushed
	if c.Status != uverbs.StatusFlushed {
		cause = c.Err()
	}
	l.Fail(cause)
	if l.err == errFlushed {
		l.err = cause
	}
}

// CanAdd tells whether one more request can join the batch.
func (l *Link) CanAdd() bool {
	if l.batchIsDue() {
		l.Post()
	}
	return !l.full
}

func (l *Link) batchIsDue() bool { return l.length+l.staged() >= batchSize && !l.full }

// MessageSpace returns room for one inline message, or nil for now.
func (l *Link) MessageSpace() []byte {
	if l.batchIsDue() {
		l.Post()
	}
	if l.full {
		return nil
	}
	return l.RingSpace(l.sendLimit)
}

func (l *Link) staged() int {
	if l.pool == nil {
		return 0
	}
	return l.pool.Staged()
}

// Retry posts what the device's queue had no room for.
func (l *Link) Retry() {
	if l.full {
		l.Post()
	}
}

// Post rings the doorbell for all that has been added.
func (l *Link) Post() {
	if l.err == nil {
		if err := l.post(); err != nil {
			l.Fail(err)
		}
	}
}

// post posts the receives and then the sends: a receive must be there before
// the message that invites it goes out.
func (l *Link) post() error {
	if len(l.recvQueue.batch) > 0 {
		if err := l.postReceives(l.qp); err != nil {
			return err
		}
	}
	q := &l.sendQueue
	if q.signalDue {
		q.signalLast()
	}
	var n int
	var err error
	switch batch := q.batch[q.first:q.length]; {
	case l.staged() > 0:
		n, err = l.pool.Post(batch)
	case len(batch) > 0:
		n, err = l.qp.PostSend(batch)
	}
	q.first, q.full = q.first+n, err != nil
	if err == nil {
		q.first, q.length = 0, 0
	} else if !errors.Is(err, uverbs.ErrQueueFull) {
		return err
	}
	return nil
}

// PostEmptyWrite posts a request that needs no key and no receive, and completes
// once the peer has all that came before it. CanAdd must allow it.
func (l *Link) PostEmptyWrite() {
	request := l.AddMemory(uverbs.OpWrite, uverbs.SGE{}, true)
	request.RKey, request.RemoteAddr = 0, 0
	l.Post()
}

// Stop begins the teardown of a link that has failed. It releases the lock, and returns
// only once the queue pair can reach no memory: firmware may refuse for a while.
func (l *Link) Stop() {
	l.prober.timer.Stop()
	if l.err == errFlushed && l.cm.Context().Err() != nil {
		l.err = context.Cause(l.cm.Context())
	}
	l.lock.Unlock()
	defer l.lock.Lock()
	_ = l.cm.Disconnect() // the peer also learns of the end when cm is closed
	var pause backoff.Backoff
	for pause.Wait(context.Background()) == nil {
		if err := l.qp.Fail(); err == nil || errors.Is(err, uverbs.ErrDeviceRemoved) || errors.Is(err, uverbs.ErrClosed) {
			return
		}
	}
}

// Close frees the queues and ends every key, in the order that rxe demands. The caller
// does not hold the lock.
func (l *Link) Close() error {
	var errs []error
	if l.pool != nil {
		errs = append(errs, CloseTwice(l.pool))
	}
	if l.qp != nil {
		errs = append(errs, CloseTwice(l.qp))
	}
	if l.cq != nil {
		errs = append(errs, CloseTwice(l.cq))
	}
	if l.mr != nil {
		errs = append(errs, CloseTwice(l.mr))
	}
	return errors.Join(append(errs, l.closeGroups())...)
}

// CloseTwice tries again after a failure, since nobody will hold the object to try later.
func CloseTwice(object io.Closer) error {
	err := object.Close()
	if err != nil && object.Close() == nil {
		return nil
	}
	return err
}
