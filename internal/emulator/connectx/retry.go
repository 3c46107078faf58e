package connectx

import (
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/lists"
)

const (
	firstTick = 250 * time.Microsecond
	lastTick  = 100 * time.Millisecond
	// deadPeerWait shortens the seconds that a card retries a peer that was connected, or is gone.
	deadPeerWait = 250 * time.Millisecond
	// AckTimeUnit is what a queue pair's Timeout is a power of two of.
	AckTimeUnit = 4096 * time.Nanosecond
	endlessRNR  = 7
	forever     = -1
)

// stall is a request that waits to be tried again.
type stall struct {
	reason   syndrome // what it ends with if it waits in vain
	deadline time.Time
}

// wait returns notYet until limit has passed since the request first stalled.
func (q *QP) wait(reason syndrome, limit time.Duration) syndrome {
	s, now := &q.sq.stall, time.Now()
	if s.reason != reason {
		s.reason, s.deadline = reason, now.Add(limit)
		q.adapter.fabric.retries.watch(q)
	}
	if limit == forever || now.Before(s.deadline) {
		return notYet
	}
	return reason
}

// retry handles a request that nothing acknowledged.
func (q *QP) retry() syndrome {
	if q.context.Timeout == 0 {
		return q.wait(retriesExceeded, forever)
	}
	limit := AckTimeUnit << (q.context.Timeout & 31) * time.Duration(q.context.Retries&7+1)
	if peer := q.peer; peer == nil || peer.context.State > StateInit {
		limit = min(limit, deadPeerWait)
	}
	return q.wait(retriesExceeded, limit)
}

// retryNotReady handles a request for which peer had no receive.
func (q *QP) retryNotReady(peer *QP) syndrome {
	retries := q.context.RNRRetries & endlessRNR
	if retries == endlessRNR {
		return q.wait(rnrRetriesExceeded, forever)
	}
	return q.wait(rnrRetriesExceeded, time.Duration(retries)*rnrDelay(peer.context.RNRTimer))
}

// rnrDelay decodes an RNR timer: 10, 20, 30, 40, 60, 80, 120 µs and so on, and 655.36 ms for zero.
func rnrDelay(code uint8) time.Duration {
	switch code &= 31; {
	case code == 0:
		return 655360 * time.Microsecond
	case code == 1:
		return 10 * time.Microsecond
	case code%2 == 0:
		return 10 * time.Microsecond << (code / 2)
	}
	return 15 * time.Microsecond << (code / 2)
}

// retrier looks again at the queue pairs that no doorbell will wake: those with
// a stalled request, and failed ones, whose late receives must be flushed. Its
// timer runs only while there are any.
type retrier struct {
	fabric  *Fabric
	watched []*QP
	// unflushed says that a queue pair has failed since they were last served.
	unflushed bool
	timer     *time.Timer
	interval  time.Duration
}

func (r *retrier) watch(q *QP) {
	if !q.watched {
		q.watched = true
		r.watched = append(r.watched, q)
	}
	r.tickSoon()
}

func (r *retrier) watchFailed(q *QP) {
	r.watch(q)
	r.unflushed = true
}

func (r *retrier) forget(q *QP) {
	if q.watched {
		r.watched = lists.Without(r.watched, q)
	}
}

func (r *retrier) tickSoon() {
	if r.interval = firstTick; r.timer == nil {
		r.timer = time.AfterFunc(firstTick, r.tick)
	} else {
		r.timer.Reset(firstTick)
	}
}

func (r *retrier) stop() {
	if r.watched = nil; r.timer != nil {
		r.timer.Stop()
	}
}

func (r *retrier) tick() {
	r.fabric.lock.Lock()
	defer r.fabric.lock.Unlock()
	if r.serve(); len(r.watched) > 0 && !r.fabric.Paused() {
		r.interval = min(r.interval*3/2, lastTick)
		r.timer.Reset(r.interval)
	}
}

func (r *retrier) serveFailed() {
	if r.unflushed {
		r.serve()
	}
}

// serve retries and flushes what it can, unless the fabric is paused.
func (r *retrier) serve() {
	if len(r.watched) == 0 || r.fabric.Paused() {
		return
	}
	for r.unflushed = true; r.unflushed; {
		r.unflushed = false
		drain(r.watched)
	}
	r.watched = slices.DeleteFunc(r.watched, func(q *QP) bool {
		q.watched = q.context.State == StateError || q.sq.stall.reason != succeeded
		return !q.watched
	})
}
