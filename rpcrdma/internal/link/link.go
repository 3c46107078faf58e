// Package link is the RDMA resources of one connection: its queues, the memory of its
// messages, and its end. It knows nothing of calls.
package link

import (
	"errors"
	"math/bits"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	probeInterval = 5 * time.Second
	// Linux's server sends up to its own 4 KiB, whatever a client advertises.
	smallestSlot = 4 << 10
)

// Link has one owner: whoever holds [Config.Lock].
type Link struct {
	queues.Pair
	sendQueue
	recvQueue

	cm   *rdmacm.Conn
	pool *frwr.Pool // nil on a server, which hands out no keys
	mr   *uverbs.MR

	// The largest inline message in each direction.
	sendLimit, recvLimit int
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
	err = l.Open(cm, domain.PD(), queues.Config{
		Lock: config.Lock, Polling: config.Polling, SendDepth: sendDepth, RecvDepth: config.MaxSlots, MaxInline: wantedInline,
	})
	if err != nil {
		return l, err
	}
	ringSize := max(smallestRing, 4<<bits.Len(uint(config.InlineSize-1)))
	memory := make([]byte, ringSize+config.Slots*l.SlotCost())
	if l.mr, err = domain.PD().Register(memory, uverbs.LocalWrite|domain.Ordering()); err != nil {
		return l, err
	}
	l.sendQueue = sendQueue{ring: memory[:ringSize], ringSGE: l.mr.SGE(memory[:ringSize]), maxInline: l.QP.Config().MaxInline}
	l.adopt(l.mr, memory[ringSize:])
	return l, l.postReceives(l.QP)
}

// OpenPool makes the pool whose binds and invalidations go out with the link's sends.
func (l *Link) OpenPool(config *frwr.PoolConfig) (_ *frwr.Pool, err error) {
	l.pool, err = frwr.NewPool(l.domain, l.QP, config)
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
	l.Pair.Begin(func() {
		l.full = true
		failed()
	}, queues.Probing{Interval: probeInterval, Waiting: waiting, Requests: l.Added, Probe: func() {
		if l.Settled() && l.CanAdd() {
			l.PostEmptyWrite()
		}
	}})
}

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
	l.FailAt(c)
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
	if l.Err() == nil {
		if err := l.post(); err != nil {
			l.Fail(err)
		}
	}
}

// post posts the receives and then the sends: a receive must be there before
// the message that invites it goes out.
func (l *Link) post() error {
	if len(l.recvQueue.batch) > 0 {
		if err := l.postReceives(l.QP); err != nil {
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
		n, err = l.QP.PostSend(batch)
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

// Close frees the queues and ends every key, in the order that rxe demands. The caller
// does not hold the lock.
func (l *Link) Close() error {
	var errs []error
	if l.pool != nil {
		errs = append(errs, queues.CloseTwice(l.pool))
	}
	errs = append(errs, l.Pair.Close())
	if l.mr != nil {
		errs = append(errs, queues.CloseTwice(l.mr))
	}
	return errors.Join(append(errs, l.closeGroups())...)
}
