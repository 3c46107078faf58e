package provider

import "unsafe"

// Lend returns its argument, unseen by escape analysis. A slice that goes to an
// interface would move to the heap, and a caller's literal would allocate. It
// is for posts and polls, which keep no pointer to what they are given.
func Lend[T any](slice []T) []T {
	address := uintptr(unsafe.Pointer(unsafe.SliceData(slice)))
	return unsafe.Slice(*(**T)(unsafe.Pointer(&address)), len(slice))
}
