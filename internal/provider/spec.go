package provider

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
}

// QPSpec describes a new queue pair. Its queues come from the same Context.
type QPSpec struct {
	Transport      Transport
	SendCQ, RecvCQ CQ
	// SRQ may be nil. With one, the core keeps the receive gate shut.
	SRQ       SRQ
	Caps      Caps
	SignalAll bool
}

// AHSpec describes a new address handle.
type AHSpec struct {
	// Ethernet is the port's link layer, and RoCEv2 the source GID's type.
	Ethernet, RoCEv2 bool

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
