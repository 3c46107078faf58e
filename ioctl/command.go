package ioctl

import (
	"fmt"
	"math"
	"runtime"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

const (
	// MaxAttrs is the most attributes that one method takes.
	MaxAttrs = 64
	// MaxBuffer is the longest input or output of one attribute.
	MaxBuffer = math.MaxUint16

	// An input of at most inlineInput bytes travels in the attribute itself.
	inlineInput = 8
	wordSize    = 8
)

// command is what the kernel reads and writes during one call.
type command struct {
	header abi.IbUverbsIoctlHdr
	attrs  [MaxAttrs]abi.IbUverbsAttr

	payloads []uint64 // words, so that every buffer is aligned
	pinner   runtime.Pinner
}

var commands = sync.Pool{New: func() any { return &command{payloads: make([]uint64, 128)} }}

func (c *command) release() {
	c.pinner.Unpin()
	commands.Put(c)
}

// words is the room that an attribute takes among the payloads.
func (a *Attr) words() int {
	if a.kind == input && len(a.buffer) <= inlineInput {
		return 0
	}
	return (len(a.buffer) + wordSize - 1) / wordSize
}

// payload returns the bytes of an attribute that starts at the given word.
func (c *command) payload(word int, a *Attr) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&c.payloads[word])), len(a.buffer))
}

func (c *command) reserve(attrs []Attr) error {
	if len(attrs) > MaxAttrs {
		return fmt.Errorf("ioctl: %d attributes, and the limit is %d", len(attrs), MaxAttrs)
	}
	words := 0
	for i := range attrs {
		if len(attrs[i].buffer) > MaxBuffer {
			return fmt.Errorf("ioctl: attribute %#x has %d bytes, and the limit is %d", attrs[i].id, len(attrs[i].buffer), MaxBuffer)
		}
		words += attrs[i].words()
	}
	if words > len(c.payloads) {
		c.payloads = make([]uint64, words)
	}
	// The command itself is an argument of the system call, which protects it.
	// The payloads are named only by integers.
	if words > 0 {
		c.pinner.Pin(&c.payloads[0])
	}
	return nil
}

func (c *command) encode(header abi.IbUverbsIoctlHdr, attrs []Attr) error {
	if err := c.reserve(attrs); err != nil {
		return err
	}
	word := 0
	for i := range attrs {
		attr := &attrs[i]
		if attr.kind == absent {
			continue
		}
		wire := &c.attrs[header.NumAttrs]
		header.NumAttrs++
		*wire = abi.IbUverbsAttr{AttrId: attr.id, Len: attr.length + uint16(len(attr.buffer)), Data: attr.value}
		if !attr.optional {
			wire.Flags = abi.UVERBS_ATTR_F_MANDATORY
		}
		if attr.words() == 0 {
			copy(abi.Bytes(&wire.Data), attr.buffer)
			continue
		}
		payload := c.payload(word, attr)
		word += attr.words()
		wire.Data = uint64(uintptr(unsafe.Pointer(&payload[0])))
		if attr.kind == input {
			copy(payload, attr.buffer)
		} else {
			clear(payload)
		}
	}
	header.Length = uint16(unsafe.Sizeof(header)) + header.NumAttrs*uint16(unsafe.Sizeof(c.attrs[0]))
	c.header = header
	return nil
}

func (c *command) decode(attrs []Attr) {
	index, word := 0, 0
	for i := range attrs {
		attr := &attrs[i]
		switch attr.kind {
		case absent:
			continue
		case output:
			copy(attr.buffer, c.payload(word, attr))
		case created:
			*attr.result = uint32(c.attrs[index].Data)
		}
		index++
		word += attr.words()
	}
}
