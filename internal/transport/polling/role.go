// Package polling decides which goroutine polls a connection. The first that waits
// polls for all, so a lone caller hands nothing off; the others sleep. A background
// goroutine steps in when nobody waits. It knows nothing of the protocol.
package polling

import (
	"context"
	"runtime"
	"sync"

	"github.com/verbena-rdma/verbena/uverbs"
)

// Source is a connection. The lock is held for each method but Wake.
type Source interface {
	// Wait waits for completions, with the lock released. It returns only the error of ctx.
	Wait(ctx context.Context) ([]uverbs.Completion, error)
	// Handle takes what Wait returned.
	Handle(completions []uverbs.Completion)
	// Pump starts whatever can start.
	Pump()
	// Wake ends a Wait, now or the next.
	Wake()
	// NeedsPolling tells whether anything is expected that no goroutine waits for.
	NeedsPolling() bool
}

// Role is shared by the goroutines that wait on one endpoint, whose connections come
// and go. With no current seat they only sleep, and others poll. Its lock guards it.
type Role struct {
	lock    *sync.Mutex
	current *Seat

	first, last *Waiter // asleep, oldest first
	// succession says that a sleeper has been woken to take over the polling.
	succession bool
	readied    bool   // a goroutine was made ready since the last Yield
	visits     uint64 // waits begun, to tell whether callers are about

	waking    int    // sleepers that were woken, and have not run yet
	postponed int    // requests that wait for them
	send      func() // sends those
}

// maxPostponed is the most requests that wait for others to join them.
const maxPostponed = 8

func NewRole(lock *sync.Mutex) Role { return Role{lock: lock} }

// Waiter is one goroutine's place to wait. The zero value is not ready.
type Waiter struct {
	ready bool

	signal     chan struct{}
	asleep     bool
	prev, next *Waiter
	successor  bool  // woken to take over the polling
	polling    *Seat // inside its Wait
}

// Reset makes the next Await wait for another Notify.
func (w *Waiter) Reset() { w.ready = false }

// Notify makes w ready.
func (r *Role) Notify(w *Waiter) {
	w.ready = true
	if w.asleep || w.polling != nil {
		r.interrupt(w)
	}
}

func (r *Role) interrupt(w *Waiter) {
	if w.asleep {
		r.wake(w)
	} else {
		w.polling.source.Wake()
	}
}

// Batch calls send, now or soon. Goroutines that have just been woken are likely to bring
// requests of their own, so it waits for the last of them, and all share one doorbell.
func (r *Role) Batch(send func()) {
	if r.waking == 0 || r.postponed == maxPostponed {
		r.postponed = 0
		send()
		return
	}
	r.postponed, r.send = r.postponed+1, send
}

// Visit keeps the background goroutine away, for a caller that did not have to wait.
func (r *Role) Visit() { r.visits++ }

// Await waits until w is ready, or ctx has ended.
func (r *Role) Await(ctx context.Context, w *Waiter) (err error) {
	r.visits++
	for !w.ready && err == nil {
		if s := r.current; s != nil && s.holder == nobody {
			err = r.lead(ctx, s, w)
		} else {
			err = r.sleep(ctx, w)
		}
	}
	r.HandOff()
	if w.ready {
		return nil
	}
	return err
}

func (r *Role) lead(ctx context.Context, s *Seat, w *Waiter) error {
	s.holder, w.polling = caller, s
	r.Yield()
	completions, err := s.source.Wait(ctx)
	w.polling = nil
	s.source.Handle(completions)
	if err == nil && !w.ready { // Wait does not look at ctx while other calls keep it supplied
		err = ctx.Err()
	}
	s.source.Pump()
	s.holder = nobody
	if r.current != s {
		s.alertBackground()
	}
	return err
}

func (r *Role) sleep(ctx context.Context, w *Waiter) (err error) {
	if s := r.current; s != nil && s.holder == background {
		s.source.Wake()
	}
	r.enqueue(w)
	r.lock.Unlock()
	signaled := true
	if done := ctx.Done(); done == nil {
		<-w.signal
	} else {
		select {
		case <-w.signal:
		case <-done:
			signaled, err = false, ctx.Err()
		}
	}
	r.lock.Lock()
	if w.asleep {
		r.dequeue(w)
	} else {
		if !signaled {
			<-w.signal
		}
		r.woken()
	}
	if w.successor {
		w.successor, r.succession = false, false
	}
	return err
}

func (r *Role) woken() {
	if r.waking--; r.waking == 0 && r.postponed > 0 {
		r.postponed = 0
		r.send()
	}
}

func (r *Role) enqueue(w *Waiter) {
	if w.signal == nil {
		w.signal = make(chan struct{}, 1)
	}
	if r.last == nil {
		r.first = w
	} else {
		r.last.next = w
	}
	w.asleep, w.prev, r.last = true, r.last, w
}

func (r *Role) dequeue(w *Waiter) {
	if w.prev == nil {
		r.first = w.next
	} else {
		w.prev.next = w.next
	}
	if w.next == nil {
		r.last = w.prev
	} else {
		w.next.prev = w.prev
	}
	w.asleep, w.prev, w.next = false, nil, nil
}

func (r *Role) wake(w *Waiter) {
	r.dequeue(w)
	w.signal <- struct{}{}
	r.readied = true
	r.waking++
}

// Readied notes that the polling goroutine has started another.
func (r *Role) Readied() { r.readied = true }

// Yield comes before a Wait. Goroutines that the last completions made ready go first:
// they are queued on this processor, which is about to spin.
func (r *Role) Yield() {
	if r.readied {
		r.readied = false
		r.lock.Unlock()
		runtime.Gosched()
		r.lock.Lock()
	}
}

// HandOff makes sure that somebody will poll, if there is anything to poll for.
func (r *Role) HandOff() {
	s := r.current
	switch {
	case s == nil || s.holder != nobody || r.succession:
	case r.first != nil:
		r.first.successor, r.succession = true, true
		r.wake(r.first)
	case !s.alerted && s.source.NeedsPolling():
		s.alertBackground()
	}
}
