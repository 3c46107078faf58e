package rpcrdma

import (
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// Handing a call to a goroutine costs more than many handlers do. So a server
// runs a procedure on the polling goroutine once it has proved quick, and on a
// goroutine of its own otherwise. If such a run blocks after all, a watchdog
// gives the polling to a new goroutine.
const (
	quickRun = 20 * time.Microsecond
	// trusted is the score from which a procedure runs in place. A quick run
	// adds one. A slow one takes away in proportion to the delay that it could
	// have caused, which bounds the share of time that other calls lose.
	trusted    = 8
	maxPenalty = 4096
	// watchdogTick is half the longest that a blocked run holds up the others.
	watchdogTick = 5 * time.Millisecond
)

// runner decides where a connection's handlers run.
type runner struct {
	scores [32]score
	quick  []*exchange // to run in place

	inPlace    []*exchange // being run by the polling goroutine
	spareBatch []*exchange
	// runs counts those that have ended. Whoever raises it, the polling goroutine
	// or the watchdog, has the rest of inPlace.
	runs     atomic.Uint64
	firstRun uint64 // that of inPlace[0]
	runsSeen uint64 // at the watchdog's last tick
	watchdog *time.Timer
	watching bool
}

type procedure struct{ program, version, number uint32 }

type score struct {
	procedure procedure
	points    int
}

func (r *runner) scoreOf(request *oncrpc.Request) *score {
	p := procedure{request.Program, request.Version, request.Procedure}
	s := &r.scores[(p.program*7+p.version*11+p.number)%uint32(len(r.scores))]
	if s.procedure != p {
		*s = score{procedure: p}
	}
	return s
}

func (s *score) record(took time.Duration) {
	if took <= quickRun {
		s.points = min(s.points+1, trusted)
	} else {
		s.points = min(s.points, trusted-int(min(trusted*took/quickRun, maxPenalty)))
	}
}

// epoch makes reading the clock one monotonic reading, where time.Now takes two.
var epoch = time.Now()

// start gets the handler run for a call that is whole.
func (c *conn) start(x *exchange) {
	x.request.Parse(x.message)
	if x.score = c.scoreOf(&x.request); c.server != nil && x.score.points >= trusted {
		c.quick = append(c.quick, x)
	} else {
		c.readied = true
		go x.run()
	}
}

func (x *exchange) serve() { oncrpc.Serve(x.conn.ctx, x.conn.handler, &x.request, &x.reply) }

func (x *exchange) runAside() {
	began := time.Since(epoch)
	defer x.endAside(began) // since a handler may end its goroutine
	x.serve()
}

// endAside sends a reply from a goroutine that does not poll.
func (x *exchange) endAside(began time.Duration) {
	x.planReply()
	took := time.Since(epoch) - began
	c := x.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	x.score.record(took)
	if c.err != nil {
		c.release(x)
		c.returnLease()
		return
	}
	c.replying.push(x)
	if c.pump(); len(c.quick) > 0 || c.draining {
		c.cq.Wake()
	}
}

// runQuick runs the handlers that need no goroutine, with the lock released. It
// reports false, and leaves it released, if the polling has passed to another
// goroutine meanwhile.
func (c *conn) runQuick() bool {
	batch, first := c.quick, c.runs.Load()
	c.inPlace, c.quick, c.firstRun = batch, c.spareBatch[:0], first
	if !c.watching {
		c.watching, c.runsSeen = true, first-1
		c.watchdog.Reset(watchdogTick)
	}
	c.mu.Unlock()
	took, kept := c.runBatch(batch, first)
	if !kept {
		return false
	}
	c.mu.Lock()
	each := took / time.Duration(len(batch))
	for _, x := range batch {
		if each > quickRun {
			x.score.record(each)
		}
		c.replying.push(x)
	}
	c.inPlace, c.spareBatch = nil, batch
	return true
}

func (c *conn) runBatch(batch []*exchange, run uint64) (took time.Duration, kept bool) {
	var began time.Duration
	var x *exchange
	defer func() {
		if kept {
			return
		}
		// Either the watchdog has replaced this goroutine, or the handler ends it.
		c.mu.Lock()
		c.replacePoller(run)
		c.mu.Unlock()
		x.endAside(time.Since(epoch) - 2*watchdogTick)
	}()
	for _, x = range batch {
		// By convention procedure 0 does nothing, so the watchdog is enough.
		if began == 0 && x.request.Procedure != 0 {
			began = time.Since(epoch)
		}
		x.serve()
		x.planReply()
		if !c.runs.CompareAndSwap(run, run+1) {
			return 0, false
		}
		run++
	}
	if began != 0 {
		took = time.Since(epoch) - began
	}
	return took, true
}

// replacePoller starts a new polling goroutine, unless the given run has ended.
// The old one is left with that run's exchange alone.
func (c *conn) replacePoller(run uint64) {
	stuck := run - c.firstRun
	if stuck >= uint64(len(c.inPlace)) || !c.runs.CompareAndSwap(run, run+1) {
		return
	}
	for _, x := range c.inPlace[:stuck] {
		c.replying.push(x)
	}
	c.inPlace[stuck].score.record(2 * watchdogTick)
	// Those behind it may be just as slow.
	for _, x := range c.inPlace[stuck+1:] {
		go x.run()
	}
	c.inPlace, c.spareBatch = nil, nil
	go c.server.poll(c)
}

func (c *conn) watch() {
	c.mu.Lock()
	defer c.mu.Unlock()
	runs := c.runs.Load()
	if runs == c.runsSeen {
		c.replacePoller(runs)
	}
	if c.watching = runs != c.runsSeen || c.inPlace != nil; c.watching {
		c.runsSeen = runs
		c.watchdog.Reset(watchdogTick)
	}
}
