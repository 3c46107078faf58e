// Package ifc lays types over the structures that Linux's mlx5 driver shares
// with a card's firmware. They are generated from the driver's mlx5_ifc.h, for
// the fields that fields.txt lists. To change them, edit that file and run:
//
//	go run ./gen LINUX/include/linux/mlx5/mlx5_ifc.h
//
// Each type is a view of bytes, which must number at least its Size. A nested
// structure's view runs to the end of its parent's, since some end in a list.
package ifc

import "encoding/binary"

// Layout is any of the generated types.
type Layout interface {
	~[]byte
	// Size is the number of bytes before the list that may end the structure.
	Size() int
}

// New returns a zeroed structure.
func New[T Layout]() T { return make(T, T(nil).Size()) }

// Bits count from the top of byte 0, and no field straddles a 32-bit word.

func get(b []byte, offset, bits int) uint32 {
	return binary.BigEndian.Uint32(b[offset/32*4:]) << (offset % 32) >> (32 - bits)
}

func set(b []byte, offset, bits int, value uint32) {
	word, shift := b[offset/32*4:], 32-offset%32-bits
	mask := ^uint32(0) >> (32 - bits) << shift
	binary.BigEndian.PutUint32(word, binary.BigEndian.Uint32(word)&^mask|value<<shift&mask)
}

func setFlag(b []byte, offset int, on bool) {
	var value uint32
	if on {
		value = 1
	}
	set(b, offset, 1, value)
}

func get64(b []byte, offset int) uint64        { return binary.BigEndian.Uint64(b[offset/8:]) }
func set64(b []byte, offset int, value uint64) { binary.BigEndian.PutUint64(b[offset/8:], value) }
