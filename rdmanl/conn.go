// Package rdmanl speaks the kernel's RDMA netlink family. It lists what the
// rdma tool shows (devices, ports, resources, counters and system settings),
// follows device events, and adds and deletes Soft-RoCE devices.
//
// Only changes need a privilege, CAP_NET_ADMIN.
package rdmanl

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/sys"
)

var (
	// ErrUnavailable means that the kernel has no RDMA subsystem loaded.
	ErrUnavailable = errors.New("the kernel has no RDMA support loaded (run: sudo modprobe ib_core)")
	// ErrNotFound means that no RDMA device has the given name or index.
	ErrNotFound = errors.New("no such RDMA device")
	// ErrMalformed means that a reply does not have the form that Linux sends.
	ErrMalformed = errors.New("malformed reply")
)

// OpError is the error of every operation in this package.
type OpError struct {
	Op  string // what was asked, and of which device
	Err error  // the cause, which may match a syscall.Errno
}

func (e *OpError) Error() string { return "rdmanl: " + e.Op + ": " + e.Err.Error() }
func (e *OpError) Unwrap() error { return e.Err }

func fail(op string, err error) error {
	if err == nil {
		return nil
	}
	return &OpError{Op: op, Err: err}
}

// Conn is a socket of the RDMA netlink family. It is safe for concurrent use.
type Conn struct {
	socket *netlink.Conn
}

// Dial opens a Conn. It sees the devices of the caller's network namespace.
func Dial() (*Conn, error) {
	socket, err := sys.Current().Netlink()
	if errors.Is(err, syscall.EPROTONOSUPPORT) {
		err = fmt.Errorf("%w: %w", ErrUnavailable, syscall.EPROTONOSUPPORT)
	}
	if err != nil {
		return nil, fail("dial", err)
	}
	return &Conn{socket: socket}, nil
}

// Close closes the socket.
func (c *Conn) Close() error { return fail("close", c.socket.Close()) }

// clientShift places the client beside the command, as RDMA_NL_GET_TYPE does.
const clientShift = 10

func messageType(command uint16) netlink.HeaderType {
	return netlink.HeaderType(abi.RDMA_NL_NLDEV<<clientShift | command)
}

// request is one command of the nldev client.
type request struct {
	command uint16
	flags   netlink.HeaderFlags
	*netlink.AttributeEncoder
}

func newRequest(command uint16, flags netlink.HeaderFlags) request {
	return request{command, netlink.Request | flags, netlink.NewAttributeEncoder()}
}

func deviceRequest(command uint16, flags netlink.HeaderFlags, device uint32) request {
	r := newRequest(command, flags)
	r.Uint32(abi.RDMA_NLDEV_ATTR_DEV_INDEX, device)
	return r
}

// execute returns every part of the reply.
func (c *Conn) execute(r request) ([]netlink.Message, error) {
	data, err := r.Encode()
	if err != nil {
		return nil, err
	}
	header := netlink.Header{Type: messageType(r.command), Flags: r.flags}
	parts, err := c.socket.Execute(netlink.Message{Header: header, Data: data})
	return parts, explain(err)
}

// explain strips the socket library's wording from the kernel's answer.
func explain(err error) error {
	errno, ok := errors.AsType[syscall.Errno](err)
	if !ok {
		return err
	}
	if errno == syscall.EPERM {
		return fmt.Errorf("%w (this needs CAP_NET_ADMIN: run it with sudo)", errno)
	}
	return errno
}

// list decodes each part of a reply into any number of values.
func list[T any](c *Conn, r request, read func(attributes) []T) ([]T, error) {
	parts, err := c.execute(r)
	if err != nil {
		return nil, err
	}
	var all []T
	for _, part := range parts {
		values, err := decode(part.Data, read)
		if err != nil {
			return nil, err
		}
		all = append(all, values...)
	}
	return all, nil
}

// single adapts the reader of a part that holds one value to list.
func single[T any](read func(attributes) T) func(attributes) []T {
	return func(a attributes) []T { return []T{read(a)} }
}

// get decodes a reply that has one part.
func get[T any](c *Conn, r request, read func(attributes) T) (T, error) {
	values, err := list(c, r, single(read))
	if err == nil && len(values) != 1 {
		err = fmt.Errorf("%w: %d parts, want one", ErrMalformed, len(values))
	}
	if err != nil {
		var zero T
		return zero, err
	}
	return values[0], nil
}

// failOn names the device of a failed operation. The kernel answers an unknown
// index with the same EINVAL as any other mistake, so it looks which it was.
func (c *Conn) failOn(device uint32, op string, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, syscall.EINVAL) {
		if _, missing := c.find(func(d Device) bool { return d.Index == device }); errors.Is(missing, ErrNotFound) {
			err = missing
		}
	}
	return fail(fmt.Sprintf("%s of device %d", op, device), err)
}
