package nfs4

import (
	"encoding/binary"
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	// smallResults holds the results of any COMPOUND with no listing or link in
	// it, and is still small enough to come inline over RDMA.
	smallResults = 2048
	// opCountOffset is where the number of operations stands: after the empty tag
	// and the minor version.
	opCountOffset = 8
)

// compound is one COMPOUND call. Each operation has a method that appends it and
// one, ending in Result, that reads its result. After the first failure those
// return zero values, and err holds it.
type compound struct {
	oncrpc.Call
	ops     uint32
	buffers [1][]byte

	session   *session
	slot      slot
	footprint footprint
	// unanswered says that a copy of the call got no answer, and so may have run.
	unanswered bool

	err    error
	status Status // of the whole COMPOUND
	left   uint32 // results not yet read
	// changed says that an operation has changed something, so that the COMPOUND
	// cannot simply be made again.
	changed bool
}

var compounds = sync.Pool{New: func() any { return new(compound) }}

func newCompound() *compound {
	c, _ := compounds.Get().(*compound)
	return c
}

func (c *compound) free() {
	c.Args.Reset()
	c.SetError(nil)
	c.buffers[0], c.session = nil, nil
	compounds.Put(c)
}

func (c *compound) begin(credential oncrpc.Auth) {
	c.Program, c.Version, c.Procedure, c.Credential = program, version, procCompound, credential
	c.Buffers, c.MaxResults, c.Idempotent, c.ops = nil, smallResults, true, 0
	c.unanswered = false
	c.footprint.reset()
	c.Args.Reset()
	c.Args.String("")
	c.Args.Uint32(minorVersion)
	c.Args.Uint32(0)
}

// op appends an operation, whose arguments go to the encoder that it returns.
func (c *compound) op(code opcode) *oncrpc.Encoder {
	c.ops++
	binary.BigEndian.PutUint32(c.Args.Bytes()[opCountOffset:], c.ops)
	c.Args.Uint32(uint32(code))
	return &c.Args
}

// beginResults starts on the outcome of the call.
func (c *compound) beginResults() {
	c.err, c.changed = c.Err, false
	if c.err == nil {
		c.status = Status(c.Results.Uint32())
		c.Results.Opaque()
		c.left = c.Results.Uint32()
	}
}

// result reads the head of the next result, and tells whether it is a success.
func (c *compound) result(want opcode) bool {
	if c.outcome() != nil {
		return false
	}
	if c.left == 0 {
		if c.err = c.status; c.status == 0 {
			c.err = badReply("operation %d has no result", want)
		}
		return false
	}
	c.left--
	got, status := opcode(c.Results.Uint32()), Status(c.Results.Uint32())
	switch {
	case c.outcome() != nil:
	case status != 0:
		c.err = status
	case got != want:
		c.err = badReply("the result of operation %d stands for that of %d", got, want)
	}
	return c.err == nil
}

// outcome is the first failure so far.
func (c *compound) outcome() error {
	if c.err == nil && c.Results.Err() != nil {
		c.err = fmt.Errorf("%w: %w", ErrBadReply, c.Results.Err())
	}
	return c.err
}

// reject fails the call for a result that decodes but cannot be right.
func (c *compound) reject(format string, args ...any) {
	if c.outcome() == nil {
		c.err = badReply(format, args...)
	}
}

func badReply(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrBadReply, fmt.Sprintf(format, args...))
}

// excuse forgets the refusal of an operation that the call can do without.
func (c *compound) excuse() {
	if isRefusal(c.err) {
		c.err = nil
	}
}
