package provider

import "unsafe"

// Lend returns the pointer that it is given, unseen by escape analysis. A slice that goes
// to an interface would move to the heap, and a caller's literal would allocate. It is for
// posts and polls, which keep no pointer to what they are given.
//
// The stack must not move while the pointer is a number, hence nosplit.
//
//go:nosplit
func Lend(address uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&address)) }
