package uverbs

import (
	"context"
	"errors"
	"fmt"
	"os"
)

var errSecondWaiter = fmt.Errorf("%w: another goroutine is waiting on this completion queue", ErrBusy)

// Wait is Poll that waits. It returns at least one completion; or none and no
// error after Wake; or the context's error, ErrClosed or ErrDeviceRemoved.
//
// It spins for as long as the queue's Polling says, then sleeps in Go's network
// poller, where it takes no CPU and no thread. It allocates nothing, except the
// first time that it sleeps under a given cancellable context.
func (cq *CQ) Wait(ctx context.Context, into []Completion) (int, error) {
	if n, err := cq.Poll(into); n > 0 || err != nil {
		return n, err
	}
	if len(into) == 0 {
		return 0, cq.device.fail("wait", invalid("the slice has no room for a completion"))
	}
	if cq.waiting {
		return 0, cq.device.fail("wait", errSecondWaiter)
	}
	cq.waiting = true
	cq.spinner.begin()
	n, err := cq.await(ctx, into)
	if cq.spinner.stop(); n > 0 {
		cq.spinner.end()
	}
	cq.waiting = false
	return n, err
}

// await runs after an empty poll.
func (cq *CQ) await(ctx context.Context, into []Completion) (int, error) {
	for {
		if cq.sleeper.takeWake() {
			return 0, nil
		}
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		// Events mark edges, so a completion that came before the arming raises
		// none. Each step is followed by a poll, and we sleep only when the
		// poll after an arming was empty.
		var err error
		switch {
		case cq.spinner.keepSpinning():
			cq.unlock()
			cq.spinner.pause()
			cq.lock()
		case !cq.armed:
			err = cq.arm(false)
		default:
			_, err = cq.sleep(ctx)
		}
		if err != nil {
			return 0, err
		}
		if n, err := cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
	}
}

// WaitEvent sleeps until the event that Arm asked for, or until Wake. It is for
// a program that waits for solicited completions only. An event may be an old
// one, with no completion behind it.
func (cq *CQ) WaitEvent(ctx context.Context) error {
	if cq.waiting {
		return cq.device.fail("wait", errSecondWaiter)
	}
	cq.waiting = true
	defer func() { cq.waiting = false }()
	for {
		if err := cq.ring.Gate().Err(); err != nil || cq.sleeper.takeWake() {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if notified, err := cq.sleep(ctx); notified || err != nil {
			return err
		}
	}
}

// Wake ends the wait that is in progress or, if there is none, the next that
// finds no completion. It costs one atomic operation unless the waiter sleeps.
func (cq *CQ) Wake() { cq.sleeper.wake() }

// sleep returns at an event, or when it is worth looking why else to stop.
func (cq *CQ) sleep(ctx context.Context) (notified bool, err error) {
	cq.unlock()
	notified, err = cq.sleeper.sleep(ctx, cq.ring.Gate())
	cq.lock()
	switch {
	case notified:
		cq.armed = false
		cq.ring.Notified()
	case errors.Is(err, os.ErrClosed):
		err = cq.device.fail("wait", ErrClosed)
	case err != nil:
		// A completion channel fails only when its device has gone.
		err = cq.device.fail("wait", ErrDeviceRemoved)
	}
	return notified, err
}

func (cq *CQ) lock() {
	if cq.locker != nil {
		cq.locker.Lock()
	}
}

func (cq *CQ) unlock() {
	if cq.locker != nil {
		cq.locker.Unlock()
	}
}
