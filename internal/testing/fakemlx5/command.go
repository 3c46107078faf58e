package fakemlx5

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// command is one uverbs ioctl.
type command struct {
	object, method uint16
	attrs          map[uint16]*abi.IbUverbsAttr
	// shown has the text of each attribute for the log.
	shown map[uint16]string
}

func parseCommand(arg unsafe.Pointer) *command {
	header := (*abi.IbUverbsIoctlHdr)(arg)
	c := &command{object: header.ObjectId, method: header.MethodId, attrs: map[uint16]*abi.IbUverbsAttr{}, shown: map[uint16]string{}}
	if header.NumAttrs == 0 {
		return c
	}
	list := unsafe.Slice((*abi.IbUverbsAttr)(unsafe.Add(arg, unsafe.Sizeof(*header))), header.NumAttrs)
	for i := range list {
		c.attrs[list[i].AttrId] = &list[i]
		c.shown[list[i].AttrId] = ""
	}
	return c
}

// memoryAt returns the process's memory, as the kernel and an adapter reach it.
func memoryAt(address uint64, length int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), length)
}

// input returns a copy of an input, or of a handle; nil if it is absent.
func (c *command) input(id uint16) []byte {
	switch a := c.attrs[id]; {
	case a == nil:
		return nil
	case a.Len <= 8:
		return bytes.Clone(abi.Bytes(&a.Data))
	default:
		return bytes.Clone(memoryAt(a.Data, int(a.Len)))
	}
}

func get[T any](c *command, id uint16) T { return abi.Decode[T](c.input(id)) }

// put fills an output, if the caller asked for it.
func put[T any](c *command, id uint16, value T) {
	if a := c.attrs[id]; a != nil {
		out := memoryAt(a.Data, int(a.Len))
		clear(out[copy(out, abi.Bytes(&value)):])
		a.Flags |= abi.UVERBS_ATTR_F_VALID_OUTPUT
		c.shown[id] = fmt.Sprint("out", a.Len)
	}
}

// give returns a new handle or descriptor.
func (c *command) give(id uint16, value uint32) { c.attrs[id].Data = uint64(value) }

// show logs a structure in place of an input's own bytes.
func (c *command) show(id uint16, value any) { c.shown[id] = fmt.Sprintf("%+v", value) }

// hide leaves attributes out of the log.
func (c *command) hide(ids ...uint16) {
	for _, id := range ids {
		delete(c.shown, id)
	}
}

func (c *command) appendLine(log []byte) []byte {
	log = fmt.Appendf(log, "%#x.%#x", c.object, c.method)
	for _, id := range slices.Sorted(maps.Keys(c.shown)) {
		if c.shown[id] != "" {
			log = fmt.Appendf(log, " %#x=%s", id, c.shown[id])
		} else {
			log = fmt.Appendf(log, " %#x=%x", id, c.input(id))
		}
	}
	return append(log, '\n')
}
