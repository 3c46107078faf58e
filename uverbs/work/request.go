// Package work defines what travels through a device's queues: work requests
// and their completions. Package uverbs has an alias for every name here, so
// programs need not import it. It stands apart so that the providers read and
// write the caller's own slices, with no conversion.
//
// All types are plain values. A post copies what it needs from a request, so
// the request and its slices may be reused at once. The memory that an [SGE]
// names belongs to the device until the request completes.
package work

// SGE is a run of bytes in a registered memory region. One of length zero is
// skipped. The longest is [MaxSGELen], and those of one request may add up to
// the port's MaxMessage, which is 1 GiB on mlx5.
type SGE struct {
	Addr uint64
	Len  uint32
	LKey uint32
}

// MaxSGELen is the most bytes that one SGE can name.
const MaxSGELen = 1<<31 - 1

// RecvWR offers buffers for one incoming message.
type RecvWR struct {
	// ID comes back in the completion.
	ID uint64
	// SGEs are filled in order. On a UD queue pair the first 40 bytes take
	// the routing header.
	SGEs []SGE
}

// SendWR is one request to a send queue. Fields that its Op does not use are
// ignored.
type SendWR struct {
	// ID comes back in the completion.
	ID    uint64
	Op    Opcode
	Flags SendFlags
	// Imm reaches the peer's completion with OpSendImm and OpWriteImm. It is
	// in host order.
	Imm uint32
	// SGEs are the source of a send or write, and the target of a read. An
	// atomic takes one SGE of 8 bytes, for the old value.
	SGEs []SGE
	// Inline stands in for SGEs in a send or write. It is copied into the
	// queue during the post, and needs no registration.
	Inline []byte
	// RemoteAddr is where a read, write or atomic begins in the peer's memory.
	RemoteAddr uint64
	// RKey opens RemoteAddr. It is also the key that OpSendInvalidate and
	// OpLocalInvalidate end, and the window's present key for OpBind.
	RKey uint32
	// Bind describes an OpBind.
	Bind *Bind
	// To is where a send on a UD queue pair goes.
	To *Destination
	// Operand is what OpFetchAdd adds, and what OpCompareSwap stores.
	Operand uint64
	// Compare is the value that OpCompareSwap must find.
	Compare uint64
}

// Bind opens a range of a memory region to the peer of one queue pair, through
// a type-2 window that is not bound at present.
type Bind struct {
	// Range is not empty, and lies in a region. rxe needs that to have WindowBind.
	Range SGE
	// NewKey is the window's key from now on. It differs from the present key
	// in its low byte only.
	NewKey uint32
	// Access is any of RemoteRead, RemoteWrite and RemoteAtomic.
	Access Access
}

// Destination is the receiver of a datagram. An address handle makes one.
type Destination struct {
	QPNum uint32
	QKey  uint32
	// Path is the device's own form of the address handle.
	Path any
}

// SendFlags modify a SendWR.
type SendFlags uint8

const (
	// Fence holds a request back until earlier reads and atomics have ended.
	Fence SendFlags = 1 << iota
	// Signaled asks for a completion on success; a failure always has one.
	// A send queue regains its room only when a completion is polled.
	Signaled
	// Solicited wakes a peer that waits for solicited completions only.
	Solicited
)

// Access is a set of rights to memory, with the kernel's values.
type Access uint32

const (
	// LocalWrite lets the device write: it is needed to receive and to read.
	LocalWrite Access = 1 << iota
	// RemoteWrite lets a peer write.
	RemoteWrite
	// RemoteRead lets a peer read.
	RemoteRead
	// RemoteAtomic lets a peer run atomics.
	RemoteAtomic
	// WindowBind lets windows be bound to a region. rxe insists on it, and mlx5
	// binds without it. Linux counts it as writing.
	WindowBind

	// RelaxedOrdering lets the device's reads and writes of a region overtake each other
	// on the bus, which some hosts need for full bandwidth. A completion still follows
	// its data, but the last byte of a write may land before the first: do not poll such
	// memory. It is for regions only. A kernel or a device that lacks it ignores it.
	RelaxedOrdering Access = 1 << 20
)
