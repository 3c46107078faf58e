package nfstest

import (
	"cmp"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/verbena-rdma/verbena/oncrpc"
)

type session struct {
	id    [16]byte
	slots []slot
	peer  oncrpc.Peer // for callbacks
}

func (s *session) busy() bool {
	return slices.ContainsFunc(s.slots, func(each slot) bool { return each.busy })
}

// slot follows RFC 8881, section 2.10.6, with the choices that nfsd makes.
type slot struct {
	sequence, ops uint32
	busy, keep    bool
	cached        *outcome
}

func (s *slot) finish(out *outcome) {
	if s.busy, s.cached = false, nil; s.keep {
		s.cached = out
	}
}

// outcome is the results of a COMPOUND.
type outcome struct {
	status  uint32
	results []result
}

type result struct {
	op, status uint32
	body       oncrpc.Encoder
	bulk       []byte // follows body, if it is not nil
}

func (o *outcome) writeTo(reply *oncrpc.Reply) {
	writeWords(&reply.Encoder, o.status, 0, uint32(len(o.results)))
	for _, r := range o.results {
		writeWords(&reply.Encoder, r.op, r.status)
		if reply.FixedOpaque(r.body.Bytes()); r.bulk != nil {
			reply.Bulk(r.bulk)
		}
	}
}

// compound is a call being run.
type compound struct {
	*Server
	args      *oncrpc.Decoder
	peer      oncrpc.Peer
	ops       uint32
	startedIn uint64 // which boot

	slot           *slot
	replay         *outcome
	current, saved *Node
	state          [16]byte
	lastOp         uint32
	lastN          int
}

func (c *compound) run() *outcome {
	out := new(outcome)
	for len(out.results) < int(c.ops) && out.status == 0 {
		r := result{op: c.args.Uint32()}
		c.Locked(func() {
			c.counts[r.op]++
			c.lastOp, c.lastN = r.op, c.counts[r.op]
		})
		if c.Before != nil {
			r.status = c.Before(r.op, c.lastN)
		}
		if r.status == 0 {
			c.Locked(func() { r.status = c.sessionOp(&r) })
		}
		if c.replay != nil {
			return c.replay
		}
		out.status, out.results = r.status, append(out.results, r)
	}
	return out
}

func (c *compound) newID() (id [16]byte) {
	c.serial++
	binary.BigEndian.PutUint64(id[8:], c.serial)
	return id
}

func (c *compound) readID() (id [16]byte) {
	copy(id[:], c.args.FixedOpaque(len(id)))
	return id
}

func (c *compound) sessionOp(r *result) (status uint32) {
	if c.startedIn != c.boot {
		return BadSession // its connection has gone too
	}
	switch d, e := c.args, &r.body; r.op {
	case ExchangeID:
		c.exchangeID(e)
	case CreateSession:
		return c.createSession(e)
	case BindConn:
		s := c.sessions[c.readID()]
		if s == nil {
			return BadSession
		}
		s.peer = c.peer
		e.FixedOpaque(s.id[:])
		writeWords(e, 3, 0)
	case DestroySession:
		id := c.readID()
		if s := c.sessions[id]; s != nil && s.busy() {
			return Delay
		}
		delete(c.sessions, id)
	case DestroyClientID:
		id := d.Uint64()
		maps.DeleteFunc(c.clients, func(_ string, known *client) bool { return known.id == id })
	case ReclaimComplete:
	case Sequence:
		return c.sequence(e)
	default:
		return c.fileOp(r)
	}
	return 0
}

func (c *compound) sequence(e *oncrpc.Encoder) (status uint32) {
	s, sequence, id := c.sessions[c.readID()], c.args.Uint32(), c.args.Uint32()
	c.args.Uint32()
	keep := c.args.Bool()
	switch {
	case s == nil:
		return BadSession
	case id >= c.Slots:
		return BadSlot
	case c.ops > c.MaxOps:
		return TooManyOps
	}
	var flags uint32
	if s.peer == nil {
		flags = 1 // SEQ4_STATUS_CB_PATH_DOWN
	}
	var body oncrpc.Encoder
	body.FixedOpaque(s.id[:])
	writeWords(&body, sequence, id, cmp.Or(c.enforced, c.Slots)-1, cmp.Or(c.target, c.Slots)-1, flags)
	switch slot := &s.slots[id]; {
	case slot.busy && sequence == slot.sequence:
		return c.BusyStatus
	case !slot.busy && sequence == slot.sequence+1 && id >= cmp.Or(c.enforced, c.Slots):
		return BadSlot
	case !slot.busy && sequence == slot.sequence+1:
		slot.sequence, slot.ops, slot.busy, slot.keep = sequence, c.ops, true, keep
		c.slot, *e = slot, body
	case sequence != slot.sequence:
		return Misordered
	case keep != slot.keep || c.ops != slot.ops || c.ops == 1:
		return FalseRetry
	case slot.cached != nil:
		c.replay = slot.cached
	default:
		c.replay = &outcome{UncachedRetry, []result{{op: Sequence, body: body}, {op: c.args.Uint32(), status: UncachedRetry}}}
	}
	return 0
}
