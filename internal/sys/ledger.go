package sys

import (
	"sync"
	"sync/atomic"
)

// Ledger mirrors the kernel's count of a process's pinned bytes, rings
// included. The zero value is ready, and safe for concurrent use.
type Ledger struct {
	pinned atomic.Int64

	// Budget holds the policy that package frwr builds on these figures.
	Budget struct {
		sync.Once
		Value any
	}
}

// Add records bytes that were pinned or, if negative, released.
func (l *Ledger) Add(bytes int64) { l.pinned.Add(bytes) }

// Pinned returns the bytes that are pinned now.
func (l *Ledger) Pinned() int64 { return l.pinned.Load() }

// PinnedSize is what the kernel charges for a range: every page that it
// touches, once for each registration.
func PinnedSize(address uintptr, length, pageSize int) int64 {
	mask := uintptr(pageSize - 1)
	return int64((address+uintptr(length)+mask)&^mask - address&^mask)
}
