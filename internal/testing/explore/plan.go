package explore

import (
	"math/rand/v2"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// trouble is a set of kinds of things that go wrong.
type trouble uint16

const (
	delays     trouble = 1 << iota // requests, completions and connection events come late
	duplicates                     // completions come twice
	cancels
	closes    // of clients
	shutdowns // that are graceful, with a new server at once
	restarts
	flushes
	losses // of messages, and of the link
	strayEvents
	removals
	failedSyscalls

	troubleKinds = iota

	// everyday troubles are no faults.
	everyday = duplicates | cancels | closes | shutdowns
)

// plan is what a seed fixes before anything runs. Each seed has only some kinds
// of trouble, since a rare kind gets further when the others do not interfere.
type plan struct {
	seed          uint64
	troubles      trouble
	actions       int
	largestBatch  int
	slowOneIn     int  // of the handlers
	unmarkedOneIn int  // of the calls; the others are idempotent
	stepped       bool // the adapter moves only when the schedule says so
	timely        bool // or when time passes, so that the steps delay nothing
	foreign       bool // the server has no control messages

	host     sim.Config
	address  string
	wildcard bool
	clients  int
	strategy frwr.Strategy
	traced   bool

	// limits holds only the server's limits.
	limits rpcrdma.ServerConfig

	clientCredits, serverCredits int
	clientInline, serverInline   int

	// failCall, if not zero, is the one system call to fail, counted from the start.
	failCall int
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func oneIn(r *rand.Rand, n int) bool { return r.IntN(n) == 0 }

// pause is about scale long. Its odd nanoseconds keep timers from falling due together.
func pause(r *rand.Rand, scale time.Duration) time.Duration {
	return scale/2 + time.Duration(r.Int64N(int64(scale)))
}

func newPlan(seed uint64) plan {
	r := rand.New(rand.NewPCG(seed, 0))
	p := plan{
		seed: seed, actions: 20 + r.IntN(80), stepped: !oneIn(r, 3),
		address: pick(r, "192.0.2.1", "[::ffff:192.0.2.1]", "[2001:db8::1]"), wildcard: oneIn(r, 2),
		clients: pick(r, 1, 1, 2), strategy: pick(r, frwr.Windows, frwr.Windows, frwr.PerCall), traced: !oneIn(r, 4),
		clientCredits: pick(r, 1, 2, 4, 16, 128), serverCredits: pick(r, 1, 2, 4, 16, 128),
		clientInline: pick(r, 1<<10, 4<<10), serverInline: pick(r, 1<<10, 4<<10),
	}
	p.host.Devices = []sim.DeviceConfig{{InfiniBand: oneIn(r, 8), NoWriteCombining: oneIn(r, 4)}}
	if oneIn(r, 4) {
		p.host.LockLimit = 4 << 20
	}
	if p.largestBatch = 12; oneIn(r, 16) {
		// Enough at once to fill a send queue, so that posts fail.
		p.largestBatch, p.clientCredits, p.serverCredits, p.actions = 150, 128, 128, p.actions/2
	}
	rarity := pick(r, 2, 4, 8)
	for kind := range troubleKinds {
		if oneIn(r, rarity) {
			p.troubles |= 1 << kind
		}
	}
	if oneIn(r, 4) {
		p.limits.MaxBuffered, p.limits.MaxPinned = pick[int64](r, 8<<10, 64<<10, 1<<20), pick[int64](r, 1, 256<<10)
	}
	if oneIn(r, 4) {
		p.limits.MaxHandlers = pick(r, 1, 2, 6)
	}
	// Only after a run of quick calls does a handler begin on the polling goroutine.
	p.slowOneIn = pick(r, 4, 4, 20)
	// With a foreign server, only a run of idempotent calls lends its buffers.
	p.unmarkedOneIn = pick(r, 2, 2, 8)
	p.foreign, p.timely = oneIn(r, 3), oneIn(r, 4)
	if oneIn(r, 4) {
		// The most can be checked when nothing goes wrong.
		p.troubles, p.timely = p.troubles&everyday|pick(r, cancels, cancels, shutdowns), true
	}
	if p.has(losses) && oneIn(r, 2) {
		p.limits.StallTimeout, p.limits.IdleTimeout = pause(r, 200*time.Millisecond), pause(r, time.Second)
		p.limits.MaxConnections = p.clients + r.IntN(2)
	}
	return p
}

func (p *plan) has(t trouble) bool { return p.troubles&t != 0 }

// hasOnly tells whether nothing else goes wrong.
func (p *plan) hasOnly(t trouble) bool { return p.troubles&^t == 0 && p.failCall == 0 }

// smooth tells whether the server is Verbena, and every message reaches it in no time.
func (p *plan) smooth() bool { return !p.foreign && p.hasOnly(everyday) && (p.timely || !p.stepped) }

// independent tells whether a call may fail only if it was cancelled, or its client closed.
func (p *plan) independent() bool {
	if p.foreign {
		return p.hasOnly(delays | everyday&^shutdowns)
	}
	// A delay beyond CancelGrace makes the server a silent one.
	return p.smooth() || p.hasOnly(delays|everyday&^cancels)
}
