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
	wantedSlots       = 2 * MaxDepth
	wantedOps         = 64
	wantedCachedReply = 1024
	// leastOps is what a RENAME between two directories needs.
	leastOps = 8

	exchangeNonPNFS    = 0x00010000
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
	free        chan slot
	lost        atomic.Bool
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
	if s := c.session.Load(); s != nil && !s.lost.Load() {
		return s, nil
	}
	select {
	case c.recovering <- struct{}{}:
		defer func() { <-c.recovering }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	old := c.session.Load()
	if old != nil && !old.lost.Load() {
		return old, nil
	}
	var wait patience
	for {
		s, err := c.newSession(ctx, old)
		if err == nil {
			c.session.Store(s)
			return s, nil
		}
		if !sessionLost(err) && !refused(err, statusDelay, statusGrace, statusUncachedRetry) {
			return nil, explainRefusal(err)
		}
		if err := c.pause(ctx, &wait, err); err != nil {
			return nil, err
		}
	}
}

func explainRefusal(err error) error {
	if errors.As(err, new(*oncrpc.VersionError)) || errors.Is(err, oncrpc.ErrProgramUnavailable) {
		return fmt.Errorf("NFSv4.1 is not enabled there: %w", err)
	}
	return err
}

// newSession does not reclaim open files after a server's restart. They hold no
// locks, so they lose nothing by going on with the anonymous state ID, and saying
// so at once lets the server end its grace period early.
func (c *Client) newSession(ctx context.Context, old *session) (*session, error) {
	q := newCompound()
	defer q.free()
	clientID, sequence, err := c.exchangeID(ctx, q)
	if err != nil {
		return nil, err
	}
	if old != nil && old.clientID == clientID { // only the session is at fault, and it may still take up room
		q.begin(c.credential)
		q.op(opDestroySession).FixedOpaque(old.id[:])
		c.send(ctx, q)
	}
	s, err := c.createSession(ctx, q, clientID, sequence)
	if err != nil {
		return nil, err
	}
	q.session, q.slot = s, <-s.free
	q.beginSequence(c.credential, repeatable)
	const oneFileSystem = false
	q.op(opReclaimComplete).Bool(oneFileSystem)
	c.send(ctx, q)
	c.endSequence(q)
	if q.result(opReclaimComplete) || refused(q.err, statusCompleteAgain) {
		return s, nil
	}
	return nil, q.err
}

func (c *Client) exchangeID(ctx context.Context, q *compound) (clientID uint64, sequence uint32, err error) {
	q.begin(c.credential)
	e := q.op(opExchangeID)
	e.Uint64(0) // the verifier tells incarnations apart, and no owner has two
	e.String(c.owner)
	e.Uint32(exchangeNonPNFS)
	e.Uint32(stateProtectNone)
	e.Uint32(0)             // no implementation ID
	q.MaxResults += 4 << 10 // the server's four names may have 1 KiB each
	if c.send(ctx, q); q.result(opExchangeID) {
		clientID, sequence = q.Results.Uint64(), q.Results.Uint32()
	}
	return clientID, sequence, q.outcome()
}

func (c *Client) createSession(ctx context.Context, q *compound, clientID uint64, sequence uint32) (*session, error) {
	size := uint32(max(c.config.BlockSize, listingSize) + pageSize)
	q.begin(c.credential)
	e := q.op(opCreateSession)
	e.Uint64(clientID)
	e.Uint32(sequence)
	e.Uint32(sessionBackChannel)
	channel{maxRequest: size, maxReply: size, maxCachedReply: wantedCachedReply, maxOps: wantedOps, slots: wantedSlots}.encode(e)
	callbackChannel.encode(e)
	e.Uint32(callbackProgram)
	e.Uint32(1) // one way to authenticate callbacks
	e.Uint32(uint32(oncrpc.FlavorSys))
	e.FixedOpaque(c.credential.Body)
	if c.send(ctx, q); !q.result(opCreateSession) {
		return nil, q.err
	}
	s, d := &session{clientID: clientID}, &q.Results
	copy(s.id[:], d.FixedOpaque(sessionIDLen))
	d.Uint32() // the sequence
	s.backChannel, s.fore = d.Uint32()&sessionBackChannel != 0, decodeChannel(d)
	if s.fore.slots == 0 || s.fore.maxOps < leastOps || min(s.fore.maxRequest, s.fore.maxReply) < pageSize {
		q.reject("its session is too small to use: %+v", s.fore)
	}
	if q.outcome() != nil {
		return nil, q.err
	}
	s.fore.slots, s.fore.maxOps = min(s.fore.slots, wantedSlots), min(s.fore.maxOps, wantedOps)
	s.free = make(chan slot, s.fore.slots)
	for id := range s.fore.slots {
		s.free <- slot{id: id, sequence: 1}
	}
	return s, nil
}
