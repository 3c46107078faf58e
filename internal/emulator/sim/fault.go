package sim

import (
	"slices"
	"sync/atomic"
)

// Op is a kind of work.
type Op uint8

// The kinds of work. Forms with immediate data count as the plain form.
const (
	// OpAny matches all work in a Match.
	OpAny Op = iota
	OpSend
	OpSendInvalidate
	OpWrite
	OpRead
	OpAtomic
	OpBind
	OpLocalInvalidate
	// OpReceive is a message about to use up a receive.
	OpReceive
)

func (o Op) String() string {
	return [...]string{"any", "send", "send with invalidate", "write", "read", "atomic", "bind", "local invalidate", "receive"}[o]
}

// Work is a request that the adapter is about to carry out, or to flush.
type Work struct {
	Op Op
	// QP owns the queue entry, and Peer is at the other end.
	QP, Peer uint32
	// Key is the remote key that is used or ended, or the key that a window has before a bind.
	Key    uint32
	Length int
	// Data is the first piece of an outgoing or arriving message. It is valid only inside the hook.
	Data []byte
	// Flushed says that the queue pair has failed. Only Duplicate and HoldCompletion apply then.
	Flushed bool
}

// Fault is what goes wrong with a piece of work or with a connection event.
type Fault uint8

const (
	// NoFault lets it be.
	NoFault Fault = iota
	// Flush fails the queue pair first, so that the work is flushed and has no effect.
	Flush
	// FlushApplied lets the work take effect, then fails the queue pair and reports a flush.
	FlushApplied
	// Fail ends the work with an error and no effect, which fails the queue pair.
	Fail
	// Drop loses a message or event. The sender sees success.
	Drop
	// Duplicate reports the work's completion, or else its queue's next, twice. It also repeats an event.
	Duplicate
	// Hold stops a send queue before the request until Release. A held event is overtaken by later ones.
	Hold
	// HoldCompletion lets the work take effect, but keeps its completion and
	// all later ones of the same work queue until Release.
	HoldCompletion
)

func (f Fault) String() string {
	return [...]string{"none", "flush", "flush after applying", "fail", "drop", "duplicate", "hold", "hold completion"}[f]
}

// Match chooses work. Its zero value is the very next request or receive.
type Match struct {
	Op Op
	// QP, if not zero, is the only queue pair to look at.
	QP uint32
	// Flushed chooses among flushed entries instead of live ones.
	Flushed bool
	// Skip lets so many matches pass first.
	Skip int
}

// Injection is a fault that waits for its moment. It is safe for concurrent use.
type Injection struct {
	fired atomic.Bool
	fault Fault
	match Match
	call  Syscall
	err   error
}

// Fired tells whether the fault has happened.
func (i *Injection) Fired() bool { return i.fired.Load() }

// fire counts a match against each waiting injection, and returns the first that is due.
func fire(waiting *[]*Injection, matches func(*Injection) bool) (due *Injection) {
	*waiting = slices.DeleteFunc(*waiting, func(i *Injection) bool {
		if !matches(i) {
			return false
		}
		if i.match.Skip--; i.match.Skip >= 0 || due != nil {
			return false
		}
		due = i
		i.fired.Store(true)
		return true
	})
	return due
}

// faults is what tests have asked for.
type faults struct {
	work      []*Injection
	onWork    func(Work) Fault
	calls     []*Injection
	onSyscall func(Syscall) error
	onCMEvent func(CMEvent) Fault
	onGap     atomic.Pointer[func(Gap)]
}

func (f *faults) watchesWork() bool { return f.onWork != nil || len(f.work) > 0 }

func (f *faults) forWork(w Work) (fault Fault) {
	if f.onWork != nil {
		fault = f.onWork(w)
	}
	if due := fire(&f.work, func(i *Injection) bool {
		m := i.match
		return (m.Op == OpAny || m.Op == w.Op) && (m.QP == 0 || m.QP == w.QP) && m.Flushed == w.Flushed
	}); due != nil {
		return due.fault
	}
	return fault
}

// Inject makes one piece of work go wrong.
func (k *Kernel) Inject(fault Fault, match Match) *Injection {
	k.mu.Lock()
	defer k.mu.Unlock()
	injection := &Injection{fault: fault, match: match}
	k.faults.work = append(k.faults.work, injection)
	return injection
}

// OnWork shows hook all work, once each, and applies the fault that it returns.
// The hook runs with the Kernel locked, and must not call it. Nil removes it.
func (k *Kernel) OnWork(hook func(Work) Fault) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.faults.onWork = hook
}

// Release lets go of all that is held: completions, then requests, then
// connection events. For a delay, call it from a timer.
func (k *Kernel) Release() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, q := range k.ordered {
		k.releaseCompletions(q, &q.sq.reporter)
		k.releaseCompletions(q, &q.receipts)
		if q.sq.fault == Hold {
			q.sq.fault = NoFault
		}
	}
	k.serve(k.ordered)
	k.cm.release()
}

// FailQP moves a queue pair to the error state, as a fatal error of the
// adapter does. Its peer finds out when it next sends.
func (k *Kernel) FailQP(number uint32) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if q := k.qps[number]; q != nil && q.state != stateError && q.state != stateReset {
		q.events.raise(EventQPFatal)
		k.fail(q)
		k.serveWatched()
	}
}

// Break cuts the path of one connection, with no event on either side. The
// next request in each direction runs out of retries.
func (k *Kernel) Break(number uint32) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if q := k.qps[number]; q != nil {
		q.cut = true
	}
}

// Gap is a moment on a waiter's way to sleep.
type Gap uint8

const (
	// BeforeArm is after the last empty poll, and before the arming takes effect.
	BeforeArm Gap = iota
	// AfterArm is after the arming, and before the poll that must follow it.
	AfterArm
	// BeforeSleep is at the start of a read of a completion channel.
	BeforeSleep
)

// OnGap calls hook on the waiter's goroutine in each Gap. The hook may call the
// Kernel, to Step or Release a completion into the gap. Nil removes it.
func (k *Kernel) OnGap(hook func(Gap)) { k.faults.onGap.Store(&hook) }

func (k *Kernel) gap(gap Gap) {
	if hook := k.faults.onGap.Load(); hook != nil && *hook != nil {
		(*hook)(gap)
	}
}

func (r *request) describe(q *qp) Work {
	w := Work{Op: OpSend, QP: q.num, Peer: q.attr.DestQpNum, Key: r.remoteKey, Length: r.length}
	if len(r.local) > 0 && !r.fetches() {
		w.Data = r.local[0]
	}
	switch r.opcode {
	case wqeSendInvalidate:
		w.Op, w.Key = OpSendInvalidate, r.general
	case wqeWrite, wqeWriteImm:
		w.Op = OpWrite
	case wqeRead:
		w.Op = OpRead
	case wqeCompareSwap, wqeFetchAdd:
		w.Op = OpAtomic
	case wqeUMR:
		if w.Op, w.Key = OpBind, r.general; r.invalidates() {
			w.Op = OpLocalInvalidate
		}
	}
	return w
}

// injectedSyndrome is the error that a card would most likely give this request.
func (r *request) injectedSyndrome() syndrome {
	switch {
	case r.opcode == wqeUMR:
		return bindFailed
	case r.remoteKey != 0:
		return remoteAccess
	}
	return retriesExceeded
}
