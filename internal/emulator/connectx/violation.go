package connectx

import "fmt"

// Rule names something that correct software never does. Only strict queue
// pairs, and the queues that they use, are held to them.
type Rule uint8

// Rules that a user of verbs can break. A test may do so on purpose.
const (
	// ReceiverNotReady is a message that found no receive posted.
	ReceiverNotReady Rule = iota + 1
	// DoubleInvalidation is the invalidation of a window that is not bound.
	DoubleInvalidation
	// BadInvalidation names a stale key, a region, or another queue pair's window.
	BadInvalidation
	// BadBind names a stale key, a bound window, or memory that may not be bound.
	BadBind
	// LocalProtection is a local buffer outside its key or its rights.
	LocalProtection
	// RemoteProtection is a remote access outside its key or its rights.
	RemoteProtection
	// BadLength is a message that does not fit its receive or its path.
	BadLength
	// BadAtomic is an atomic operation that is not on eight aligned bytes.
	BadAtomic
	// ReadDepth is more concurrent reads than the two sides agreed on.
	ReadDepth
	// UnfencedRead is a request that needs an earlier read's end, and has no fence.
	UnfencedRead
	// CQOverrun is a completion for a full queue.
	CQOverrun
	// StaleArm is an arming that did nothing, since it had not counted an event
	// that was already read. Arming beside a waiter that has just woken does this.
	StaleArm
	// WindowOutlived is a region or queue pair destroyed under a bound window.
	// A ConnectX allows it, and rxe does not.
	WindowOutlived
)

// Rules that only a provider can break.
const (
	// MalformedEntry is a queue entry that the adapter cannot parse.
	MalformedEntry Rule = firstProviderRule + iota
	// UnfencedUMR is a request that follows a bind or invalidation with no fence.
	UnfencedUMR
	// BadDoorbell is a register write that disagrees with the ring or its record.
	BadDoorbell
	// QueueOverrun is an entry written over one that has not completed.
	QueueOverrun
	// WrongState is a send posted before the queue pair is ready.
	WrongState
	// BadPlacement is a ring or record that is misaligned, uninitialised, in the
	// Go heap, or unmapped while the adapter uses it.
	BadPlacement

	firstProviderRule = 64
)

var ruleNames = map[Rule]string{
	ReceiverNotReady: "receiver not ready", DoubleInvalidation: "double invalidation",
	BadInvalidation: "bad invalidation", BadBind: "bad bind", LocalProtection: "local protection",
	RemoteProtection: "remote protection", BadLength: "bad length", BadAtomic: "bad atomic",
	ReadDepth: "read depth", UnfencedRead: "unfenced read", CQOverrun: "CQ overrun",
	WindowOutlived: "window outlived", MalformedEntry: "malformed entry", UnfencedUMR: "unfenced UMR",
	BadDoorbell: "bad doorbell", StaleArm: "stale arm", QueueOverrun: "queue overrun",
	WrongState: "wrong state", BadPlacement: "bad placement",
}

func (r Rule) String() string { return ruleNames[r] }

// OfProviders tells whether no use of verbs could break the rule.
func (r Rule) OfProviders() bool { return r >= firstProviderRule }

// Violation is one breach of a Rule.
type Violation struct {
	Rule Rule
	// QP is the queue pair that posted the request, or zero.
	QP     uint32
	Detail string
}

func (v Violation) Error() string {
	if v.QP == 0 {
		return fmt.Sprintf("%v: %s", v.Rule, v.Detail)
	}
	return fmt.Sprintf("%v on QP %#x: %s", v.Rule, v.QP, v.Detail)
}

// maxViolations of each Rule are kept, so a long run's memory stays flat.
const maxViolations = 64

type violationLog struct {
	list   []Violation
	counts map[Rule]int
}

// Violate records a breach of a rule. qp may be zero.
func (f *Fabric) Violate(rule Rule, qp uint32, format string, args ...any) {
	log := &f.violations
	if log.counts == nil {
		log.counts = map[Rule]int{}
	}
	if log.counts[rule]++; log.counts[rule] <= maxViolations {
		log.list = append(log.list, Violation{rule, qp, fmt.Sprintf(format, args...)})
	}
}

// Violations returns the breaches since the last call, oldest first.
func (c Control) Violations() []Violation {
	f, unlock := c.locked()
	defer unlock()
	taken := f.violations.list
	f.violations = violationLog{}
	return taken
}

// ProviderFaults is Violations, for those that no test can have meant.
func (c Control) ProviderFaults() (faults []error) {
	for _, v := range c.Violations() {
		if v.Rule.OfProviders() {
			faults = append(faults, v)
		}
	}
	return faults
}
