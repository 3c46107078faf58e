package sim

import (
	"math"
	"slices"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

// verbsIoctl is RDMA_VERBS_IOCTL.
const verbsIoctl = 0xc0181b01

// command is one uverbs ioctl. Its attributes are the caller's own memory.
type command struct {
	ctx   *context
	attrs []abi.IbUverbsAttr
}

// method is an ioctl method, with the attributes that Linux declares for it.
type method struct {
	call  Syscall
	run   func(*command) error
	attrs []attrSpec
}

type attrKind uint8

const (
	pointerIn attrKind = iota
	pointerOut
	newObject
	objectIn
	asyncFileIn
	channelIn
)

type attrSpec struct {
	id       uint16
	kind     attrKind
	min, max uintptr // of a pointer's length
	object   uint16
	optional bool
}

const anyLength = math.MaxUint16

func (s attrSpec) orNone() attrSpec {
	s.optional = true
	return s
}

// Ioctl follows ib_uverbs_ioctl.
//
//go:nocheckptr
func (ctx *context) Ioctl(request uintptr, arg unsafe.Pointer) error {
	return ctx.do(func() error {
		if request != verbsIoctl {
			return syscall.ENOTTY
		}
		header := (*abi.IbUverbsIoctlHdr)(arg)
		size := unsafe.Sizeof(*header) + uintptr(header.NumAttrs)*unsafe.Sizeof(abi.IbUverbsAttr{})
		switch {
		case uintptr(header.Length) != size || size > uintptr(ctx.kernel.config.PageSize):
			return syscall.EINVAL
		case header.Reserved1 != 0 || header.Reserved2 != 0:
			return syscall.EPROTONOSUPPORT
		case header.DriverId != ctx.dev.DriverID:
			return syscall.EINVAL
		}
		m, known := methods[methodID{header.ObjectId, header.MethodId}]
		if !known {
			return syscall.EPROTONOSUPPORT
		}
		c := &command{ctx: ctx}
		if header.NumAttrs > 0 {
			c.attrs = unsafe.Slice((*abi.IbUverbsAttr)(unsafe.Add(arg, unsafe.Sizeof(*header))), header.NumAttrs)
		}
		if err := c.check(m.attrs); err != nil {
			return err
		}
		if m.call != AnySyscall { // INVOKE_WRITE admits its own commands
			if err := ctx.admit(m.call); err != nil {
				return err
			}
		}
		return m.run(c)
	})
}

// admit decides whether a well-formed command may run.
func (ctx *context) admit(call Syscall) error {
	if err := ctx.kernel.syscalls.Decide(call); err != nil {
		return err
	}
	switch {
	case ctx.gone && (!call.Destroys() || call == DestroyUAR): // the driver's own methods go with it
		return syscall.EIO
	case !ctx.created && call != GetContext:
		return syscall.EINVAL
	}
	return nil
}

func (c *command) check(specs []attrSpec) error {
	for i := range c.attrs {
		attr := &c.attrs[i]
		known := slices.IndexFunc(specs, func(s attrSpec) bool { return s.id == attr.AttrId })
		switch {
		case known < 0 && attr.Flags&abi.UVERBS_ATTR_F_MANDATORY != 0:
			return syscall.EPROTONOSUPPORT
		case known < 0:
			continue
		case c.find(attr.AttrId) != attr || *attr.AttrData.Reserved() != 0:
			return syscall.EINVAL
		}
		if err := c.checkAttr(attr, specs[known]); err != nil {
			return err
		}
	}
	for _, spec := range specs {
		if !spec.optional && c.find(spec.id) == nil {
			return syscall.EINVAL
		}
	}
	return nil
}

func (c *command) checkAttr(attr *abi.IbUverbsAttr, spec attrSpec) error {
	if length := uintptr(attr.Len); length < spec.min || length > spec.max {
		return syscall.EINVAL
	}
	switch spec.kind {
	case pointerIn, pointerOut:
		// A small number here is a value where an address belongs.
		if (attr.Len > inlineLimit || spec.kind == pointerOut && attr.Len > 0) && attr.Data < connectx.UARSize {
			return syscall.EFAULT
		}
	case objectIn:
		_, err := c.ctx.object(spec.object, attr.Data)
		return err
	case asyncFileIn, channelIn:
		if f := c.eventFile(attr.AttrId); f == nil || f.ctx != c.ctx || f.async != (spec.kind == asyncFileIn) {
			return syscall.EBADF
		}
	}
	return nil
}

func (c *command) find(id uint16) *abi.IbUverbsAttr {
	for i := range c.attrs {
		if c.attrs[i].AttrId == id {
			return &c.attrs[i]
		}
	}
	return nil
}

// inlineLimit is the longest input that travels inside its attribute.
const inlineLimit = 8

// in returns an input, which is empty if it was left out.
func (c *command) in(id uint16) []byte {
	switch attr := c.find(id); {
	case attr == nil:
		return nil
	case attr.Len <= inlineLimit:
		return abi.Bytes(&attr.Data)[:attr.Len]
	default:
		return userBytes(attr.Data, int(attr.Len))
	}
}

// out returns an output's buffer, which is empty if it was left out.
func (c *command) out(id uint16) []byte {
	if attr := c.find(id); attr != nil {
		return userBytes(attr.Data, int(attr.Len))
	}
	return nil
}

func get[T any](c *command, id uint16) T { return abi.Decode[T](c.in(id)) }

// put writes as much of an output as fits.
func put[T any](c *command, id uint16, value T) { c.putBytes(id, abi.Bytes(&value)) }

func (c *command) putBytes(id uint16, value []byte) {
	if attr := c.find(id); attr != nil {
		copy(c.out(id), value)
		attr.Flags |= abi.UVERBS_ATTR_F_VALID_OUTPUT
	}
}

// named returns the object in an attribute that check has passed, or nil.
func named[T object](c *command, id uint16) (found T) {
	if attr := c.find(id); attr != nil {
		found, _ = c.ctx.handles[attr.Data].object.(T)
	}
	return found
}

// created writes a new object's handle back into its attribute.
func (c *command) created(id, kind uint16, o object) { c.find(id).Data = uint64(c.ctx.add(kind, o)) }

func (c *command) eventFile(id uint16) *eventFile {
	attr := c.find(id)
	if attr == nil {
		return nil
	}
	f, _ := c.ctx.kernel.files[int(attr.Data)].(*eventFile)
	return f
}

func (c *command) eventTarget(file, userHandle uint16) eventTarget {
	target := eventTarget{file: c.eventFile(file), element: get[uint64](c, userHandle)}
	if target.file == nil {
		target.file = c.ctx.defaultFile
	}
	return target
}

func allZero(b []byte) bool { return !slices.ContainsFunc(b, func(x byte) bool { return x != 0 }) }
