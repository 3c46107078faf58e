// Package pingprog is the RPC program that rpcping measures with. Its
// procedures cover every form that RPC-over-RDMA has:
//
//	program RPCPING { version V1 {
//	    void     NULL(void) = 0;
//	    opaque<> ECHO(opaque<>) = 1;                          /* long call, long reply */
//	    opaque<> READ(unsigned offset, unsigned size) = 2;    /* Write chunk */
//	    unsigned WRITE(unsigned offset, bool verify, opaque<>) = 3;  /* Read chunk */
//	} = 1; } = 0x2f564252;
//
// All data is a stretch of one fixed pseudo-random pattern. A verified call
// picks a new offset into it, so neither side fills a buffer for each call, and
// yet stale or misplaced bytes show. WRITE returns the number of bytes that it
// got or, if asked to verify, the number before the first wrong one.
package pingprog

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
)

const (
	// Program is in the range that RFC 5531 leaves to users.
	Program = 0x2f564252
	// Version is the program's only version.
	Version = 1
	// MaxSize is the most data in one call.
	MaxSize = 16 << 20
	// MaxMessage is enough for any call or reply.
	MaxMessage = MaxSize + 4096
)

// Op is a procedure of the program.
type Op uint32

// The procedures.
const (
	Null Op = iota
	Echo
	Read
	Write
)

func (op Op) String() string { return [...]string{"null", "echo", "read", "write"}[op] }

// offsets is how many offsets there are. It is prime, so that any stride visits all.
const offsets = 4093

// fillPattern writes the start of the pattern.
func fillPattern(buffer []byte) {
	source := rand.NewPCG(Program, Version)
	var word [8]byte
	for len(buffer) > 0 {
		binary.BigEndian.PutUint64(word[:], source.Uint64())
		buffer = buffer[copy(buffer, word[:]):]
	}
}

// commonPrefix returns how many leading bytes of got are those of want, which is as long.
func commonPrefix(got, want []byte) int {
	if bytes.Equal(got, want) {
		return len(got)
	}
	n := 0
	for got[n] == want[n] {
		n++
	}
	return n
}
