//go:build amd64 || arm64

package mlx5

const hasDoorbell = true

// ring stores count, big-endian, in the record. Then it copies blocks from
// offset in the source to the register or, if blocks is 0, stores the 8 bytes
// at offset there. Last it turns to the register's other half. Fences order
// earlier stores before the record and the record before the register, and
// flush the register's write-combining buffer.
//
// It is all one assembly function because the runtime never preempts those: a
// goroutine cannot move to another processor while the buffer is half full.
// Go has no other safe way to write a register. copy promises neither order
// nor width, and an atomic store also reads on amd64.
//
//go:noescape
func ring(bell *doorbell, count, offset, blocks uintptr)
