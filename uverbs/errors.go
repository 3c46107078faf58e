package uverbs

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/provider"
)

// The causes that programs test for with errors.Is.
var (
	// ErrClosed means that the object, or its device, has been closed.
	ErrClosed = errors.New("already closed")
	// ErrBusy refuses to close an object that others still need.
	ErrBusy = errors.New("still in use")
	// ErrDeviceRemoved means that the device has gone or failed for good.
	ErrDeviceRemoved = errors.New("the device was removed or has failed; close it, and open it again once it is back")
	// ErrNoDevice means that no usable device was found.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrUnsupported marks a driver, a driver version or a feature that cannot be used.
	ErrUnsupported = errors.ErrUnsupported
	// ErrLockedMemory matches every [LockedMemoryError].
	ErrLockedMemory = errors.New("not enough locked memory")
	// ErrNoResources means that the device or the kernel has no room for one more
	// object, though locked memory would allow it.
	ErrNoResources = errors.New("the device or the kernel is out of resources; close unused objects, and check the function's quota, " +
		"the rdma cgroup, and memory that other code of this process has pinned")
	// ErrInvalidArgument refuses a setting or an attribute.
	ErrInvalidArgument = errors.New("invalid argument")
	// ErrWrongState refuses a post or a transition that a queue pair's state forbids.
	ErrWrongState = errors.New("wrong queue pair state")
	// ErrOverrun means that a completion queue was full, and lost a completion.
	ErrOverrun = errors.New("the completion queue overran and lost completions; make it as deep as all its work queues together")
	// ErrQueueFull refuses a request for which a work queue has no room yet.
	ErrQueueFull = provider.ErrQueueFull
	// ErrInvalidRequest refuses a work request that could never run.
	ErrInvalidRequest = provider.ErrInvalidRequest
	// ErrTooLarge refuses a queue that the device cannot make.
	ErrTooLarge = provider.ErrTooLarge
)

// OpError is a failure on this side. The peer's come as completions.
type OpError struct {
	Op     string // such as "register memory"
	Device string // empty if none was chosen yet
	Err    error  // the cause, which may match a syscall.Errno
}

func (e *OpError) Error() string {
	if e.Device == "" {
		return e.Op + ": " + e.Err.Error()
	}
	return e.Op + " on " + e.Device + ": " + e.Err.Error()
}

func (e *OpError) Unwrap() error { return e.Err }

// LockedMemoryError says that the kernel refused to pin memory. Regions count
// towards the limit, by whole pages, and so do a card's queues.
type LockedMemoryError struct {
	Limit, Pinned, Wanted int64 // in bytes
	Err                   error // the kernel's errno
}

func (e *LockedMemoryError) Error() string {
	return fmt.Sprintf("%v: %d KiB are wanted and %d KiB pinned, and the limit is %d KiB; "+
		"raise it (ulimit -l, systemd's LimitMEMLOCK, docker's --ulimit memlock=-1) or run setcap cap_ipc_lock+ep on the program",
		ErrLockedMemory, e.Wanted>>10, e.Pinned>>10, e.Limit>>10)
}

func (e *LockedMemoryError) Unwrap() []error { return []error{ErrLockedMemory, e.Err} }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalidArgument, fmt.Sprintf(format, args...))
}

// limit is a setting with the range that it must lie in.
type limit struct {
	name               string
	value, least, most int
}

func checkRanges(limits ...limit) error {
	for _, l := range limits {
		if l.value < l.least || l.value > l.most {
			return invalid("%s is %d, and must be from %d to %d", l.name, l.value, l.least, l.most)
		}
	}
	return nil
}

// checkSizes is checkRanges for the sizes of a queue.
func checkSizes(limits ...limit) error {
	for _, l := range limits {
		if l.value > l.most {
			return fmt.Errorf("%w: %s is %d, and the limit is %d", ErrTooLarge, l.name, l.value, l.most)
		}
	}
	return checkRanges(limits...)
}

// nameOf returns the name of a constant of the kernel's.
func nameOf[T ~uint8 | ~uint32](names []string, kind string, value T) string {
	if int(value) < len(names) && names[value] != "" {
		return names[value]
	}
	return fmt.Sprintf("%s %d", kind, uint32(value))
}
