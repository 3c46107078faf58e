package nfs4

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// The flags of SEQUENCE that concern the back channel.
const (
	callbackPathDown = 0x001 | 0x200
	callbackFault    = 0x400
)

func (c *compound) beginSequence(credential oncrpc.Auth, k kind) {
	c.begin(credential)
	e := c.op(opSequence)
	e.FixedOpaque(c.session.id[:])
	e.Uint32(c.slot.sequence)
	e.Uint32(c.slot.id)
	e.Uint32(c.session.slots.highest())
	e.Bool(k != repeatable) // whether the server must cache the reply
}

// runInSlot sends a call and gives up its slot. It tells whether the server went on
// from SEQUENCE to the other operations.
func (c *Client) runInSlot(ctx context.Context, q *compound) (ran bool) {
	slots := q.session.slots
	c.exchange(ctx, q)
	switch {
	case q.err == nil:
		slots.release(q.slot, true)
	case refused(q.err, StatusBadSlot) && !q.unanswered && q.slot.id > 0:
		slots.setHighest(q.slot.id - 1) // the server's wish crossed this call
		slots.release(q.slot, false)
	case sessionLost(q.err):
		slots.close()
	default:
		s, d := q.session, slots.abandon(q.slot, &q.footprint)
		c.spawn(func() { c.settle(s, d) })
	}
	return q.err == nil
}

// exchange sends a call until SEQUENCE has a final result. A call that is told to
// wait stays in its slot: only there does the server know it for a copy of one that
// is still running (RFC 8881, sections 2.10.6.2 and 15.1.1.3).
func (c *Client) exchange(ctx context.Context, q *compound) {
	for retries := (retrier{}); ; {
		c.send(ctx, q)
		q.unanswered = q.unanswered || q.Resent || errors.Is(q.Err, oncrpc.ErrOutcomeUnknown)
		c.sequenceResult(q)
		// MISORDERED may mean the same, or that the server has forgotten the slot.
		maybeRunning := q.unanswered && refused(q.err, StatusMisordered) && retries.waited() < time.Duration(c.lease.Load())
		if !maybeRunning && !refused(q.err, StatusDelay) {
			return
		}
		if q.err = c.pause(ctx, &retries, StatusDelay); q.err != nil {
			return
		}
	}
}

func (c *Client) sequenceResult(q *compound) {
	if !q.result(opSequence) {
		return
	}
	s, d := q.session, &q.Results
	if !bytes.Equal(d.FixedOpaque(sessionIDLen), s.id[:]) || d.Uint32() != q.slot.sequence || d.Uint32() != q.slot.id {
		q.reject("it is for another session slot")
	}
	enforced, target, flags := d.Uint32(), d.Uint32(), d.Uint32()
	if q.outcome() != nil {
		return
	}
	s.slots.setHighest(min(enforced, target))
	setFlag(&c.renewed)
	if flags&callbackFault != 0 {
		s.callbackFault.Store(true)
	}
	if flags&(callbackPathDown|callbackFault) != 0 && s.backChannel {
		notify(c.noCallbacks)
	}
}

// settle ends a doubt with a lone SEQUENCE in its place. Once that has an answer,
// the abandoned call has either finished or lost its sequence number. Failing that,
// the session is replaced, which also waits for its calls.
func (c *Client) settle(s *session, d *doubt) {
	q := newCompound()
	defer q.free()
	q.session, q.slot = s, d.slot
	q.beginSequence(c.credential, repeatable)
	q.unanswered = true
	if c.exchange(c.life, q); q.err == nil || refused(q.err, StatusFalseRetry, StatusUncachedRetry) {
		s.slots.resolve(d)
	} else {
		s.slots.close()
	}
}
