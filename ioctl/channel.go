// Package ioctl is the command channel of a uverbs character device: native
// methods, and the older write commands through INVOKE_WRITE.
//
// Most programs want package uverbs. This one is for methods that uverbs does
// not wrap; the numbers of objects, methods and attributes are those of the
// kernel's rdma/ib_user_ioctl_cmds.h.
//
// Callers pass ordinary byte slices. Each command is copied through pinned
// memory, so no address reaches the kernel that the Go runtime could move or
// free. An address inside a payload, such as the start of a memory region, is
// the caller's to keep valid.
package ioctl

import (
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// File is what a Channel needs of an open character device.
type File interface {
	Ioctl(request uintptr, arg unsafe.Pointer) error
}

// Channel issues commands to one open device. It is safe for concurrent use.
// The kernel's refusals are returned as a bare syscall.Errno.
type Channel struct {
	file     File
	driverID uint32
}

// New returns the channel of an open device. The kernel refuses commands with
// EINVAL unless driverID is the device's, as RDMA netlink reports it.
func New(file File, driverID uint32) *Channel { return &Channel{file, driverID} }

// Open opens a character device such as /dev/infiniband/uverbs0. The caller
// ends the channel, and every object made through it, by calling closeFile.
func Open(path string, driverID uint32) (c *Channel, closeFile func() error, err error) {
	file, err := sys.Current().Open(path)
	if err != nil {
		return nil, nil, err
	}
	return New(file, driverID), file.Close, nil
}

// Call issues a native method of an object. It allocates nothing.
func (c *Channel) Call(object, method uint16, attrs ...Attr) error {
	cmd := commands.Get().(*command)
	defer cmd.release()
	if err := cmd.encode(abi.IbUverbsIoctlHdr{ObjectId: object, MethodId: method, DriverId: c.driverID}, attrs); err != nil {
		return err
	}
	if err := c.file.Ioctl(abi.RDMA_VERBS_IOCTL, unsafe.Pointer(&cmd.header)); err != nil {
		return err
	}
	cmd.decode(attrs)
	return nil
}

// Invoke issues a write command. The core request is the command's structure
// without a header; its response address is ignored, and may be zero. Unlike
// write(2), this works after the process has changed its credentials.
func (c *Channel) Invoke(writeCommand uint32, core, driver Payload) error {
	return c.Call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE,
		Const(abi.UVERBS_ATTR_WRITE_CMD, uint64(writeCommand)),
		In(abi.UVERBS_ATTR_CORE_IN, core.In), Out(abi.UVERBS_ATTR_CORE_OUT, core.Out),
		DriverIn(driver.In), DriverOut(driver.Out))
}
