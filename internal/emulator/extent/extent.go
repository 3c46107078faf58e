// Package extent is the emulators' arithmetic of addresses and sizes.
package extent

import (
	"math/bits"
	"unsafe"
)

// Span is a range of this process's addresses.
type Span struct{ Start, End uintptr }

// Of returns where a slice lies.
func Of(b []byte) Span {
	start := uintptr(unsafe.Pointer(unsafe.SliceData(b)))
	return Span{start, start + uintptr(len(b))}
}

// Overlaps tells whether two spans share an address.
func (s Span) Overlaps(other Span) bool { return s.Start < other.End && other.Start < s.End }

// Contains tells whether all of other lies in s.
func (s Span) Contains(other Span) bool { return s.Start <= other.Start && other.End <= s.End }

// RoundUp returns the least multiple of unit that is at least n.
func RoundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// CeilPowerOfTwo returns the least power of two that is at least n.
func CeilPowerOfTwo(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }
