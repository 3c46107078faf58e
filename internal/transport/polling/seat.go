package polling

import (
	"context"
	"time"
)

// backgroundDelay is how long callers may stay away before the background goroutine
// polls. It does not step in sooner, since the next caller would have to take over.
const backgroundDelay = 10 * time.Millisecond

// holder is who polls a seat's source.
//
//	caller ◀──▶ nobody ◀──▶ background
//
// A caller holds it for one Wait. The background goroutine gives it up when a caller
// comes, and keeps it once the connection has ended.
type holder uint8

const (
	nobody holder = iota
	caller
	background
)

// Seat is the right to poll one connection.
type Seat struct {
	role   *Role
	source Source
	holder holder

	alert   chan struct{}
	alerted bool // the background goroutine will look without being told
}

// Seat makes source the one that waiting goroutines poll. It needs a goroutine in Run.
func (r *Role) Seat(source Source) *Seat {
	r.current = &Seat{role: r, source: source, alert: make(chan struct{}, 1)}
	return r.current
}

// StepDown leaves the source to the background goroutine alone.
func (s *Seat) StepDown() {
	if s.role.current == s {
		s.role.current = nil
	}
	s.source.Wake()
	s.alertBackground()
}

func (s *Seat) alertBackground() {
	s.alerted = true
	select {
	case s.alert <- struct{}{}:
	default:
	}
}

// Run is the background goroutine, and is called with the lock held. It returns when
// life has ended and no caller polls. None does from then on.
func (s *Seat) Run(life context.Context) {
	r, delay := s.role, time.NewTimer(backgroundDelay)
	defer delay.Stop()
	for visits := r.visits; life.Err() == nil; {
		// While callers come and go, the timer keeps running. Or each would alert this goroutine.
		s.alerted = (s.holder == nobody || r.visits != visits) && s.source.NeedsPolling()
		visits = r.visits
		switch {
		case r.current != s && s.holder == nobody:
			s.pollWhile(life, func() bool { return true })
		case !s.alerted:
			s.pause(life, nil)
		default:
			delay.Reset(backgroundDelay)
			if s.pause(life, delay.C) && s.holder == nobody {
				s.pollWhile(life, func() bool { return r.visits == visits && r.first == nil && s.source.NeedsPolling() })
			}
		}
	}
	s.StepDown()
	for s.holder != nobody {
		s.pause(context.Background(), nil)
	}
	s.holder = background
}

// pause sleeps until an alert, the end of ctx, or timeout, and tells whether it was the
// timeout.
func (s *Seat) pause(ctx context.Context, timeout <-chan time.Time) bool {
	s.role.lock.Unlock()
	defer s.role.lock.Lock()
	select {
	case <-s.alert:
	case <-ctx.Done():
	case <-timeout:
		return true
	}
	return false
}

func (s *Seat) pollWhile(life context.Context, wanted func() bool) {
	s.holder = background
	for s.source.Pump(); life.Err() == nil && wanted(); s.source.Pump() {
		s.role.Yield()
		completions, _ := s.source.Wait(life) // the loop sees the end of life
		s.source.Handle(completions)
	}
	s.holder = nobody
	s.role.HandOff()
}
