package rdmacm

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/uverbs"
)

// step runs commands with c.mu held, unless the connection has ended.
func (c *Conn) step(commands func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state >= ended {
		return c.cause()
	}
	return commands()
}

// exchange runs commands as step does, and waits for the event that answers them.
func (c *Conn) exchange(ctx context.Context, answer eventKind, commands func() error) error {
	err := c.step(func() error {
		if err := commands(); err != nil {
			return err
		}
		c.awaited = answer
		return nil
	})
	if err != nil {
		return err
	}
	select {
	case <-c.progress:
		return nil
	case err = <-c.failed:
	case <-c.ctx.Done():
		err = c.cause()
	case <-ctx.Done():
		err = ctx.Err()
	}
	// A peer may connect, do its work and leave before this goroutine runs.
	if len(c.progress) > 0 {
		<-c.progress
		return nil
	}
	return err
}

// cause returns why the connection ended, without the wrapping that Context has.
func (c *Conn) cause() error { return errors.Unwrap(context.Cause(c.ctx)) }

// handle takes any event in any state. One that fits no wait and ends nothing is dropped.
func (c *Conn) handle(e *event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.uid != c.uid { // it is for an earlier attempt of a dial
		return
	}
	if c.state == dialling && e.concernsAddress() {
		if len(c.failed) == 0 {
			c.failed <- e.failure(false)
		}
		return
	}
	if e.kind == deviceRemoval && c.device != nil {
		c.device.remove() // for the requests on it, which get no events
	}
	if cause := e.failure(c.state == connected); cause != nil {
		_ = c.teardown(cause) // the owner learns the cause, which matters more
	}
	if c.state >= ended || e.kind != c.awaited {
		return
	}
	switch e.kind {
	case connectResponse:
		c.state = answered
		c.learnPeer(e)
	case established:
		c.state = connected
	default:
	}
	c.awaited = noEvent
	c.progress <- struct{}{}
}

func (c *Conn) learnPeer(e *event) {
	c.peerData, c.peerLimit, c.peerECE = e.privateData, e.depths, e.ece
}

func (c *Conn) end(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.teardown(cause) // as in handle
}

// teardown is the one way in which a connection ends, and it runs once. The
// caller holds c.mu.
func (c *Conn) teardown(cause error) error {
	if c.state >= ended {
		return nil
	}
	reached := c.state
	c.state = ended
	// The cause comes first, so that whoever sees a flush can look it up.
	c.cancel(c.wrap("connection with", cause))

	var err error
	if c.qp != nil {
		if err = c.qp.Fail(); errors.Is(err, uverbs.ErrClosed) || errors.Is(err, uverbs.ErrDeviceRemoved) {
			err = nil
		}
	}
	// These fail if the peer or the device has gone first, which is as good. An
	// acceptance is left for Close to take back: after a reject Linux would go on
	// repeating it for 69 s, and Close would wait for that.
	if reached == requested || reached == answered {
		_ = c.id.reject(nil)
	}
	if reached >= answered {
		_ = c.id.disconnect()
	}
	return err
}
