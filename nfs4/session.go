package nfs4

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	pageSize = 4096
	// messageOverhead is what a READ or WRITE needs beyond its data, with the
	// longest credential and file handle.
	messageOverhead = 1024

	// What the client asks of a session. nfsd grants more slots for smaller
	// cached replies, and ours are small.
	maxSlots          = 2 * MaxDepth
	wantedOps         = 64
	wantedCachedReply = 1024
	// leastOps is what a RENAME between two directories needs.
	leastOps = 8

	exchangeNonPNFS    = 0x00010000
	exchangeConfirmed  = 0x80000000
	stateProtectNone   = 0
	sessionBackChannel = 0x2
	bindForeOrBoth     = 0x3
)

// session is one NFSv4.1 session. A lost one is replaced, never mended.
type session struct {
	id          [sessionIDLen]byte
	clientID    uint64
	fore        channel
	backChannel bool
	slots       *slotTable // closed when the session is lost
	// callbackFault says that the server cannot use the back channel again.
	callbackFault atomic.Bool
}

// registration is what the server knows the client by, from session to session.
type registration struct {
	owner    string // names this client, and no other
	clientID uint64
	sequence uint32   // of the next CREATE_SESSION
	last     *session // until it is destroyed
}

// channel is channel_attrs4.
type channel struct {
	maxRequest, maxReply, maxCachedReply, maxOps, slots uint32
}

func (a channel) encode(e *oncrpc.Encoder) {
	const headerPad, readDepths = 0, 0
	for _, word := range []uint32{headerPad, a.maxRequest, a.maxReply, a.maxCachedReply, a.maxOps, a.slots, readDepths} {
		e.Uint32(word)
	}
}

func decodeChannel(d *oncrpc.Decoder) channel {
	d.Uint32() // the header pad
	a := channel{d.Uint32(), d.Uint32(), d.Uint32(), d.Uint32(), d.Uint32()}
	d.FixedOpaque(4 * d.Count(4))
	return a
}

