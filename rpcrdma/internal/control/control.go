// Package control is the messages that two Verbena peers exchange beside their calls:
// inline RPCs to a reserved program, which the transport answers. No other peer sees one.
//
//	Procedure  From         Arguments                        Reply
//	Cancel     either side  the XIDs of calls, as an array   none but the header
//	Shrink     the client   none                             whether another would free memory
//	GoingAway  the server   how many calls it has accepted   not answered
//	Grow       the client   the credits that it wants        the grant
//
// A side has one call in flight, so each keeps [Slots] receives outside all grants.
package control

import (
	"encoding/binary"
	"slices"

	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/link"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// Program lies in the range that RFC 5531 leaves to local use.
	Program = 0x3f565242
	version = 1
	// Slots is for the peer's call, the reply to ours, and GoingAway.
	Slots = 3
	// maxCancels fit the smallest inline threshold.
	maxCancels    = 200
	programOffset = 12
)

// Procedure names a message.
type Procedure uint32

const (
	None Procedure = iota
	Cancel
	Shrink
	GoingAway
	Grow
)

// The answers to a cancelled call. They are refusals of its credentials, since every
// reply that RFC 5531 lets a server accept could be the call's real one.
const (
	CancelledUnrun   oncrpc.AuthError = 0x56524200
	CancelledRunning oncrpc.AuthError = 0x56524201
)

// IsCall tells whether an RPC call is for the control program.
func IsCall(message []byte) bool {
	return len(message) >= programOffset+4 && binary.BigEndian.Uint32(message[programOffset:]) == Program
}

// Message is a call from the peer.
type Message struct {
	Procedure Procedure
	XIDs      []uint32 // of Cancel, in ascending order
	Accepted  uint32   // of GoingAway
	Credits   uint32   // of Grow
}

// Channel is one side's end. The link's lock guards it.
type Channel struct {
	link   *link.Link
	newXID func() uint32
	grant  func() uint32

	cancels      []uint32
	wanted       uint32 // for Grow, or zero
	shrinkDue    bool
	goingAwayDue bool
	accepted     uint32

	sent    Procedure // in flight
	sentXID uint32

	owed    Procedure // the reply that the peer waits for
	owedXID uint32

	due bool // any of the above may be
}

// NewChannel takes the source of XIDs, and of the grant that a reply would carry now.
func NewChannel(l *link.Link, newXID, grant func() uint32) *Channel {
	return &Channel{link: l, newXID: newXID, grant: grant}
}

// Cancel asks the peer to end a call.
func (c *Channel) Cancel(xid uint32) { c.cancels, c.due = append(c.cancels, xid), true }

// Shrink tells the server that the client is back to its first grant.
func (c *Channel) Shrink() { c.shrinkDue, c.wanted, c.due = true, 0, true }

// Grow asks the server for credits.
func (c *Channel) Grow(credits uint32) { c.wanted, c.due = credits, true }

// GoAway tells the client that calls beyond the first accepted ones never run.
func (c *Channel) GoAway(accepted uint32) { c.goingAwayDue, c.accepted, c.due = true, accepted, true }

// Due tells whether a message has yet to be sent.
func (c *Channel) Due() bool { return c.due }

// Busy tells whether a message has yet to be sent or answered.
func (c *Channel) Busy() bool { return c.due || c.sent != None }

// Receive takes a call for which IsCall holds. One that it does not understand has the
// procedure None, and gets an empty reply.
func (c *Channel) Receive(message []byte) (m Message) {
	var request oncrpc.Request
	request.Parse(message)
	switch m.Procedure = Procedure(request.Procedure); m.Procedure {
	case Cancel:
		for range request.Args.Count(4) {
			m.XIDs = append(m.XIDs, request.Args.Uint32())
		}
		slices.Sort(m.XIDs)
	case GoingAway:
		m.Accepted = request.Args.Uint32()
	case Grow:
		m.Credits = request.Args.Uint32()
	}
	if request.Version != version || request.Args.Err() != nil || m.Procedure > Grow {
		m = Message{}
	}
	if m.Procedure != GoingAway {
		c.owed, c.owedXID, c.due = max(m.Procedure, Cancel), request.XID, true
	}
	return m
}

// Answer takes a reply, and returns the procedure that it ends, or None, and its result.
func (c *Channel) Answer(xid uint32, message []byte) (ended Procedure, result uint32) {
	if c.sent == None || xid != c.sentXID {
		return None, 0
	}
	var call oncrpc.Call
	call.SetReply(message, nil)
	ended, c.sent, c.due = c.sent, None, true
	return ended, call.Results.Uint32()
}

// Send adds the messages that are due, as far as there is room.
func (c *Channel) Send() {
	for c.due {
		if c.owed == None && !c.goingAwayDue && (c.sent != None || len(c.cancels) == 0 && c.wanted == 0 && !c.shrinkDue) {
			c.due = false
			return
		}
		space := c.link.MessageSpace()
		if space == nil {
			return
		}
		c.link.AddRing(uverbs.OpSend, c.appendNext(space), false)
	}
}

// appendNext appends the most urgent message. Its credits mean nothing.
func (c *Channel) appendNext(dst []byte) []byte {
	if c.owed != None {
		var reply oncrpc.Reply
		switch c.owed {
		case Shrink:
			reply.Bool(c.link.HasSurplus())
		case Grow:
			reply.Uint32(c.grant())
		}
		c.owed = None
		return reply.AppendTo(reply.AppendHeader(wire.BeginPlain(dst, c.owedXID, 1), c.owedXID))
	}
	call, xid := oncrpc.Call{Program: Program, Version: version}, c.newXID()
	switch {
	case c.goingAwayDue:
		call.Procedure, c.goingAwayDue = uint32(GoingAway), false
		call.Args.Uint32(c.accepted)
	case len(c.cancels) > 0:
		n := min(len(c.cancels), maxCancels)
		call.Procedure, c.sent, c.sentXID = uint32(Cancel), Cancel, xid
		call.Args.Uint32(uint32(n))
		for _, cancelled := range c.cancels[:n] {
			call.Args.Uint32(cancelled)
		}
		c.cancels = slices.Delete(c.cancels, 0, n)
	case c.wanted > 0:
		call.Args.Uint32(c.wanted)
		call.Procedure, c.sent, c.sentXID, c.wanted = uint32(Grow), Grow, xid, 0
	default:
		call.Procedure, c.sent, c.sentXID, c.shrinkDue = uint32(Shrink), Shrink, xid, false
	}
	return call.Args.AppendTo(call.AppendHeader(wire.BeginPlain(dst, xid, 1), xid))
}
