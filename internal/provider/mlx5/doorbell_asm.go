//go:build amd64 || arm64

package mlx5

const hasDoorbell = true

// ring stores the count, big-endian, in the record. Then it copies to the
// register from the source: the whole blocks that hold burst bytes or, if
// burst is 0, one word. Last it turns to the register's other half. Fences
// order earlier stores before the record and the record before the register,
// and flush the register's write-combining buffer.
//
// It is all one assembly function because the runtime never preempts those: a
// goroutine cannot move to another processor while the buffer is half full.
// Go has no other safe way to write a register. copy promises neither order
// nor width, and an atomic store also reads on amd64.
//
//go:noescape
func ring(bell *doorbell, burst uintptr)
