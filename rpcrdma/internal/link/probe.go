package link

import "time"

// probeInterval is how long a side that waits may go without sending.
const probeInterval = 5 * time.Second

// prober finds a peer that has gone without a word, as in a power cut. A device
// notices that only when it sends, so a call that the peer's device has already
// acknowledged would wait for ever. The peer's device answers a probe by itself,
// however slow or busy its program is.
type prober struct {
	link      *Link
	waiting   func() bool
	timer     *time.Timer
	running   bool
	addedSeen uint32 // at the last tick
}

func (p *prober) begin(l *Link, waiting func() bool) {
	p.link, p.waiting, p.timer = l, waiting, StoppedTimer(p.tick)
}

// WatchPeer starts the probing, if this side waits.
func (l *Link) WatchPeer() {
	if !l.prober.running {
		l.prober.start()
	}
}

// start lets the timer rest once nothing waits, so that idle connections wake nobody.
func (p *prober) start() {
	p.running, p.addedSeen = p.link.Err() == nil && p.waiting(), p.link.Added()
	if p.running {
		p.timer.Reset(probeInterval)
	}
}

func (p *prober) tick() {
	l := p.link
	l.lock.Lock()
	defer l.lock.Unlock()
	if l.Err() == nil && p.waiting() && l.Added() == p.addedSeen && l.Settled() && l.CanAdd() {
		l.PostEmptyWrite()
	}
	p.start()
}

// StoppedTimer returns a timer that calls f after each Reset.
func StoppedTimer(f func()) *time.Timer {
	timer := time.AfterFunc(time.Hour, f)
	timer.Stop()
	return timer
}
