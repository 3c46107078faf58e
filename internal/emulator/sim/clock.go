package sim

import (
	"slices"
	"time"
)

// A card notices a late receive, and retries a request, by itself. The
// simulated adapter looks at such queue pairs from a timer, which runs only
// while there are any.
const (
	firstTick = 250 * time.Microsecond
	lastTick  = 100 * time.Millisecond

	// deadPeerWait shortens the seconds that a card retries a peer that cannot come back.
	deadPeerWait = 250 * time.Millisecond
	ackTimeUnit  = 4096 * time.Nanosecond
	endlessRNR   = 7
)

// stall is a request that waits to be tried again.
type stall struct {
	reason   syndrome // what it ends with if it waits in vain
	deadline time.Time
}

// wait returns notYet until patience has passed, which is never if it is negative.
func (k *Kernel) wait(q *qp, reason syndrome, patience time.Duration) syndrome {
	s, now := &q.sq.stall, time.Now()
	if s.reason != reason {
		s.reason, s.deadline = reason, now.Add(patience)
		k.watch(q)
	}
	if patience < 0 || now.Before(s.deadline) {
		return notYet
	}
	return reason
}

// retry handles a request that nothing acknowledged.
func (k *Kernel) retry(q *qp) syndrome {
	if q.attr.Timeout == 0 {
		return k.wait(q, retriesExceeded, -1)
	}
	patience := ackTimeUnit << (q.attr.Timeout & 31) * time.Duration(q.attr.RetryCnt&7+1)
	if peer := q.peer; peer == nil || peer.destroyed || peer.state > stateInit {
		patience = min(patience, deadPeerWait)
	}
	return k.wait(q, retriesExceeded, patience)
}

// retryNotReady handles a request for which peer had no receive.
func (k *Kernel) retryNotReady(q, peer *qp) syndrome {
	retries := q.attr.RnrRetry & endlessRNR
	if retries == endlessRNR {
		return k.wait(q, rnrRetriesExceeded, -1)
	}
	return k.wait(q, rnrRetriesExceeded, time.Duration(retries)*rnrDelay(peer.attr.MinRnrTimer))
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

func (k *Kernel) watch(q *qp) {
	if !q.watched {
		q.watched = true
		k.watched = append(k.watched, q)
	}
	k.tickSoon()
}

func (k *Kernel) tickSoon() {
	k.tickEvery = firstTick
	if k.ticker == nil {
		k.ticker = time.AfterFunc(firstTick, k.tick)
	} else {
		k.ticker.Reset(firstTick)
	}
}

func (k *Kernel) tick() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.serveWatched()
	if len(k.watched) > 0 && !k.paused.Load() {
		k.tickEvery = min(k.tickEvery*3/2, lastTick)
		k.ticker.Reset(k.tickEvery)
	}
}

// serveWatched retries stalled queue pairs and flushes failed ones, unless the adapter is paused.
func (k *Kernel) serveWatched() {
	if len(k.watched) == 0 || k.paused.Load() {
		return
	}
	for k.unsettled = true; k.unsettled; {
		k.unsettled = false
		k.drain(k.watched)
	}
	k.watched = slices.DeleteFunc(k.watched, func(q *qp) bool {
		q.watched = q.state == stateError || q.sq.stall.reason != succeeded
		return !q.watched
	})
}

// serve does all the work of some queue pairs and what follows from it, unless the adapter is paused.
func (k *Kernel) serve(qps []*qp) {
	if !k.paused.Load() {
		k.drain(qps)
		k.serveWatched()
	}
}

func (k *Kernel) drain(qps []*qp) (steps int) {
	for _, q := range qps {
		k.readSendRecord(q)
		for k.advance(q) {
			steps++
		}
	}
	return steps
}
