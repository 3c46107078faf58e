package abi

import "unsafe"

// Bytes returns the memory of a structure that holds no pointers.
func Bytes[T any](v *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v))
}

// Decode returns the structure at the start of b. Fields beyond the end of b
// are zero, which is how the kernel reads a structure that has grown.
func Decode[T any](b []byte) (v T) {
	copy(Bytes(&v), b)
	return v
}
