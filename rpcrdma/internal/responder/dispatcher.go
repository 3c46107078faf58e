package responder

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/queues"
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

// dispatcher decides where a connection's handlers run.
type dispatcher struct {
	responder *Responder
	lock      *sync.Mutex
	newPoller func() // nil if no handler runs in place

	scores [32]score
	quick  []*Exchange // to run in place

	inPlace    []*Exchange // being run by the polling goroutine
	spareBatch []*Exchange
	// runs counts those that have ended. Whoever raises it, the polling goroutine
	// or the watchdog, has the rest of inPlace.
	runs     atomic.Uint64
	firstRun uint64 // that of inPlace[0]
	runsSeen uint64 // at the watchdog's last tick
	watchdog *time.Timer
	watching bool
}

func (d *dispatcher) init(r *Responder, lock *sync.Mutex, newPoller func()) {
	d.responder, d.lock, d.newPoller, d.watchdog = r, lock, newPoller, queues.StoppedTimer(d.watch)
}

type procedure struct{ program, version, number uint32 }

type score struct {
	procedure procedure
	points    int
}

// trusts tells whether a call may run in place.
func (d *dispatcher) trusts(x *Exchange) bool {
	p := procedure{x.request.Program, x.request.Version, x.request.Procedure}
	x.score = &d.scores[(p.program*7+p.version*11+p.number)%uint32(len(d.scores))]
	if x.score.procedure != p {
		*x.score = score{procedure: p}
	}
	return x.score.points >= trusted && d.newPoller != nil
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

func (d *dispatcher) runInPlace(x *Exchange) { d.quick = append(d.quick, x) }

func (d *dispatcher) hasQuick() bool { return len(d.quick) > 0 }

// withdraw takes back a call that was to run in place, unless it has begun.
func (d *dispatcher) withdraw(x *Exchange) bool {
	i := slices.Index(d.quick, x)
	if i >= 0 {
		d.quick = slices.Delete(d.quick, i, i+1)
	}
	return i >= 0
}

// end passes on the calls that have not begun.
func (d *dispatcher) end(release func(*Exchange)) {
	d.watchdog.Stop()
	for _, x := range d.quick {
		release(x)
	}
	d.quick = nil
}

func (d *dispatcher) runAside(x *Exchange) {
	began := time.Since(epoch)
	defer d.endAside(x, began) // since a handler may end its goroutine
	d.responder.serve(x)
}

// endAside sends a reply from a goroutine that does not poll.
func (d *dispatcher) endAside(x *Exchange, began time.Duration) {
	x.planReply()
	took := time.Since(epoch) - began
	d.lock.Lock()
	defer d.lock.Unlock()
	x.score.record(took)
	d.responder.handled(x)
	d.responder.replied()
}

func (d *dispatcher) runQuick() bool {
	batch, first := d.quick, d.runs.Load()
	d.inPlace, d.quick, d.firstRun = batch, d.spareBatch[:0], first
	if !d.watching {
		d.watching, d.runsSeen = true, first-1
		d.watchdog.Reset(watchdogTick)
	}
	d.lock.Unlock()
	took, kept := d.runBatch(batch, first)
	if !kept {
		return false
	}
	d.lock.Lock()
	each := took / time.Duration(len(batch))
	for _, x := range batch {
		if each > quickRun {
			x.score.record(each)
		}
		d.responder.handled(x)
	}
	d.inPlace, d.spareBatch = nil, batch
	return true
}

func (d *dispatcher) runBatch(batch []*Exchange, run uint64) (took time.Duration, kept bool) {
	var began time.Duration
	var x *Exchange
	defer func() {
		if kept {
			return
		}
		// Either the watchdog has replaced this goroutine, or the handler ends it.
		d.lock.Lock()
		d.replacePoller(run)
		d.lock.Unlock()
		d.endAside(x, time.Since(epoch)-2*watchdogTick)
	}()
	for _, x = range batch {
		// By convention procedure 0 does nothing, so the watchdog is enough.
		if began == 0 && x.request.Procedure != 0 {
			began = time.Since(epoch)
		}
		d.responder.serve(x)
		if x.header.HasChunks() {
			x.planReply() // which may copy much, so it is done with no lock
		}
		if !d.runs.CompareAndSwap(run, run+1) {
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
func (d *dispatcher) replacePoller(run uint64) {
	stuck := run - d.firstRun
	if stuck >= uint64(len(d.inPlace)) || !d.runs.CompareAndSwap(run, run+1) {
		return
	}
	for _, x := range d.inPlace[:stuck] {
		d.responder.handled(x)
	}
	d.inPlace[stuck].score.record(2 * watchdogTick)
	d.responder.outlasted(d.inPlace[stuck])
	// Those behind it may be just as slow, and it may have taken the last handler.
	for _, x := range slices.Concat(d.inPlace[stuck+1:], d.quick) {
		d.responder.startOrQueue(x)
	}
	d.inPlace, d.quick, d.spareBatch = nil, nil, nil
	d.newPoller()
}

func (d *dispatcher) watch() {
	d.lock.Lock()
	defer d.lock.Unlock()
	runs := d.runs.Load()
	if runs == d.runsSeen {
		d.replacePoller(runs)
	}
	d.watching = runs != d.runsSeen || d.inPlace != nil
	if d.watching {
		d.runsSeen = runs
		d.watchdog.Reset(watchdogTick)
	}
}
