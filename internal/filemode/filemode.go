// Package filemode converts between Go's file modes and the twelve bits that Unix and NFS have.
package filemode

import "io/fs"

var special = [...]struct {
	bit  uint32
	mode fs.FileMode
}{{0o4000, fs.ModeSetuid}, {0o2000, fs.ModeSetgid}, {0o1000, fs.ModeSticky}}

// Bits leaves out the file's type.
func Bits(mode fs.FileMode) uint32 {
	bits := uint32(mode.Perm())
	for _, s := range special {
		if mode&s.mode != 0 {
			bits |= s.bit
		}
	}
	return bits
}

// FromBits ignores all but the lowest twelve.
func FromBits(bits uint32) fs.FileMode {
	mode := fs.FileMode(bits).Perm()
	for _, s := range special {
		if bits&s.bit != 0 {
			mode |= s.mode
		}
	}
	return mode
}
