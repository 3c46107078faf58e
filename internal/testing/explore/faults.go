package explore

import (
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
)

// injector holds the faults that wait for their moment.
type injector struct {
	mu         sync.Mutex
	work       []*workFault
	event      connectx.Fault
	eventsLeft int
	removal    connectx.Fault
	callsLeft  int       // until a system call fails; zero if none is to
	arrival    time.Time // of the latest message

	heldCompletion bool
}

type workFault struct {
	fault connectx.Fault
	connectx.Match
	control bool // only a control message matches
}

func (f *injector) attach(w *world) {
	f.callsLeft = w.failCall
	w.kernel.OnWork(func(work connectx.Work) connectx.Fault {
		kind := classify(work)
		if kind.isControl() {
			if w.Tell(string(kind), "on QP", work.QP); w.foreign {
				w.Fail("a control message was sent, and the server takes none")
			}
		}
		fault := f.forWork(work, kind)
		if fault == connectx.Drop && kind == callMessage && !w.foreign {
			// GoingAway counts calls, and so relies on RC to lose none in between.
			return connectx.NoFault
		}
		if fault != connectx.NoFault && kind.isControl() {
			w.Tell("fault in " + string(kind))
		}
		if fault != connectx.NoFault {
			w.Tell("fault: "+fault.String(), work.Op, "on QP", work.QP, "flushed", work.Flushed)
		}
		return fault
	})
	w.kernel.OnCMEvent(func(event sim.CMEvent) connectx.Fault {
		f.mu.Lock()
		defer f.mu.Unlock()
		if event.Type == sim.DeviceRemoval {
			return f.removal // no packet, so never lost
		}
		if f.eventsLeft--; f.eventsLeft != 0 {
			return connectx.NoFault
		}
		w.Tell("fault: "+f.event.String()+" an event", event)
		return f.event
	})
	w.kernel.OnSyscall(func(call sim.Syscall) error {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.callsLeft--; f.callsLeft != 0 {
			return nil
		}
		w.Tell(syscallFailed, call)
		return syscall.ENOMEM
	})
}

const syscallFailed = "fault: fail a system call"

func (f *injector) forWork(work connectx.Work, kind messageKind) connectx.Fault {
	f.mu.Lock()
	defer f.mu.Unlock()
	if work.Op == connectx.OpReceive && !work.Flushed {
		f.arrival = time.Now()
	}
	for i, waiting := range f.work {
		if waiting.Flushed != work.Flushed || waiting.Op != connectx.OpAny && waiting.Op != work.Op || waiting.control && !kind.isControl() {
			continue
		}
		if waiting.Skip--; waiting.Skip < 0 {
			f.work = slices.Delete(f.work, i, i+1)
			f.heldCompletion = f.heldCompletion || waiting.fault == connectx.HoldCompletion
			return waiting.fault
		}
	}
	return connectx.NoFault
}

// independent narrows the plan's answer. A device that withholds completions past the
// end of a connection can hide GoingAway, and a reply.
func (w *world) independent() bool {
	w.faults.mu.Lock()
	defer w.faults.mu.Unlock()
	return w.plan.independent() && (!w.faults.heldCompletion || !w.has(shutdowns))
}

func (f *injector) lastArrival() time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.arrival
}

func (f *injector) nextWork(fault connectx.Fault, match connectx.Match) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.work = append(f.work, &workFault{fault: fault, Match: match})
}

func (f *injector) nextControl(fault connectx.Fault) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.work = append(f.work, &workFault{fault: fault, control: true})
}

func (f *injector) nextEvent(fault connectx.Fault, skip int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.event, f.eventsLeft = fault, skip+1
}

func (f *injector) nextSyscall(n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.callsLeft = n
}

func (f *injector) stop() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.work, f.eventsLeft, f.callsLeft = nil, 0, 0
}

func (w *world) anyWork() connectx.Match {
	return connectx.Match{Skip: w.random.IntN(3), Op: pick(w.random,
		connectx.OpAny, connectx.OpAny, connectx.OpSend, connectx.OpSendInvalidate, connectx.OpWrite, connectx.OpRead, connectx.OpBind, connectx.OpLocalInvalidate, connectx.OpReceive)}
}

// anyCompletion is anyWork, or now and then an entry that is being flushed.
func (w *world) anyCompletion() connectx.Match {
	match := w.anyWork()
	match.Flushed = oneIn(w.random, 4)
	return match
}

func (w *world) delayWork() {
	if oneIn(w.random, 2) {
		w.faults.nextWork(connectx.Hold, w.anyWork())
	} else {
		w.faults.nextWork(connectx.HoldCompletion, w.anyCompletion())
	}
}

func (w *world) duplicateWork() { w.faults.nextWork(connectx.Duplicate, w.anyCompletion()) }

func (w *world) flushWork() {
	w.faults.nextWork(pick(w.random, connectx.Flush, connectx.FlushApplied, connectx.Fail), w.anyWork())
}

// loseMessage drops only whole messages: RC never acknowledges a lost Read or Write.
func (w *world) loseMessage() {
	w.faults.nextWork(connectx.Drop, connectx.Match{Op: pick(w.random, connectx.OpSend, connectx.OpSendInvalidate), Skip: w.random.IntN(4)})
}

func (w *world) breakQP() {
	qps := w.kernel.QPs()
	if len(qps) == 0 {
		return
	}
	if number := pick(w.random, qps...).Num; oneIn(w.random, 2) {
		w.Tell("fault: fail a queue pair", number)
		w.kernel.FailQP(number)
	} else {
		w.Tell("fault: cut a path", number)
		w.kernel.Break(number)
	}
}

func (w *world) dropLink() {
	w.Tell("fault: take the link down")
	w.kernel.SetLink(deviceName, false)
}

func (w *world) strayEvent() {
	ids := w.kernel.Connections()
	if len(ids) == 0 {
		return
	}
	event := sim.CMEvent{ID: pick(w.random, ids...).ID, Type: pick(w.random,
		sim.AddrResolved, sim.AddrError, sim.RouteResolved, sim.RouteError, sim.ConnectError, sim.Unreachable,
		sim.Rejected, sim.Established, sim.Disconnected, sim.AddrChange, sim.TimewaitExit)}
	w.Tell("fault: a stray event", event)
	w.kernel.InjectCMEvent(event)
}

func (w *world) removeDevice() {
	w.Tell("fault: remove the device")
	// If the event comes late, a failed post or registration is the first sign.
	w.faults.mu.Lock()
	w.faults.removal = pick(w.random, connectx.NoFault, connectx.Hold)
	w.faults.mu.Unlock()
	w.kernel.RemoveDevice(deviceName)
}
