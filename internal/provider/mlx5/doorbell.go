package mlx5

import "unsafe"

// doorbell is what the assembly routine needs to tell the adapter of new work.
//
// Nothing comes back from a register. Once a device is removed, the kernel
// puts a dummy page in its place and doorbells vanish without a sign, so
// package uverbs watches the event file and shuts the gates.
type doorbell struct {
	register
	record *uint32
	// count is what goes in the record.
	count uint32
	// source is a ring of mask+1 bytes that holds, at last, what goes to the register.
	source     unsafe.Pointer
	mask, last uintptr
}

// lastRung is the half of the register that ring has just turned away from.
func (d *doorbell) lastRung() unsafe.Pointer {
	at := uintptr(d.address)
	return unsafe.Add(d.address, int(at^d.half)-int(at))
}
