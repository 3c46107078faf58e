package queues

import "time"

// Probing finds a peer that has gone without a word, as in a power cut. A device
// notices that only when it sends, so a side that only waits would wait for ever. The
// peer's device answers a probe by itself, however slow or busy its program is.
type Probing struct {
	// Interval is how long a side that waits may go without sending.
	Interval time.Duration
	Waiting  func() bool
	// Requests counts what has been sent.
	Requests func() uint32
	// Probe posts an empty RDMA Write, which needs no key and no receive.
	Probe func()
}

type prober struct {
	Probing
	pair    *Pair
	timer   *time.Timer
	running bool
	seen    uint32 // Requests, at the last tick
}

// WatchPeer starts the probing, if this side waits.
func (p *Pair) WatchPeer() {
	if !p.prober.running {
		p.prober.start()
	}
}

// start lets the timer rest once nothing waits, so that idle connections wake nobody.
func (p *prober) start() {
	if p.running = p.pair.err == nil && p.Waiting(); p.running {
		p.seen = p.Requests()
		// The ticks of all connections fall on four moments of each interval, and share a wake-up.
		p.timer.Reset(p.Interval - time.Duration(time.Now().UnixNano())%max(p.Interval/4, 1))
	}
}

func (p *prober) tick() {
	p.pair.lock.Lock()
	defer p.pair.lock.Unlock()
	if p.pair.err == nil && p.Waiting() && p.Requests() == p.seen {
		p.Probe()
	}
	p.start()
}

// StoppedTimer returns a timer that calls f after each Reset.
func StoppedTimer(f func()) *time.Timer {
	timer := time.AfterFunc(time.Hour, f)
	timer.Stop()
	return timer
}
