package provider

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/uverbs/work"
)

var (
	// ErrQueueFull refuses a request for which a ring has no room.
	ErrQueueFull = errors.New("work queue is full: poll for completions first, and signal at least one send in each queue depth")
	// ErrInvalidRequest refuses a request that could never run.
	ErrInvalidRequest = errors.New("invalid work request")
	// ErrTooLarge refuses a queue that the device cannot make.
	ErrTooLarge = errors.New("queue is too large for the device")
)

// PinError is the failure of a command that had to pin memory. From its
// figures the core tells whether the limit of locked memory was the cause.
type PinError struct {
	// Bytes were wanted, and Pinned were the process's already.
	Bytes, Pinned int64
	Err           error
}

func (e *PinError) Error() string { return e.Err.Error() }
func (e *PinError) Unwrap() error { return e.Err }

// AtomicSize is the length and alignment of an atomic's operand.
const AtomicSize = 8

// WindowAccess is every right that a window can grant.
const WindowAccess = work.RemoteRead | work.RemoteWrite | work.RemoteAtomic

// SendFlags is every flag of a send request.
const SendFlags = work.Fence | work.Signaled | work.Solicited

const maxQPNum = 1<<24 - 1

const (
	datagramOps  = 1<<work.OpSend | 1<<work.OpSendImm
	connectedOps = datagramOps | 1<<work.OpSendInvalidate | 1<<work.OpWrite | 1<<work.OpWriteImm | 1<<work.OpBind | 1<<work.OpLocalInvalidate
	fetchingOps  = 1<<work.OpRead | 1<<work.OpCompareSwap | 1<<work.OpFetchAdd
)

// Opcodes has a bit for each opcode that the transport carries.
func (t Transport) Opcodes() uint32 {
	return [...]uint32{RC: connectedOps | fetchingOps, UC: connectedOps, UD: datagramOps}[t]
}

// Invalid returns an ErrInvalidRequest with its cause.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalidRequest, fmt.Sprintf(format, args...))
}

// ErrForeignPath refuses a datagram whose Path is not of the sending device.
var ErrForeignPath = Invalid("a send on a UD queue pair needs To, made by an address handle of the same device")

// CheckSend is the rule for which send requests every provider refuses. The
// provider itself checks the Path of a datagram.
func CheckSend(wr *work.SendWR, transport Transport, caps *Caps) error {
	switch {
	case transport.Opcodes()>>wr.Op&1 == 0:
		return Invalid("%v cannot be posted to the send queue of a %v queue pair", wr.Op, transport)
	case wr.Flags&^SendFlags != 0:
		return Invalid("unknown flags %#x", uint8(wr.Flags&^SendFlags))
	case wr.Op == work.OpLocalInvalidate:
		return nil
	case wr.Op == work.OpBind:
		return checkBind(wr)
	case transport == UD && wr.To == nil:
		return ErrForeignPath
	case transport == UD && wr.To.QPNum > maxQPNum:
		return Invalid("queue pair numbers have 24 bits, not %#x", wr.To.QPNum)
	case len(wr.Inline) != 0:
		return checkInline(wr, caps)
	case wr.Op == work.OpCompareSwap || wr.Op == work.OpFetchAdd:
		if !AtomicIsValid(wr) {
			return Invalid("%v needs exactly one SGE of %d bytes, and a RemoteAddr that is a multiple of %[2]d", wr.Op, AtomicSize)
		}
	}
	if err := CheckSGEs(wr.SGEs, caps.SendSGEs); err != nil {
		return err
	}
	if length := LengthOf(wr); length > uint64(caps.MaxMessage) {
		return Invalid("a message of %d bytes, but the device's longest is %d; split it", length, caps.MaxMessage)
	}
	return nil
}

// LengthOf returns the bytes of a request's data.
func LengthOf(wr *work.SendWR) uint64 {
	length := uint64(len(wr.Inline))
	for i := range wr.SGEs {
		length += uint64(wr.SGEs[i].Len)
	}
	return length
}

// CheckDatagram is the rule for a datagram's length, which rxe would drop in
// silence and an adapter would stop the send queue for.
func CheckDatagram(length uint64, mtu int) error {
	if length > uint64(mtu) {
		return Invalid("a datagram of %d bytes, but the port's MTU is %d", length, mtu)
	}
	return nil
}

// CheckSGEs is the rule for a gather or scatter list.
func CheckSGEs(list []work.SGE, limit int) error {
	if len(list) > limit {
		return Invalid("%d SGEs, but the queue was made for %d", len(list), limit)
	}
	for i := range list {
		if list[i].Len > work.MaxSGELen {
			return Invalid("an SGE of %d bytes; split it into parts under 2 GiB", list[i].Len)
		}
	}
	return nil
}

func checkInline(wr *work.SendWR, caps *Caps) error {
	switch {
	case fetchingOps>>wr.Op&uint32(1) != 0:
		return Invalid("%v puts its result in SGEs, and cannot be inline", wr.Op)
	case len(wr.SGEs) != 0:
		return Invalid("both Inline and SGEs are set; use one")
	case len(wr.Inline) > caps.MaxInline:
		return Invalid("%d inline bytes, but the queue pair's MaxInline is %d", len(wr.Inline), caps.MaxInline)
	}
	return nil
}

// AtomicIsValid is CheckSend's rule for an atomic's buffers, in a form that inlines.
func AtomicIsValid(wr *work.SendWR) bool {
	return len(wr.SGEs) == 1 && wr.SGEs[0].Len == AtomicSize && wr.RemoteAddr%AtomicSize == 0
}

// BindIsValid is CheckSend's rule for OpBind, in a form that inlines.
func BindIsValid(wr *work.SendWR) bool {
	b := wr.Bind
	return b != nil && b.Range.Len-1 < work.MaxSGELen && b.Access&^WindowAccess == 0 && (b.NewKey^wr.RKey)>>8 == 0
}

func checkBind(wr *work.SendWR) error {
	switch b := wr.Bind; {
	case BindIsValid(wr):
		return nil
	case b == nil:
		return Invalid("a bind needs Bind")
	case b.Access&^WindowAccess != 0:
		return Invalid("a window grants only RemoteRead, RemoteWrite and RemoteAtomic, not %#x", uint32(b.Access&^WindowAccess))
	case (b.NewKey^wr.RKey)>>8 != 0:
		return Invalid("a bind changes only the low byte of a key, not %#x to %#x", wr.RKey, b.NewKey)
	default:
		return Invalid("a window of %d bytes; it needs at least 1, and under 2 GiB", b.Range.Len)
	}
}
