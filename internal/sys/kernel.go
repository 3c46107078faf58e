// Package sys is the seam between Verbena and the operating system. Everything
// above it is the same code on a card, on rxe and on the simulated adapter.
package sys

import (
	"errors"
	"math"
	"net/netip"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/mdlayher/netlink"
)

// ErrNeedsLinux is what the host's Kernel answers on other systems.
var ErrNeedsLinux = errors.New("RDMA needs Linux")

// Unlimited is the LockLimit of a process that may pin any amount of memory.
const Unlimited = math.MaxInt64

// Kernel is all that Verbena asks of an operating system. Failures match a
// syscall.Errno under errors.Is. Implementations are safe for concurrent use.
type Kernel interface {
	// Open opens a character device under /dev/infiniband.
	Open(path string) (File, error)
	// Adopt takes over a descriptor that a uverbs command returned.
	Adopt(fd int, name string) (File, error)
	// Netlink opens a socket of the RDMA netlink family.
	Netlink() (*netlink.Conn, error)
	// Route tells how packets to a peer would leave this host.
	Route(peer netip.Addr) (Route, error)

	// Interfaces lists the network interfaces of this namespace.
	Interfaces() ([]Interface, error)

	// MapAnonymous returns zeroed pages outside the Go heap.
	MapAnonymous(length int) ([]byte, error)
	// Detach puts anonymous pages over a mapping, which releases the file
	// behind it while its addresses stay valid.
	Detach(mapping []byte) error
	// Unmap ends a mapping made by MapAnonymous or File.Map.
	Unmap(mapping []byte) error
	// PageSize is the unit of mapping and pinning.
	PageSize() int

	// LockLimit is the number of bytes that this process may pin.
	LockLimit() int64
	// Ledger counts the bytes that this process has pinned in this Kernel.
	Ledger() *Ledger

	// DoorbellHook is nil on a host. The simulated adapter cannot see stores
	// to its registers, so a provider calls the hook after each, and before it
	// reads the clock.
	DoorbellHook() DoorbellHook
}

// DoorbellHook takes a register's address, and the number of the queue that it was rung
// for, if any. Queues share registers, so another's store may already have replaced ours.
type DoorbellHook func(register unsafe.Pointer, queue uint32)

// File is an open descriptor. Its methods are safe for concurrent use. Close
// ends a wait, and from then on every method fails with os.ErrClosed.
type File interface {
	// Fd is the number by which a command names this file.
	Fd() int
	// Ioctl issues one request. Every address inside arg must be one that the
	// runtime can neither move nor free.
	Ioctl(request uintptr, arg unsafe.Pointer) error
	// Write issues one command that does not wait.
	Write(command []byte) error
	// WriteBrief is Write for a doorbell, which never sleeps. It keeps its
	// processor: the runtime takes one that it finds in a system call, and then
	// wakes every 20 µs to look for more.
	WriteBrief(command []byte) error
	// WriteWhenReadable repeats a command that fails with EAGAIN each time the
	// file becomes readable, which is how rdma_cm hands out events.
	WriteWhenReadable(command []byte) error
	// Read waits in the netpoller for one event.
	Read(event []byte) (int, error)
	// SetReadDeadline makes Read and WriteWhenReadable, waiting or not, fail
	// with os.ErrDeadlineExceeded from t on. The zero time lifts it.
	SetReadDeadline(t time.Time) error
	// Map maps part of the file, shared.
	Map(offset int64, length int, access MapAccess) ([]byte, error)
	Close() error
}

// MapAccess is what a process may do with a mapping.
type MapAccess uint8

const (
	// ReadWrite is for rings.
	ReadWrite MapAccess = iota
	// WriteOnly is for device registers.
	WriteOnly
	// ReadOnly is for the device's clock.
	ReadOnly
)

// Route is the local end of the path to a peer.
type Route struct {
	Source    netip.Addr
	Interface string
	Ifindex   int
}

// Interface is a network interface.
type Interface struct {
	Index        int
	Name         string
	HardwareAddr []byte
	Addrs        []netip.Addr
}

var replacement atomic.Pointer[Kernel]

// Current returns the Kernel in which new devices and connections are opened.
// An object keeps the Kernel that it was opened in.
func Current() Kernel {
	if k := replacement.Load(); k != nil {
		return *k
	}
	return host
}

// Use makes k the current Kernel of the whole process until restore is called.
func Use(k Kernel) (restore func()) {
	previous := replacement.Swap(&k)
	return func() { replacement.Store(previous) }
}
