package load

import (
	"context"
	"runtime"
	"sync"
	"time"
)

// openLoop begins calls on a schedule that slow replies do not move. The
// connections take the schedule's places in turn.
//
// A goroutine for each slot takes the turn, waits for the next place, hands the
// turn on and makes the call itself, so that no call waits for a wake-up.
func (w *worker) openLoop(ctx context.Context, p *phase, index, connections int) {
	var turn, tally sync.Mutex
	var begun int64
	await := func() (due time.Duration, ok bool) {
		turn.Lock()
		defer turn.Unlock()
		due = p.due(begun*int64(connections) + int64(index))
		// A schedule that has fallen behind still ends on time.
		ok = p.allows(begun, max(due, p.now())) && p.sleepUntil(ctx, due)
		begun++
		return due, ok
	}
	var slots sync.WaitGroup
	for i := range w.slots {
		s := &w.slots[i]
		slots.Go(func() {
			for due, ok := await(); ok; due, ok = await() {
				s.began.Store(int64(p.now()))
				_ = w.client.Call(ctx, &s.Call.Call) // Finish returns it
				took := p.now() - due
				s.began.Store(idle)
				err := s.Finish()
				tally.Lock()
				w.calls.Add(w.record(ctx, p, err, took))
				tally.Unlock()
			}
		})
	}
	slots.Wait()
}

// sleepUntil reports false if the phase ended first.
func (p *phase) sleepUntil(ctx context.Context, due time.Duration) bool {
	// Go's timers can be a millisecond late, so the last stretch is spun.
	const spin, nap = 1500 * time.Microsecond, 20 * time.Millisecond
	for ctx.Err() == nil && !p.failed.Load() {
		switch left := due - p.now(); {
		case left <= 0:
			return true
		case left > spin:
			time.Sleep(min(left-spin, nap))
		default:
			runtime.Gosched()
		}
	}
	return false
}
