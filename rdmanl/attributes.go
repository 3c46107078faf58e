package rdmanl

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/mdlayher/netlink"
)

// attributes is one level of a reply. An absent attribute reads as zero, since
// kernels and drivers each leave some out. A malformed one sets the error that
// all levels of the reply share.
type attributes struct {
	all []netlink.Attribute
	err *error
}

func decode[T any](data []byte, read func(attributes) T) (T, error) {
	var err error
	value := read(attributes{err: &err}.parse(data))
	return value, err
}

func (a attributes) malformed(format string, args ...any) {
	if *a.err == nil {
		*a.err = fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
	}
}

func (a attributes) parse(data []byte) attributes {
	all, err := netlink.UnmarshalAttributes(data)
	if err != nil {
		a.malformed("%v", err)
	}
	for i := range all {
		// The kernel flags some of its nested attributes, and not others.
		all[i].Type &^= netlink.Nested | netlink.NetByteOrder
	}
	return attributes{all: all, err: a.err}
}

func (a attributes) find(kind uint16) ([]byte, bool) {
	for _, attribute := range a.all {
		if attribute.Type == kind {
			return attribute.Data, true
		}
	}
	return nil, false
}

func (a attributes) has(kind uint16) bool {
	_, ok := a.find(kind)
	return ok
}

// sized always returns size bytes.
func (a attributes) sized(kind uint16, size int) []byte {
	data, ok := a.find(kind)
	if ok && len(data) == size {
		return data
	}
	if ok {
		a.malformed("attribute %d has %d bytes, want %d", kind, len(data), size)
	}
	return make([]byte, size)
}

func (a attributes) u8(kind uint16) uint8   { return a.sized(kind, 1)[0] }
func (a attributes) u32(kind uint16) uint32 { return binary.NativeEndian.Uint32(a.sized(kind, 4)) }
func (a attributes) u64(kind uint16) uint64 { return binary.NativeEndian.Uint64(a.sized(kind, 8)) }
func (a attributes) flag(kind uint16) bool  { return a.u8(kind) != 0 }

func (a attributes) text(kind uint16) string {
	data, _ := a.find(kind)
	text, _, _ := bytes.Cut(data, []byte{0})
	return string(text)
}

// table reads each entry of a nested table.
func table[T any](a attributes, kind, entryKind uint16, read func(attributes) T) []T {
	data, _ := a.find(kind)
	var values []T
	for _, entry := range a.parse(data).all {
		if entry.Type == entryKind {
			values = append(values, read(a.parse(entry.Data)))
		}
	}
	return values
}

// counts reads a table whose entries are each a name and a number.
func counts(a attributes, kind, entryKind, nameKind, valueKind uint16) map[string]uint64 {
	byName := map[string]uint64{}
	for _, entry := range table(a, kind, entryKind, func(entry attributes) attributes { return entry }) {
		byName[entry.text(nameKind)] = entry.u64(valueKind)
	}
	return byName
}
