package ioctl

import "github.com/verbena-rdma/verbena/internal/abi"

type attrKind uint8

const (
	absent attrKind = iota
	immediate
	input
	output
	created
)

// Attr is one attribute of a method. The zero Attr is left out of the command,
// which suits attributes that are only sometimes present.
type Attr struct {
	id       uint16
	kind     attrKind
	optional bool
	length   uint16 // of an immediate
	value    uint64
	buffer   []byte
	result   *uint32
}

// Const is a constant, a set of flags or another 64-bit input.
func Const(id uint16, value uint64) Attr {
	return Attr{id: id, kind: immediate, length: 8, value: value}
}

// Uint32 is an input or a set of flags that the kernel declares as 32 bits.
func Uint32(id uint16, value uint32) Attr {
	attr := Attr{id: id, kind: immediate, length: 4}
	// The kernel reads the first bytes of the field, whatever the byte order.
	copy(abi.Bytes(&attr.value), abi.Bytes(&value))
	return attr
}

// In is an input of any length. An empty one is left out.
func In(id uint16, data []byte) Attr { return withBuffer(id, input, data) }

// Out is an output, which fills result if the method succeeds. Bytes that the
// kernel does not write become zero. An empty one is left out.
func Out(id uint16, result []byte) Attr { return withBuffer(id, output, result) }

func withBuffer(id uint16, kind attrKind, buffer []byte) Attr {
	if len(buffer) == 0 {
		return Attr{}
	}
	return Attr{id: id, kind: kind, buffer: buffer}
}

// Handle names an existing object.
func Handle(id uint16, handle uint32) Attr {
	return Attr{id: id, kind: immediate, value: uint64(handle)}
}

// FD names an existing object that is a file descriptor.
func FD(id uint16, fd int) Attr { return Attr{id: id, kind: immediate, value: uint64(fd)} }

// NewHandle asks for a new object. If the method succeeds, result holds its
// handle or, for an object that is a file, its descriptor.
func NewHandle(id uint16, result *uint32) Attr { return Attr{id: id, kind: created, result: result} }

// Optional lets a kernel that does not know the attribute ignore it. Otherwise
// such a kernel fails the method with EPROTONOSUPPORT.
func (a Attr) Optional() Attr {
	a.optional = true
	return a
}

// Payload is a request and the room for its response. Either may be empty.
type Payload struct{ In, Out []byte }

// DriverIn is the attribute that carries a driver's own request.
func DriverIn(data []byte) Attr { return In(abi.UVERBS_ATTR_UHW_IN, data) }

// DriverOut is the attribute that receives a driver's own response.
func DriverOut(result []byte) Attr { return Out(abi.UVERBS_ATTR_UHW_OUT, result) }
