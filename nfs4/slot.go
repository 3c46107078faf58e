package nfs4

import (
	"bytes"
	"context"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// The flags of SEQUENCE that say that the server cannot call back.
const callbackPathDown = 0x001 | 0x200

// slot is the right to one call in flight. By its sequence number the server
// tells a call that is sent again from a new one (RFC 5661, section 2.10.6).
type slot struct {
	id, sequence uint32
	// unsure says that a call failed or was abandoned, so the server may or may not
	// have seen this sequence number.
	unsure bool
}

// acquire gives q a session and one of its slots.
func (c *Client) acquire(ctx context.Context, q *compound) error {
	for wait := (patience{}); ; {
		s, err := c.currentSession(ctx)
		if err != nil {
			return err
		}
		q.session = s
		select {
		case q.slot = <-s.free:
		default:
			select {
			case q.slot = <-s.free:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		switch {
		case s.lost.Load():
			s.free <- q.slot
		case !q.slot.unsure:
			return nil
		default:
			if err := c.settle(ctx, q, &wait); err != nil {
				return err
			}
		}
	}
}

// acquireSpare is acquire for a pipeline, which may sit on its slots while its
// owner blocks. It never waits, and leaves a quarter of the slots to others.
func (c *Client) acquireSpare(q *compound) bool {
	s := c.session.Load()
	if s.lost.Load() || len(s.free) <= (cap(s.free)+3)/4 {
		return false
	}
	select {
	case q.slot = <-s.free:
	default:
		return false
	}
	if q.session = s; q.slot.unsure {
		s.free <- q.slot
	}
	return !q.slot.unsure
}

// settle uses up the sequence number of an unsure slot with a lone SEQUENCE, and
// frees the slot. A real call could get the abandoned call's cached reply.
func (c *Client) settle(ctx context.Context, q *compound, wait *patience) error {
	q.beginSequence(c.credential, repeatable)
	c.send(ctx, q)
	answered := q.Err == nil
	if q.result(opSequence) || refused(q.err, statusFalseRetry, statusUncachedRetry) {
		q.session.free <- slot{id: q.slot.id, sequence: q.slot.sequence + 1}
		return nil
	}
	if answered && !refused(q.err, statusDelay) {
		q.session.lost.Store(true)
	}
	q.session.free <- q.slot
	if !answered {
		return q.err
	}
	return c.pause(ctx, wait, q.err)
}

func (c *compound) beginSequence(credential oncrpc.Auth, k kind) {
	c.begin(credential)
	e := c.op(opSequence)
	e.FixedOpaque(c.session.id[:])
	e.Uint32(c.slot.sequence)
	e.Uint32(c.slot.id)
	e.Uint32(c.session.fore.slots - 1) // the highest slot that may be in use
	e.Bool(k != repeatable)            // whether the server must cache the reply
}

// endSequence reads the result of SEQUENCE and frees the slot. It tells whether
// the server went on to the other operations.
func (c *Client) endSequence(q *compound) bool {
	s, next := q.session, q.slot
	if q.result(opSequence) {
		d := &q.Results
		if !bytes.Equal(d.FixedOpaque(sessionIDLen), s.id[:]) || d.Uint32() != next.sequence || d.Uint32() != next.id {
			q.reject("it is for another session slot")
		}
		d.Uint64() // how many slots the server would like
		if d.Uint32()&callbackPathDown != 0 && s.backChannel {
			select {
			case c.rebind <- struct{}{}:
			default:
			}
		}
	}
	switch err := q.outcome(); {
	case err == nil:
		next.sequence++
		if !c.heard.Load() {
			c.heard.Store(true)
		}
	case sessionLost(err):
		s.lost.Store(true)
	default: // whatever became of this copy of the call, an earlier one may have run or be running
		next.unsure = true
	}
	s.free <- next
	return q.err == nil
}
