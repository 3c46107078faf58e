// Package connectx is the one model of a ConnectX adapter: its queues, keys,
// requests and completions. Package sim puts a simulated kernel before it, and
// package card makes it a PCI function behind Linux's own driver. It shares no
// encoding with the mlx5 provider, whose work it checks.
//
// A request runs inside its doorbell, and allocates nothing:
//
//	UAR.Store     checks the doorbell against the ring and its record
//	QP.advance    fetches the next entry and parses it
//	QP.attempt    resolves its keys, and offers it to the injected faults
//	QP.respond    does at the peer what it asks, and may use up a receive
//	QP.finish     retires it, and CQ.write reports it
//
// Nothing that software writes is trusted. A strict queue pair is also held to
// the rules that a card would let pass by luck: see [Rule].
//
// The lock given to [NewFabric] guards every object. The caller holds it,
// except for the methods of [Control], which take it.
package connectx

import (
	"sync"
	"sync/atomic"
)

// The limits of a ConnectX-5.
const (
	MaxQueueEntries = 1 << 15
	MaxSendEntry    = 1024
	MaxReceiveEntry = 512
	MaxCQEntries    = 1 << 22
	MaxQPs          = 1 << 18
	MaxCQs          = 1 << 22
	MaxSRQs         = 1 << 18
	MaxDomains      = 1 << 23
	MaxKeys         = 1 << 24
	MaxKeysInList   = 1 << 16
	MaxReadDepth    = 16
	MaxMessage      = 1 << 30
	MaxGroups       = 1 << 21
	MaxGroupMembers = 240
	GIDTableSize    = 255
)

// Fabric is a set of adapters and the network between them.
type Fabric struct {
	lock   sync.Locker
	paused atomic.Bool
	halted atomic.Bool

	qps        map[uint32]*QP
	ordered    []*QP // by age
	cqs        map[uint32]*CQ
	srqs       map[uint32]*SRQ
	lastNumber uint32

	retries    retrier
	faults     Schedule[Work, Fault]
	violations violationLog
	closed     []QPCounts

	// Room for the one request that is being worked on.
	request request
	scratch struct {
		receive         [MaxReceiveEntry]byte
		remote, scatter [][]byte
		datagram        [][]byte
		header          [grhSize]byte
		small           [cqeSize]byte
	}
}

// NewFabric returns a fabric with no adapter. Its timer takes the lock.
func NewFabric(lock sync.Locker) *Fabric {
	f := &Fabric{lock: lock, qps: map[uint32]*QP{}, cqs: map[uint32]*CQ{}, srqs: map[uint32]*SRQ{}}
	f.retries.fabric = f
	return f
}

// Close stops the timer, and lets go of the hooks.
func (f *Fabric) Close() {
	f.retries.stop()
	f.faults = Schedule[Work, Fault]{}
}

// Halt ends all work for good, after the request at hand. It needs no lock,
// which one doorbell could otherwise hold for hours.
func (f *Fabric) Halt() { f.halted.Store(true) }

// Paused tells whether doorbells are ignored. It needs no lock.
func (f *Fabric) Paused() bool { return f.paused.Load() }

// firstNumber is above the numbers of special queue pairs.
const firstNumber = 0x100

// nextNumber names a queue. No two live ones share a number.
func (f *Fabric) nextNumber() uint32 {
	for {
		n := max((f.lastNumber+1)%mask24, firstNumber)
		if f.lastNumber = n; f.qps[n] == nil && f.cqs[n] == nil && f.srqs[n] == nil {
			return n
		}
	}
}

// serve does all the work of some queue pairs and what follows from it, unless
// the fabric is paused.
func (f *Fabric) serve(qps ...*QP) {
	if !f.Paused() {
		drain(qps)
		f.retries.serve()
	}
}

func drain(qps []*QP) (steps int) {
	for _, q := range qps {
		q.readSendRecord()
		for q.advance() {
			steps++
		}
	}
	return steps
}

// Status is the firmware's reason to refuse a command.
type Status uint8

// The statuses, with the firmware's values.
const (
	BadOpcode       Status = 0x02
	BadParameter    Status = 0x03
	BadResource     Status = 0x05
	LimitExceeded   Status = 0x08
	InUse           Status = 0x09
	BadQPState      Status = 0x10
	BadInputLength  Status = 0x50
	BadOutputLength Status = 0x51
)

var statusTexts = map[Status]string{
	BadOpcode: "unknown command", BadParameter: "bad parameter", BadResource: "no such object", LimitExceeded: "limit exceeded",
	InUse: "object in use", BadQPState: "wrong queue pair state", BadInputLength: "bad input length", BadOutputLength: "bad output length",
}

func (s Status) Error() string { return statusTexts[s] }
