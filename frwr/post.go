package frwr

import (
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/uverbs"
)

// ReservedID is set in the ID of a pool's own requests. Keep it clear in all
// others on the queue pair.
const ReservedID = 1 << 63

const generationMask = 1<<31 - 1

func (r *Region) requestID() uint64 {
	return ReservedID | uint64(r.generation&generationMask)<<32 | uint64(r.index)
}

// Staged returns the number of binds and invalidations that wait for a Post.
func (p *Pool) Staged() int { return p.staged.len }

// Post posts the staged binds and invalidations and then sends, which may be
// empty, with one doorbell. It returns how many of sends were published. What
// does not fit in the send queue stays staged. Binds are not signaled, so the
// caller's own signaled requests must free their room.
func (p *Pool) Post(sends []uverbs.SendWR) (int, error) {
	for p.staged.len > 0 {
		if p.err != nil {
			return 0, p.err
		}
		if p.staged.len <= p.batch {
			return p.post(p.staged.len, sends)
		}
		// Building requests that cannot fit would make a long backlog cost its square.
		if _, err := p.post(p.batch, nil); err != nil {
			return 0, err
		}
	}
	return p.qp.PostSend(sends)
}

// post posts the oldest staged requests, and then sends.
func (p *Pool) post(staged int, sends []uverbs.SendWR) (int, error) {
	p.requests = slices.Grow(p.requests[:0], staged)[:staged]
	clear(p.requests)
	regions := p.staged.oldest(staged)
	for i, r := range regions {
		request := &p.requests[i]
		request.ID, request.RKey = r.requestID(), r.windowKey
		if r.state == binding {
			request.Op, request.Bind = uverbs.OpBind, &r.bind
		} else {
			request.Op, request.Flags = uverbs.OpLocalInvalidate, uverbs.Signaled
		}
	}
	p.requests = append(p.requests, sends...)
	published, err := p.qp.PostSend(p.requests)

	// A key changes only when its bind is published: the next bind must name
	// the key that the device has.
	for _, r := range regions[:min(published, staged)] {
		if r.state == binding {
			r.state, r.windowKey = bound, r.bind.NewKey
		} else {
			r.state = invalidating
		}
	}
	p.staged.drop(min(published, staged))
	return max(0, published-staged), err
}

// Complete takes note of a completion, and returns the region whose key it
// ended, if any.
//
//   - With [ReservedID] in its ID, the completion is the pool's own, and the
//     region is one that [Pool.Revoke] left pending. It is revoked now.
//   - For a message that came by Send With Invalidate, the region is the one that
//     the peer named. Revoke then reports true at once. There is none if
//     [Pool.Destroy] has come between the message and its completion.
//
// [ErrNotCopiedBack] comes with its region. Any other error means that the queue
// pair has failed, or that the peer ended a key that was not its to end. Close
// the pool then.
func (p *Pool) Complete(c *uverbs.Completion) (*Region, error) {
	switch {
	case c.Status != uverbs.Success:
		return nil, p.fail(c.Err())
	case c.ID&ReservedID != 0:
		index := int(uint32(c.ID))
		if index >= len(p.regions) || p.err != nil || c.Op != uverbs.OpLocalInvalidate {
			return nil, nil
		}
		// A repeated completion must not free the window's next use.
		if r := p.regions[index]; r.state == invalidating && r.requestID() == c.ID {
			if err := p.recycle(r); err != nil {
				return nil, p.fail(err)
			}
			return r, r.lost
		}
	case c.Flags&uverbs.WithInvalidate != 0:
		r := p.windows.find(c.Imm)
		if r != nil && r.state == bound {
			r.state = ended
			return r, nil
		}
		if r != nil || p.destroyed.count() == 0 {
			return nil, p.fail(fmt.Errorf("the peer invalidated key %#x, which was not open to it", c.Imm))
		}
	}
	return nil, nil
}

func (p *Pool) fail(cause error) error {
	if p.err == nil {
		p.err = fmt.Errorf("%w: %w", ErrQueuePairFailed, cause)
	}
	return p.err
}
