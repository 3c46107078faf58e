package nfs4

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/backoff"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

const (
	// maxPatience bounds the wait for a server that keeps asking for time. Grace
	// periods last up to three minutes.
	maxPatience = 10 * time.Minute
	// maxSetbacks bounds how often a call survives the loss of its session.
	maxSetbacks = 8
)

var errSessionLost = fmt.Errorf("the server restarted or ended the session before its reply came; %w", oncrpc.ErrOutcomeUnknown)

// kind says how a call may be repeated.
type kind uint8

const (
	// repeatable calls do no harm if they run twice.
	repeatable kind = iota
	// once calls have their replies cached in their slots. If the session is lost
	// along with such a reply, the outcome is unknown.
	once
	// lingering calls are once calls that get a moment to finish after their
	// context ends, since the caller must know what there is to clean up.
	lingering
)

// do makes a COMPOUND of SEQUENCE and the operations that encode appends, and has
// decode read their results. Both run again for each attempt.
func (c *Client) do(ctx context.Context, k kind, encode, decode func(*compound)) error {
	q := newCompound()
	defer q.free()
	for wait := (patience{}); ; {
		if err := c.usable(ctx); err != nil {
			return err
		}
		if err := c.acquire(ctx, q); err != nil {
			return c.explain(err)
		}
		q.beginSequence(c.credential, k)
		encode(q)
		resent := false
		if k == repeatable {
			c.send(ctx, q)
		} else {
			resent = c.sendOnce(ctx, q, k)
		}
		ran := c.endSequence(q)
		if ran {
			decode(q)
		}
		err := q.outcome()
		switch {
		case err == nil:
			return nil
		case resent && !ran && sessionLost(err):
			return errSessionLost
		case resent && !ran && !errors.Is(err, oncrpc.ErrOutcomeUnknown):
			return fmt.Errorf("%w; %w", c.explain(err), oncrpc.ErrOutcomeUnknown)
		case q.changed:
			return c.explain(err)
		case refused(err, statusDelay, statusGrace), !ran && sessionLost(err), k == repeatable && refused(err, statusUncachedRetry):
			if err := c.pause(ctx, &wait, err); err != nil {
				return err
			}
		default:
			return c.explain(err)
		}
	}
}

func (c *Client) usable(ctx context.Context) error {
	if c.life.Err() != nil {
		return context.Cause(c.life)
	}
	return ctx.Err()
}

// explain adds what the client knows of a call's failure.
func (c *Client) explain(err error) error {
	switch {
	case errors.Is(err, oncrpc.ErrClosed) && c.life.Err() != nil:
		if errors.Is(err, oncrpc.ErrOutcomeUnknown) {
			return fmt.Errorf("%w; %w", context.Cause(c.life), oncrpc.ErrOutcomeUnknown)
		}
		return context.Cause(c.life)
	case refused(err, statusPerm) && c.config.TCP && !c.config.ReservedPort:
		return fmt.Errorf("%w; over TCP an export needs a reserved source port unless it is marked insecure", err)
	}
	return err
}

func (c *Client) send(ctx context.Context, q *compound) {
	q.Err = c.rpc.Call(ctx, &q.Call)
	q.beginResults()
}

// sendOnce sends a call that must not run twice, and tells whether it had to send
// it again. The slot makes that safe, so the transport could do it unasked, but
// then a refusal by a restarted server would hide that the call may have run.
func (c *Client) sendOnce(ctx context.Context, q *compound, k kind) (resent bool) {
	if k == lingering {
		var stop func()
		ctx, stop = linger(ctx)
		defer stop()
	}
	q.Idempotent = false
	c.send(ctx, q)
	// A second copy would meet the same end (RFC 8267, section 6.4.2).
	hopeless := errors.Is(q.Err, oncrpc.ErrBadXDR) || errors.Is(q.Err, rpcrdma.ErrChunk)
	if !errors.Is(q.Err, oncrpc.ErrOutcomeUnknown) || hopeless || c.usable(ctx) != nil {
		return false
	}
	q.Idempotent = true
	for wait := (patience{}); ; {
		if c.send(ctx, q); !q.slotBusy() || c.pause(ctx, &wait, statusDelay) != nil {
			return true
		}
	}
}

// slotBusy tells whether SEQUENCE itself was delayed, which is the answer while
// the first copy of a call is still running.
func (c *compound) slotBusy() bool {
	rest := c.Results.Rest()
	return c.err == nil && len(rest) >= 8 && Status(binary.BigEndian.Uint32(rest[4:])) == statusDelay
}

// linger returns a context that ends a while after ctx does.
func linger(ctx context.Context) (context.Context, func()) {
	later, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		select {
		case <-time.After(farewell):
			cancel()
		case <-later.Done():
		}
	})
	return later, func() { stop(); cancel() }
}

// patience is what one call has waited for so far.
type patience struct {
	pauses   backoff.Backoff
	since    time.Time
	setbacks int
	inGrace  bool
}

// pause waits before a call that failed with cause is tried again, or returns the
// error to give up with.
func (c *Client) pause(ctx context.Context, p *patience, cause error) error {
	if p.since.IsZero() {
		p.since = time.Now()
	}
	if !refused(cause, statusDelay, statusGrace) {
		p.setbacks++
	}
	if p.setbacks > maxSetbacks || time.Since(p.since) > maxPatience {
		return fmt.Errorf("gave up after %v: %w", time.Since(p.since).Round(time.Second), cause)
	}
	if refused(cause, statusGrace) && !p.inGrace && c.config.OnGrace != nil {
		p.inGrace = true
		c.config.OnGrace()
	}
	select {
	case <-time.After(p.pauses.Next()):
	case <-ctx.Done():
	case <-c.life.Done():
	}
	if err := c.usable(ctx); err != nil {
		return fmt.Errorf("%w while waiting: %v", err, cause)
	}
	return nil
}
