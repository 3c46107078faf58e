package rpcrdma

import (
	"context"
	"errors"
	"io"
	"math/bits"
	"sync"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/backoff"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

// link is the RDMA resources of one connection. Its endpoint's lock makes that
// endpoint the one owner that the queues need.
type link struct {
	cm     *rdmacm.Conn
	domain *frwr.Domain
	holder *frwr.Holder
	cq     *uverbs.CQ
	qp     *uverbs.QP
	pool   *frwr.Pool // nil on a server, which hands out no keys
	mr     *uverbs.MR
	spares []*frwr.Spare

	send     sendQueue
	recv     recvQueue
	maxSlots int
	refusals int // of more slots, before the budget is asked again

	// The largest inline message in each direction.
	sendLimit, recvLimit int
}

type linkConfig struct {
	lock            sync.Locker
	polling         uverbs.Polling
	inlineSize      int
	slots, maxSlots int
}

// open makes the queues and posts the first receives. After an error too, the
// link must be closed.
func (l *link) open(config linkConfig) (err error) {
	l.maxSlots, l.holder = config.maxSlots, l.domain.NewHolder()
	// A failure flushes every request, and a device may round the send queue up.
	l.cq, err = l.cm.Device().CreateCQ(uverbs.CQConfig{
		Depth: 2*sendDepth + config.maxSlots, Polling: config.polling, Locker: config.lock,
	})
	if err != nil {
		return err
	}
	l.qp, err = l.cm.CreateQP(l.domain.PD(), uverbs.QPConfig{
		SendCQ: l.cq, RecvCQ: l.cq, SendDepth: sendDepth, RecvDepth: config.maxSlots,
		SendSGEs: 1, RecvSGEs: 1, MaxInline: wantedInline,
	})
	if err != nil {
		return err
	}
	// Linux's server sends up to its own 4 KiB, whatever a client advertises.
	l.recv.slotSize = max(config.inlineSize, defaultInlineSize)
	ringSize := max(smallestRing, 4<<bits.Len(uint(config.inlineSize-1)))
	memory := make([]byte, ringSize+config.slots*l.recv.stride())
	if l.mr, err = l.domain.PD().Register(memory, uverbs.LocalWrite); err != nil {
		return err
	}
	l.send.ring, l.send.ringSGE = memory[:ringSize], l.mr.SGE(memory[:ringSize])
	l.send.maxInline = l.qp.Config().MaxInline
	l.recv.adopt(l.mr, memory[ringSize:])
	return l.recv.flush(l.qp)
}

// agree sets the inline thresholds (RFC 8797), and returns what the peer said.
func (l *link) agree(inlineSize int) wire.Hello {
	peer := wire.ParseHello(l.cm.Peer().PrivateData)
	l.sendLimit, l.recvLimit = min(inlineSize, peer.RecvSize), min(inlineSize, peer.SendSize)
	return peer
}

// refusalsPerTry keeps a connection that cannot grow off the process-wide budget.
const refusalsPerTry = 256

// addSlots adds n receive buffers if locked memory allows.
func (l *link) addSlots(n int) bool {
	if n <= 0 || len(l.recv.slots)+n > l.maxSlots {
		return false
	}
	if l.refusals--; l.refusals > 0 {
		return false
	}
	spare := l.domain.TryAllocate(n * l.recv.stride())
	if spare == nil {
		l.refusals = refusalsPerTry
		return false
	}
	l.spares = append(l.spares, spare)
	l.recv.adopt(spare.MR, spare.Bytes())
	return true
}

func (l *link) staged() int {
	if l.pool == nil {
		return 0
	}
	return l.pool.Staged()
}

// flush posts the receives and then the sends: a receive must be there before
// the message that invites it goes out.
func (l *link) flush() error {
	if len(l.recv.batch) > 0 {
		if err := l.recv.flush(l.qp); err != nil {
			return err
		}
	}
	q := &l.send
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
	if q.first += n; err == nil {
		q.first, q.length, q.full = 0, 0, false
	} else if q.full = true; !errors.Is(err, uverbs.ErrQueueFull) {
		return err
	}
	return nil
}

// stopQP returns only once the queue pair can reach no memory. Firmware may
// refuse for a while, and until then no buffer can go back to its owner.
func (l *link) stopQP() {
	var pause backoff.Backoff
	for pause.Wait(context.Background()) == nil {
		if err := l.qp.Fail(); err == nil || errors.Is(err, uverbs.ErrDeviceRemoved) || errors.Is(err, uverbs.ErrClosed) {
			return
		}
	}
}

// closeLink frees the queues and ends every key. The order is what rxe demands.
func (l *link) closeLink() error {
	var errs []error
	if l.pool != nil {
		errs = append(errs, closeFirmly(l.pool))
	}
	if l.qp != nil {
		errs = append(errs, closeFirmly(l.qp))
	}
	if l.cq != nil {
		errs = append(errs, closeFirmly(l.cq))
	}
	if l.mr != nil {
		errs = append(errs, closeFirmly(l.mr))
	}
	for _, spare := range l.spares {
		errs = append(errs, closeFirmly(spare))
	}
	return errors.Join(errs...)
}

// closeFirmly tries twice, since nobody will hold the object to try later.
func closeFirmly(object io.Closer) error {
	err := object.Close()
	if err != nil && object.Close() == nil {
		return nil
	}
	return err
}
