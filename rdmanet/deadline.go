package rdmanet

import (
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/polling"
	"github.com/verbena-rdma/verbena/internal/transport/queues"
)

// direction is where the Reads of a connection, or its Writes, take turns and wait.
type direction struct {
	// turn is held for a whole call, and is taken before the connection's lock, which
	// guards the rest.
	turn   sync.Mutex
	waiter polling.Waiter
	role   *polling.Role

	deadline time.Time
	expired  bool // so that a call need not read the clock
	timer    *time.Timer
}

func (d *direction) begin(lock *sync.Mutex, role *polling.Role) {
	d.role = role
	d.timer = queues.StoppedTimer(func() {
		lock.Lock()
		defer lock.Unlock()
		d.setDeadline(d.deadline) // it may have moved since the timer fired
	})
}

func (d *direction) setDeadline(t time.Time) {
	d.deadline, d.expired = t, false
	if t.IsZero() {
		d.timer.Stop()
	} else if left := time.Until(t); left > 0 {
		d.timer.Reset(left)
	} else {
		d.expired = true
		d.notify()
	}
}

// notify makes a call that waits look again.
func (d *direction) notify() { d.role.Notify(&d.waiter) }
