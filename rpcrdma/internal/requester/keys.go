package requester

import (
	"errors"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/queue"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// expose makes a key for each of a request's offers.
func (c *Requester) expose(r *request) error {
	k := r.chunks
	buffers := c.exposing[:0]
	for i := range k.offers {
		if o := &k.offers[i]; len(o.memory) > 0 {
			b := queue.Extend(&buffers)
			b.Data, b.Access = o.memory, o.access
		}
	}
	regions, err := c.pool.Expose(c.exposed[:0], buffers...)
	for i := range buffers {
		buffers[i].Data = nil
	}
	c.exposing, c.exposed = buffers, regions
	if err != nil {
		return err
	}
	kind := trace.Registered
	if c.pool.Strategy() == frwr.Windows {
		kind = trace.Bound
		c.link.CountUnsignaled(len(regions))
	}
	for i := range k.offers {
		if o := &k.offers[i]; len(o.memory) > 0 {
			o.region = regions[k.keys]
			k.keys++
			o.region.Tag = r
			o.segment = wire.Segment{Key: o.region.Key(), Len: uint32(len(o.memory)), Offset: o.region.Addr()}
			c.events.Note(kind, r.xid, o.segment.Key, len(o.memory), nil)
		}
	}
	return nil
}

func (c *Requester) keyDied(r *request, o *offer, how trace.Kind) {
	if err := o.region.Err(); err != nil {
		r.chunks.lost = err
	}
	o.region = nil
	r.chunks.keys--
	c.events.Note(how, r.xid, o.segment.Key, 0, nil)
}

// revoke ends the keys of a request that the peer has done with.
// ended is the one that the reply ended itself.
func (c *Requester) revoke(r *request, ended *frwr.Region) {
	k := r.chunks
	for i := range k.offers {
		o := &k.offers[i]
		if o.region == nil || c.link.Err() != nil {
			continue
		}
		switch dead, err := c.pool.Revoke(o.region); {
		case err != nil && !dead:
			c.link.Fail(err)
		case dead && o.region == ended:
			c.keyDied(r, o, trace.RemoteInvalidated)
		case dead:
			c.keyDied(r, o, trace.Revoked)
		}
	}
	if k.keys == 0 {
		c.keysDead(r)
	}
}

// Revoked notes that a local invalidation has run.
func (c *Requester) Revoked(region *frwr.Region) {
	r, _ := region.Tag.(*request)
	k := r.chunks
	for i := range k.offers {
		if o := &k.offers[i]; o.region == region {
			c.keyDied(r, o, trace.Revoked)
		}
	}
	if k.keys == 0 {
		c.keysDead(r)
	}
}

// destroyKeys ends a request's keys through the kernel. An invalidation could
// cross the peer's own, and ending a key twice crashes rxe.
func (c *Requester) destroyKeys(r *request) error {
	for i := range r.chunks.offers {
		if o := &r.chunks.offers[i]; o.region != nil {
			if err := c.pool.Destroy(o.region); err != nil && !errors.Is(err, frwr.ErrNotCopiedBack) {
				return err
			}
			c.keyDied(r, o, trace.Revoked)
		}
	}
	return nil
}

// noteRevoked accounts for the keys that died with the pool.
func (c *Requester) noteRevoked(r *request) {
	for i := range r.chunks.offers {
		if o := &r.chunks.offers[i]; o.region != nil {
			c.keyDied(r, o, trace.Revoked)
		}
	}
}
