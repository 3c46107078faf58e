package rpcrdma

import (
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
	quick  fifo[*exchange] // to run in place

	inPlace  *score // of the procedure that is running on the polling goroutine
	runs     uint64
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
		c.quick.push(x)
	} else {
		c.readied = true
		go x.run()
	}
}

// serve runs the handler. done follows it even if the handler ends the goroutine.
func (x *exchange) serve(timed bool, done func(x *exchange, took time.Duration, returned bool)) {
	var began time.Duration
	if timed {
		began = time.Since(epoch)
	}
	returned := false
	defer func() {
		x.planReply()
		var took time.Duration
		if timed {
			took = time.Since(epoch) - began
		}
		done(x, took, returned)
	}()
	oncrpc.Serve(x.conn.ctx, x.conn.handler, &x.request, &x.reply)
	returned = true
}

func (x *exchange) runAside() { x.serve(true, (*exchange).endAside) }

func (x *exchange) endAside(took time.Duration, _ bool) {
	c := x.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	x.score.record(took)
	c.served(x)
}

// served sends a reply from a goroutine that does not poll.
func (c *conn) served(x *exchange) {
	if c.err != nil {
		c.release(x)
		return
	}
	c.replying.push(x)
	if c.pump(); c.quick.len() > 0 || c.draining {
		c.cq.Wake()
	}
}

// runQuick runs the handlers that need no goroutine. It reports false if the
// polling has passed to another goroutine meanwhile.
func (c *conn) runQuick() bool {
	if !c.watching {
		c.watching, c.runsSeen = true, c.runs
		c.watchdog.Reset(watchdogTick)
	}
	for c.quick.len() > 0 && c.err == nil {
		x := c.quick.pop()
		c.inPlace = x.score
		c.runs++
		run := c.runs
		c.mu.Unlock()
		// By convention procedure 0 does nothing, so the watchdog is enough.
		x.serve(x.request.Procedure != 0, (*exchange).endInPlace)
		if c.runs != run || c.inPlace == nil {
			c.served(x)
			return false
		}
		c.inPlace = nil
		c.replying.push(x)
	}
	return true
}

// endInPlace leaves the lock held, unless the goroutine is ending.
func (x *exchange) endInPlace(took time.Duration, returned bool) {
	if !returned {
		x.endAside(watchdogTick, false)
		return
	}
	x.conn.mu.Lock()
	if took > quickRun {
		x.score.record(took)
	}
}

func (c *conn) watch() {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.err != nil && c.inPlace == nil:
	case c.runs != c.runsSeen:
		c.runsSeen = c.runs
		c.watchdog.Reset(watchdogTick)
	case c.inPlace != nil:
		// Those behind it may be just as slow.
		for c.quick.len() > 0 {
			go c.quick.pop().run()
		}
		c.inPlace.record(watchdogTick * 2)
		c.inPlace, c.watching = nil, false
		go c.server.poll(c)
	default:
		c.watching = false
	}
}
