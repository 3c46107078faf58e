package nfs4

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	// maxDelay bounds the wait for a server that keeps asking for time. Grace periods
	// last up to three minutes.
	maxDelay = 10 * time.Minute
	// maxLosses bounds how often a call survives the loss of its session or reply.
	maxLosses = 10
)

var errSessionLost = fmt.Errorf("the server restarted or ended the session before its reply came; %w", oncrpc.ErrOutcomeUnknown)

// kind says how a call may be repeated.
type kind uint8

const (
	// repeatable calls do no harm if they run twice in a row.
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
	mayHaveRun := false
	for retries := (retrier{}); ; {
		if err := c.prepare(ctx, q, k, encode); err != nil {
			return c.explain(err, mayHaveRun)
		}
		ran := c.attempt(ctx, q, k)
		if q.footprint.changesFile {
			c.changes.Add(1)
		}
		if ran {
			decode(q)
		}
		err := q.outcome()
		if err == nil {
			return nil
		}
		replyLost := q.unanswered && (!ran || refused(err, StatusUncachedRetry))
		mayHaveRun = mayHaveRun || replyLost
		switch {
		case sessionLost(err) && c.life.Err() != nil: // Close has ended the session
			return c.explain(oncrpc.ErrClosed, mayHaveRun)
		case k != repeatable && replyLost && sessionLost(err):
			return errSessionLost
		case k != repeatable && replyLost, q.changed, !transient(err, ran):
			return c.explain(err, replyLost || mayHaveRun && !ran)
		}
		if err := c.pause(ctx, &retries, err); err != nil {
			return c.explain(err, mayHaveRun)
		}
	}
}

// transient tells whether a call may succeed if it is made anew.
func transient(err error, ran bool) bool {
	return refused(err, StatusDelay, StatusGrace, StatusUncachedRetry) && !errors.Is(err, errGaveUp) || !ran && sessionLost(err)
}

// prepare gives q a slot and its operations, once nothing earlier stands in its way:
// a call in doubt that it must follow, or writes that a restart may have taken.
func (c *Client) prepare(ctx context.Context, q *compound, k kind, encode func(*compound)) error {
	for {
		s, err := c.currentSession(ctx)
		if err != nil {
			return err
		}
		slot, ok := s.slots.acquire(ctx)
		if !ok {
			continue
		}
		q.session, q.slot = s, slot
		q.beginSequence(c.credential, k)
		encode(q)
		earlier := s.slots.findDoubt(q.footprint.follows)
		if earlier == nil && (!q.footprint.observes || c.written.intact()) {
			return nil
		}
		s.slots.release(slot, false)
		if earlier != nil {
			s.slots.awaitDoubt(ctx, earlier)
		} else if err := c.written.restore(ctx); err != nil {
			return err
		}
	}
}

func (c *Client) attempt(ctx context.Context, q *compound, k kind) (ran bool) {
	if k != lingering {
		return c.runInSlot(ctx, q)
	}
	later, stop := linger(ctx)
	defer stop()
	ran = c.runInSlot(later, q)
	q.err = withDeadline(ctx, q.err)
	return ran
}

func (c *Client) send(ctx context.Context, q *compound) {
	if q.Err = c.rpc.Call(ctx, &q.Call); q.Err == nil {
		setFlag(&c.heard)
	}
	q.beginResults()
}

// setFlag spares the cache line of a flag that is nearly always set.
func setFlag(flag *atomic.Bool) {
	if !flag.Load() {
		flag.Store(true)
	}
}

func (c *Client) usable(ctx context.Context) error {
	if c.life.Err() != nil {
		return context.Cause(c.life)
	}
	return ctx.Err()
}

// explain adds what the client knows of a call's failure.
func (c *Client) explain(err error, mayHaveRun bool) error {
	mayHaveRun = mayHaveRun || errors.Is(err, oncrpc.ErrOutcomeUnknown)
	if errors.Is(err, oncrpc.ErrClosed) && c.life.Err() != nil {
		err = context.Cause(c.life)
	}
	if refused(err, StatusPerm) && c.config.TCP && !c.config.ReservedPort {
		err = fmt.Errorf("%w; over TCP an export needs a reserved source port unless it is marked insecure", err)
	}
	if refused(err, StatusPerm, StatusAccess) && c.groupsLeftOut > 0 {
		err = fmt.Errorf("%w; NFS carries only %d of your groups, and %d were left out", err, oncrpc.MaxGroups, c.groupsLeftOut)
	}
	if mayHaveRun {
		return withUnknownOutcome(err)
	}
	return err
}

func withUnknownOutcome(err error) error {
	if errors.Is(err, oncrpc.ErrOutcomeUnknown) {
		return err
	}
	return fmt.Errorf("%w; %w", err, oncrpc.ErrOutcomeUnknown)
}

// linger returns a context that ends a while after ctx does.
func linger(ctx context.Context) (context.Context, func()) {
	later, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		select {
		case <-time.After(cleanupTimeout):
			cancel()
		case <-later.Done():
		}
	})
	return later, func() { stop(); cancel() }
}

// withDeadline names the deadline of ctx in the error of a call that lingered past it.
func withDeadline(ctx context.Context, err error) error {
	if errors.Is(err, context.Canceled) && ctx.Err() == context.DeadlineExceeded {
		return fmt.Errorf("%w, and then %w", ctx.Err(), err)
	}
	return err
}

var errGaveUp = errors.New("gave up")

// retrier counts what one call has waited for so far.
type retrier struct {
	pauses  backoff.Backoff
	since   time.Time
	losses  int
	inGrace bool
}

func (r *retrier) waited() time.Duration {
	if r.since.IsZero() {
		r.since = time.Now()
	}
	return time.Since(r.since)
}

// pause waits before a call that failed with cause is tried again, or returns the
// error to give up with.
func (c *Client) pause(ctx context.Context, r *retrier, cause error) error {
	if !refused(cause, StatusDelay, StatusGrace) {
		r.losses++
	}
	if waited := r.waited(); r.losses > maxLosses || waited > maxDelay {
		return fmt.Errorf("%w after %v: %w", errGaveUp, waited.Round(time.Second), cause)
	}
	if refused(cause, StatusGrace) && !r.inGrace && c.config.OnGrace != nil {
		r.inGrace = true
		c.config.OnGrace()
	}
	select {
	case <-time.After(r.pauses.Next()):
	case <-ctx.Done():
	case <-c.life.Done():
	}
	if err := c.usable(ctx); err != nil {
		return fmt.Errorf("%w while waiting: %v", err, cause)
	}
	return nil
}