// currentSession returns the session, after making a new one if it is lost.
func (c *Client) currentSession(ctx context.Context) (*session, error) {
	if err := c.usable(ctx); err != nil {
		return nil, err
	}
	if s := c.session.Load(); s != nil && !s.slots.isClosed() {
		return s, nil
	}
	select {
	case c.recovering <- struct{}{}:
		defer func() { <-c.recovering }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	for retries := (retrier{}); c.usable(ctx) == nil; {
		if s := c.session.Load(); s != nil && !s.slots.isClosed() {
			return s, nil
		}
		s, err := c.newSession(ctx)
		if err == nil {
			c.adopt(s)
			return s, nil
		}
		if !transient(err, false) && !refused(err, StatusBackChannelBusy) {
			return nil, c.explainRefusal(err)
		}
		if err := c.pause(ctx, &retries, err); err != nil {
			return nil, err
		}
	}
	return nil, c.usable(ctx)
}

func (c *Client) adopt(s *session) {
	c.written.risks.Add(1)
	c.session.Store(s)
	if c.life.Err() != nil { // stop has closed the one before
		s.slots.close()
	}
}

func (c *Client) explainRefusal(err error) error {
	absent := errors.As(err, new(*oncrpc.VersionError)) || errors.Is(err, oncrpc.ErrProgramUnavailable)
	switch {
	case !absent && !refused(err, StatusMinorVersion):
		return err
	case c.config.TCP:
		return fmt.Errorf("%w; enable NFSv4.1 there", err)
	}
	return fmt.Errorf("%w; enable NFSv4.1 there, or use TCP: NFS-Ganesha offers only versions 3 and 4.0 over RDMA", err)
}

// newSession does not reclaim open files after a server's restart. They hold no
// locks, so they lose nothing by going on with the anonymous state ID, and saying
// so at once lets the server end its grace period early.
func (c *Client) newSession(ctx context.Context) (*session, error) {
	q := newCompound()
	defer q.free()
	if err := c.exchangeID(ctx, q); err != nil {
		return nil, err
	}
	if err := c.destroyLastSession(ctx, q); err != nil {
		return nil, err
	}
	s, err := c.createSession(ctx, q)
	if err != nil {
		return nil, err
	}
	c.registration.last = s
	q.session = s
	q.slot, _ = s.slots.acquire(ctx) // all are free
	q.beginSequence(c.credential, repeatable)
	const oneFileSystem = false
	q.op(opReclaimComplete).Bool(oneFileSystem)
	c.runInSlot(ctx, q)
	if q.result(opReclaimComplete) || refused(q.err, StatusCompleteAgain) {
		return s, nil
	}
	s.slots.close()
	return nil, q.err
}

func (c *Client) exchangeID(ctx context.Context, q *compound) error {
	r := &c.registration
	q.begin(c.credential)
	e := q.op(opExchangeID)
	e.Uint64(0) // the verifier tells incarnations apart, and no owner has two
	e.String(r.owner)
	e.Uint32(exchangeNonPNFS)
	e.Uint32(stateProtectNone)
	e.Uint32(0)             // no implementation ID
	q.MaxResults += 4 << 10 // the server's four names may have 1 KiB each
	if c.send(ctx, q); !q.result(opExchangeID) {
		return q.err
	}
	clientID, sequence, flags := q.Results.Uint64(), q.Results.Uint32(), q.Results.Uint32()
	if q.outcome() != nil {
		return q.err
	}
	// A confirmed client goes on from its own count (RFC 8881, section 18.35.3).
	if flags&exchangeConfirmed == 0 || clientID != r.clientID {
		r.sequence = sequence
	}
	if clientID != r.clientID {
		r.clientID, r.last = clientID, nil
	}
	return nil
}

// destroyLastSession ends a session that the server may still have. Linux's server
// answers DELAY until its calls have ended, so none runs after one of the next.
func (c *Client) destroyLastSession(ctx context.Context, q *compound) error {
	last := c.registration.last
	if last == nil {
		return nil
	}
	q.begin(c.credential)
	q.op(opDestroySession).FixedOpaque(last.id[:])
	if c.send(ctx, q); !q.result(opDestroySession) && (!isRefusal(q.err) || refused(q.err, StatusDelay, StatusBackChannelBusy)) {
		return q.err
	}
	c.registration.last = nil
	return nil
}

func (c *Client) createSession(ctx context.Context, q *compound) (*session, error) {
	r := &c.registration
	size := uint32(max(c.config.BlockSize, listingSize) + pageSize)
	q.begin(c.credential)
	e := q.op(opCreateSession)
	e.Uint64(r.clientID)
	e.Uint32(r.sequence)
	e.Uint32(sessionBackChannel)
	channel{maxRequest: size, maxReply: size, maxCachedReply: wantedCachedReply, maxOps: wantedOps, slots: maxSlots}.encode(e)
	callbackChannel.encode(e)
	e.Uint32(callbackProgram)
	e.Uint32(1) // one way to authenticate callbacks
	e.Uint32(uint32(oncrpc.FlavorSys))
	e.FixedOpaque(c.credential.Body)
	c.send(ctx, q)
	// The server keeps its answer under the number, unless it is one of these. With no
	// answer the number stays, and the next call is a retry (RFC 8881, section 18.36.4).
	if q.result(opCreateSession) || isRefusal(q.err) && !refused(q.err, StatusDelay, StatusStaleClientID, StatusMisordered) {
		r.sequence++
	}
	if q.err != nil {
		return nil, q.err
	}
	s, d := &session{clientID: r.clientID}, &q.Results
	copy(s.id[:], d.FixedOpaque(sessionIDLen))
	d.Uint32() // the sequence
	s.backChannel, s.fore = d.Uint32()&sessionBackChannel != 0, decodeChannel(d)
	if s.fore.slots == 0 || s.fore.maxOps < leastOps || min(s.fore.maxRequest, s.fore.maxReply) < pageSize {
		q.reject("its session is too small to use: %+v", s.fore)
	}
	if q.outcome() != nil {
		return nil, q.err
	}
	s.slots, s.fore.maxOps = newSlotTable(s.fore.slots), min(s.fore.maxOps, wantedOps)
	return s, nil
}
