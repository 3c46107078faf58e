package connectx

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

func (m Match) matches(w Work) bool {
	return (m.Op == OpAny || m.Op == w.Op) && (m.QP == 0 || m.QP == w.QP) && m.Flushed == w.Flushed
}

func (r *request) describe(q *QP) Work {
	w := Work{Op: OpSend, QP: q.num, Peer: q.context.RemoteQP, Key: r.remoteKey, Length: r.length}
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
		if w.Op, w.Key = OpBind, r.general; invalidates(r.rest) {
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
