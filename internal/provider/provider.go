// Package provider is the line between package uverbs and the drivers. The
// core issues every standard command and owns handles, states and the order of
// closing. A provider adds its payloads to those commands, and owns the rings.
//
// Each create method gets the core's command as a function, and calls it at
// most once. If the method fails after the command succeeded, it has released
// its own part, and the core destroys the kernel's object.
//
// A queue ends in three steps: the core shuts its gates, destroys the kernel's
// object, and calls Release, once. Release may run on any goroutine, even
// during a post or poll.
//
// Posts and polls take a slice as its first element and its length. Only in that
// form are their callers in uverbs small enough to be inlined.
package provider

import (
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/ioctl"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// Driver is a provider that is compiled in.
type Driver struct {
	Name           string
	ID             uint32 // the kernel's rdma_driver_id
	MinABI, MaxABI uint64
	// Open runs getContext, which is GET_CONTEXT.
	Open func(device Device, getContext Command) (Context, error)
}

// Device is an open uverbs file.
type Device struct {
	Kernel sys.Kernel
	File   sys.File
}

// Command issues one of the core's commands with a driver's payloads, UHW_IN
// and UHW_OUT. An empty payload is left out.
type Command func(in, out []byte) error

// Context is a provider's state for one open device. It is safe for concurrent
// use. The core calls Close last, before it closes the file.
type Context interface {
	AllocPD(alloc Command) error
	// CreateCQ makes room for at least depth completions.
	CreateCQ(depth int, create CQCommand) (CQ, error)
	CreateQP(spec QPSpec, create QPCommand) (QP, error)
	CreateSRQ(depth, sges int, create SRQCommand) (SRQ, error)
	CreateAH(spec AHSpec, create Command) (AH, error)
	Close() error
}

// CQCommand is CQ_CREATE for a number of entries, with any attributes that are
// the driver's own.
type CQCommand func(entries int, in, out []byte, own ...ioctl.Attr) error

// QPCommand is QP_CREATE. It returns the kernel's answer.
type QPCommand func(want Caps, in, out []byte) (num uint32, granted Caps, err error)

// SRQCommand is SRQ_CREATE. It returns the kernel's answer.
type SRQCommand func(depth, sges int, in, out []byte) (grantedDepth, grantedSGEs int, err error)

// CQ is a completion ring. Poll and Arm belong to the one owner of the CQ and
// its queue pairs.
type CQ interface {
	// Gate stands before Poll.
	Gate() *Gate
	// Depth is the number of completions that fit.
	Depth() int
	// Poll checks the gate first, and again after it has read entries, which
	// may have come from a ring that was released meanwhile.
	Poll(into *work.Completion, room int) (int, error)
	// Arm asks for one event. If the kernel must be told, by REQ_NOTIFY_CQ,
	// it does nothing and returns false.
	Arm(solicitedOnly bool) (armed bool)
	// Notified is called for each event read from the completion channel.
	Notified()
	Release() error
}

// QP is a pair of work rings. Both posts check their gate, publish requests up
// to the first that is refused, ring one doorbell, and return how many they
// published. They keep no pointer to their argument.
type QP interface {
	// SendGate and RecvGate stand before the posts. They begin open: the core
	// keeps them shut while the queue pair's state forbids posting.
	SendGate() *Gate
	RecvGate() *Gate
	// Caps is what was granted: SendDepth requests of any kind always fit.
	Caps() Caps
	PostSend(first *work.SendWR, count int) (int, error)
	PostRecv(first *work.RecvWR, count int) (int, error)
	// Reset follows a move to the RESET state, on the owner's goroutine.
	Reset()
	Release() error
}

// SRQ is a shared receive ring. It is safe for concurrent use, since its queue
// pairs may have different owners.
type SRQ interface {
	Gate() *Gate
	// Caps is what was granted, in RecvDepth and RecvSGEs.
	Caps() Caps
	PostRecv(first *work.RecvWR, count int) (int, error)
	Release() error
}

// AH is what the core puts in the Path of a work.Destination.
type AH interface {
	// Gate stands before every send to this address.
	Gate() *Gate
}
