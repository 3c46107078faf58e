package oncrpc

import (
	"encoding/binary"
	"fmt"
	"io"
)

// Decoder reads XDR. Any XDR library can read from it, since it is an
// [io.Reader]. After the first failure every method returns a zero value, so a
// caller checks [Decoder.Err] once, at the end. Slices that it returns share
// the memory of the message. It has one owner.
type Decoder struct {
	rest    []byte
	err     error
	buffers [][]byte // for the bulk items still to come
	placed  []int    // bytes that the peer wrote into each of buffers
}

// Reset makes d read xdr.
func (d *Decoder) Reset(xdr []byte) { d.rest, d.err, d.buffers, d.placed = xdr, nil, nil, nil }

// Err returns the first failure. It matches [ErrBadXDR].
func (d *Decoder) Err() error { return d.err }

// Rest returns the bytes that have not been read.
func (d *Decoder) Rest() []byte { return d.rest }

// Read takes raw bytes, for another XDR library. That library must stop before
// a bulk item of a reply, which only [Decoder.Bulk] can find.
func (d *Decoder) Read(p []byte) (int, error) {
	if len(d.rest) == 0 && len(p) > 0 {
		return 0, io.EOF
	}
	n := copy(p, d.rest)
	d.rest = d.rest[n:]
	return n, nil
}

func (d *Decoder) fail(format string, args ...any) {
	if d.err == nil {
		d.err = fmt.Errorf("%w: "+format, append([]any{ErrBadXDR}, args...)...)
	}
	d.rest = nil
}

func (d *Decoder) failShort(wanted uint64) {
	if d.err == nil {
		d.fail("an item needs %d bytes and %d are left", wanted, len(d.rest))
	}
}

// Uint32 reads an unsigned integer or an enumeration.
func (d *Decoder) Uint32() uint32 {
	if len(d.rest) < unit {
		d.failShort(unit)
		return 0
	}
	v := binary.BigEndian.Uint32(d.rest)
	d.rest = d.rest[unit:]
	return v
}

// Uint64 reads an unsigned hyper integer.
func (d *Decoder) Uint64() uint64 {
	if p := d.take(2 * unit); p != nil {
		return binary.BigEndian.Uint64(p)
	}
	return 0
}

// Bool reads a boolean, which is also the marker of optional data.
func (d *Decoder) Bool() bool {
	v := d.Uint32()
	if v > 1 {
		d.fail("%d is no boolean", v)
	}
	return v == 1
}

// Count reads the length of an array whose elements take at least elementSize
// bytes each, and fails if the message cannot hold that many. The result is
// therefore safe to size an allocation with.
func (d *Decoder) Count(elementSize int) int {
	n := uint64(d.Uint32())
	if size := n * uint64(max(elementSize, 1)); size > uint64(len(d.rest)) {
		d.failShort(size)
		return 0
	}
	return int(n)
}

func (d *Decoder) take(n uint32) []byte {
	padded := (uint64(n) + unit - 1) &^ (unit - 1)
	if padded > uint64(len(d.rest)) {
		d.failShort(padded)
		return nil
	}
	p := d.rest[:n:n]
	d.rest = d.rest[padded:]
	return p
}

// FixedOpaque reads n bytes and their padding.
func (d *Decoder) FixedOpaque(n int) []byte { return d.take(uint32(n)) }

// Opaque reads variable-length data.
func (d *Decoder) Opaque() []byte { return d.take(d.Uint32()) }

// Text reads a string.
func (d *Decoder) Text() string { return string(d.Opaque()) }

// Bulk reads variable-length data that the peer appended with [Encoder.Bulk].
// In a call's results it returns the filled part of the next of [Call.Buffers],
// whether the peer placed the data there or sent it in the message. With no
// buffer left it is the same as [Decoder.Opaque].
func (d *Decoder) Bulk() []byte {
	if len(d.buffers) == 0 {
		return d.Opaque()
	}
	buffer, placed := d.buffers[0], 0
	d.buffers = d.buffers[1:]
	if len(d.placed) > 0 {
		placed, d.placed = d.placed[0], d.placed[1:]
	}
	n := d.Uint32()
	switch {
	case d.err != nil:
	case uint64(n) > uint64(len(buffer)):
		d.fail("a bulk item has %d bytes and its buffer %d", n, len(buffer))
	case placed == 0:
		return buffer[:copy(buffer, d.take(n))]
	case placed < int(n) || placed > int(n)+len(Padding(int(n))):
		d.fail("a bulk item has %d bytes and the peer placed %d", n, placed)
	default:
		return buffer[:n]
	}
	return nil
}
