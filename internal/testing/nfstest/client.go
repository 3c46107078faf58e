package nfstest

import (
	"maps"
	"slices"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// client is the record of RFC 8881, section 18.36.4.
type client struct {
	id       uint64
	sequence uint32 // of its last CREATE_SESSION
	created  []byte // the result of that; nil until it is confirmed
}

func (c *compound) exchangeID(e *oncrpc.Encoder) {
	c.args.Uint64()
	owner := c.args.Text()
	if c.clients[owner] == nil {
		c.serial++
		c.clients[owner] = &client{id: c.serial}
	}
	// As FreeBSD does, it gives a confirmed client a sequence number of no use.
	sequence, flags := uint32(1), uint32(0)
	if c.clients[owner].created != nil {
		sequence, flags = 0, 0x80000000
	}
	e.Uint64(c.clients[owner].id)
	writeWords(e, sequence, flags, 0, 0, 0, 0, 0, 0)
}

func (c *compound) createSession(e *oncrpc.Encoder) (status uint32) {
	d := c.args
	id, sequence := d.Uint64(), d.Uint32()
	clients := slices.Collect(maps.Values(c.clients))
	i := slices.IndexFunc(clients, func(known *client) bool { return known.id == id })
	if i < 0 {
		return StaleClientID
	}
	owner := clients[i]
	if sequence == owner.sequence && owner.created != nil {
		e.FixedOpaque(owner.created)
		return 0
	}
	if sequence != owner.sequence+1 {
		return Misordered
	}
	c.back = &session{id: c.newID(), slots: make([]slot, c.Slots), peer: c.peer}
	c.sessions[c.back.id] = c.back
	d.FixedOpaque(8)
	const withBackChannel = 2
	e.FixedOpaque(c.back.id[:])
	writeWords(e, sequence, withBackChannel, 0, d.Uint32(), d.Uint32(), d.Uint32(), c.MaxOps, c.Slots, 0, 0, 2048, 2048, 0, 2, 1, 0)
	owner.sequence, owner.created = sequence, e.Bytes()
	return 0
}

// ExpireLeases forgets every client, and keeps their data. Like nfsd, it does not
// while a call is running.
func (s *Server) ExpireLeases() {
	s.Locked(func() {
		if !slices.ContainsFunc(slices.Collect(maps.Values(s.sessions)), (*session).busy) {
			s.forgetClients()
		}
	})
}

func (s *Server) forgetClients() {
	s.clients, s.sessions, s.states = map[string]*client{}, map[[16]byte]*session{}, map[[16]byte]bool{}
}
