package connectx

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/emulator/lists"
)

// Transport is the kind of a queue pair.
type Transport uint8

const (
	Reliable Transport = iota
	Unreliable
	Datagram
	// Management is the kernel's datagram queue pair, which peers know as 1.
	Management
	// Registration is the queue pair by which the driver changes keys of any domain.
	Registration
	// Ethernet is a send queue of the network interface. Its frames go nowhere.
	Ethernet
)

func (t Transport) sendsDatagrams() bool { return t == Datagram || t == Management }

func (t Transport) allows(opcode uint8) bool {
	switch opcode {
	case wqeNop:
		return true
	case wqeUMR:
		return !t.sendsDatagrams()
	case wqeSend, wqeSendImm:
		return t != Registration
	case wqeWrite, wqeWriteImm, wqeSendInvalidate:
		return t <= Unreliable
	case wqeRead, wqeCompareSwap, wqeFetchAdd:
		return t == Reliable
	}
	return false
}

// QPSpec describes a new queue pair. Its ring holds the receives, then the sends.
type QPSpec struct {
	QueueMemory
	Transport Transport
	// Both counts are powers of two, or zero for no such queue.
	SendBlocks, Receives int
	ReceiveStride        int
	SRQ                  *SRQ
	SendCQ, ReceiveCQ    *CQ
	UAR                  *UAR
	// UserIndex is what its completions carry.
	UserIndex uint32
	// These let a small payload travel in its completion.
	ScatterReceives, ScatterSends bool
	// Strict holds the queue pair, and the queues that it uses, to each Rule.
	Strict bool
	Notify func(Event)
}

// RingSize returns the bytes that the spec's counts need, if the adapter takes them.
func (s *QPSpec) RingSize() (int, error) {
	valid := func(entries int) bool { return entries == 0 || isPowerOfTwo(entries) && entries <= MaxQueueEntries }
	receives := s.Receives * s.ReceiveStride
	if !valid(s.SendBlocks) || !valid(s.Receives) || s.Receives > 0 && (!validStride(s.ReceiveStride) || receives%blockSize != 0) {
		return 0, BadParameter
	}
	return receives + s.SendBlocks*blockSize, nil
}

// QP is a queue pair.
type QP struct {
	adapter   *Adapter
	num       uint32
	transport Transport
	strict    bool
	userIndex uint32
	uar       *UAR
	notify    func(Event)
	placement placement

	context  QPContext
	sq       sendQueue
	rq       receiveRing
	srq      *SRQ
	receipts reporter

	scatterReceives, scatterSends bool

	peer        *QP // a cache of the context's RemoteQP
	groups      [][16]byte
	windows     int
	counts      Counts
	established bool
	cut         bool
	watched     bool
	destroyed   bool
}

// CreateQP makes a queue pair in StateReset.
func (a *Adapter) CreateQP(spec QPSpec) (*QP, error) {
	f := a.fabric
	switch size, err := spec.RingSize(); {
	case err != nil || !spec.fits(size):
		return nil, BadParameter
	case spec.SendCQ == nil || spec.ReceiveCQ == nil || spec.UAR == nil:
		return nil, BadResource
	case len(f.qps) >= MaxQPs || !a.budget.affords(spec.Ring.cost()):
		return nil, LimitExceeded
	}
	q := &QP{
		adapter: a, num: f.nextNumber(), transport: spec.Transport, strict: spec.Strict, userIndex: spec.UserIndex,
		uar: spec.UAR, notify: spec.Notify, placement: a.place(&spec.QueueMemory, 2),
		rq:  receiveRing{QueueMemory: spec.QueueMemory, entries: spec.Receives, stride: spec.ReceiveStride},
		srq: spec.SRQ, receipts: reporter{cq: spec.ReceiveCQ},

		scatterReceives: spec.ScatterReceives && spec.Transport <= Unreliable, scatterSends: spec.ScatterSends,
	}
	q.sq.cq, q.sq.sendRing = spec.SendCQ, sendRing{spec.QueueMemory, spec.Receives * spec.ReceiveStride, uint16(spec.SendBlocks)}
	if q.transport == Ethernet {
		q.context.State = StateRTS
	}
	if q.strict {
		q.makeStrict()
	}
	f.qps[q.num], f.ordered = q, append(f.ordered, q)
	q.countAsUser(1)
	return q, nil
}

func (q *QP) makeStrict() {
	q.uar.strict = true
	q.placement.enforce()
	q.sq.cq.makeStrict()
	q.receipts.cq.makeStrict()
	if q.srq != nil {
		q.srq.placement.enforce()
	}
}

func (q *QP) countAsUser(n int) {
	q.sq.cq.users += n
	q.receipts.cq.users += n
	if q.srq != nil {
		q.srq.users += n
	}
}

// Number names the queue pair in commands, doorbells and packets.
func (q *QP) Number() uint32 { return q.num }

// Destroy ends the queue pair, with no completions.
func (q *QP) Destroy() {
	f := q.adapter.fabric
	if q.windows > 0 {
		q.violate(WindowOutlived, "it was destroyed under %d windows", q.windows)
	}
	q.destroyed, q.context.State, q.peer = true, StateReset, nil
	delete(f.qps, q.num)
	f.ordered = lists.Without(f.ordered, q)
	f.retries.forget(q)
	f.keepCounts(q)
	q.countAsUser(-1)
	q.placement.release()
}

// Attach makes a datagram queue pair a member of a multicast group. Linux may
// attach it twice, under two LIDs, and then detaches it twice.
func (q *QP) Attach(group [16]byte) error {
	switch {
	case q.transport != Datagram:
		return BadParameter
	case len(q.groups) >= MaxGroupMembers:
		return LimitExceeded
	}
	q.groups = append(q.groups, group)
	return nil
}

// Detach undoes Attach.
func (q *QP) Detach(group [16]byte) error {
	if !slices.Contains(q.groups, group) {
		return BadParameter
	}
	q.groups = lists.Without(q.groups, group)
	return nil
}

// fail moves q to the error state. Its entries are flushed by later steps.
func (q *QP) fail() {
	if q.context.State == StateError {
		return
	}
	q.context.State = StateError
	if q.srq != nil {
		q.notify(EventLastReceive)
	}
	q.adapter.fabric.retries.watchFailed(q)
}

func (q *QP) violate(rule Rule, format string, args ...any) {
	if q.strict {
		q.adapter.fabric.Violate(rule, q.num, format, args...)
	}
}
