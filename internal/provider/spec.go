package provider

import "time"

// Transport is the type of a queue pair.
type Transport uint8

// The transports.
const (
	RC Transport = iota
	UC
	UD
)

func (t Transport) String() string { return [...]string{"RC", "UC", "UD"}[t] }

// Caps are the sizes of a queue pair. None is negative.
type Caps struct {
	SendDepth, RecvDepth int
	SendSGEs, RecvSGEs   int
	MaxInline            int
	// MaxMessage is the longest request, in bytes.
	MaxMessage uint32
}

// QPSpec describes a new queue pair. Its queues come from the same Context.
type QPSpec struct {
	Transport      Transport
	SendCQ, RecvCQ CQ
	// SRQ may be nil. With one, the core keeps the receive gate shut.
	SRQ       SRQ
	Caps      Caps
	SignalAll bool
	// Kernel is for a provider whose device is the kernel itself.
	Kernel QPKernel
}

// QPKernel is the core's commands on a queue pair that has been created.
type QPKernel interface {
	// Doorbell is POST_SEND with no requests.
	Doorbell() error
	// Flush repeats the move to the error state, if the queue pair is in it.
	Flush()
}

// FailureWatcher is a QP that must hear of a move to the error state. Failing
// comes just before the move, on any goroutine.
type FailureWatcher interface{ Failing() }

// WindowWatcher is a Context that must know which memory windows exist.
type WindowWatcher interface {
	WindowMade(key uint32)
	WindowGone(key uint32)
}

// WindowHolder is a QP that must not be destroyed while it has bound windows.
type WindowHolder interface{ HasWindows() bool }

// Clock is a Context whose device can stamp its completions.
type Clock interface {
	// Now reads the device's clock.
	Now() (time.Time, error)
	// CreateTimedCQ is CreateCQ for a queue that reports times.
	CreateTimedCQ(depth int, create CQCommand) (TimedCQ, error)
}

// TimedCQ is a CQ that reports when each completion was written.
type TimedCQ interface {
	CQ
	// Times returns those of the latest Poll.
	Times() []time.Time
}

// Negotiator is a QP that may have enhanced connection establishment (ECE).
type Negotiator interface {
	// ECE returns the options that the device last reported. With no ECE, vendor is zero.
	ECE() (vendor, options uint32)
	// ModifyWithECE runs modify, which is the extended MODIFY_QP, and proposes options.
	ModifyWithECE(options uint32, modify Command) error
}

// AHSpec describes a new address handle.
type AHSpec struct {
	// Ethernet is the port's link layer, and RoCEv2 the source GID's type.
	Ethernet, RoCEv2 bool
	// MTU is the port's, in bytes.
	MTU int

	Port       uint8
	DLID       uint16
	SL         uint8
	PathBits   uint8
	StaticRate uint8

	// Global says that the fields below are set. RoCE needs them.
	Global       bool
	DGID         [16]byte
	FlowLabel    uint32
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
}
