package pingprog

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// ErrWrongData marks a call that succeeded, but whose data or length is wrong.
var ErrWrongData = errors.New("wrong data")

// Spec describes the calls to make.
type Spec struct {
	Op     Op
	Size   int  // bytes of data, at most MaxSize
	Verify bool // check every byte

	// These say where Null goes: any procedure that takes no arguments.
	Program, Version, Procedure uint32
}

// Bytes returns the data that one call moves, in both directions together.
func (s Spec) Bytes() int {
	return [...]int{Null: 0, Echo: 2 * s.Size, Read: s.Size, Write: s.Size}[s.Op]
}

// Workload makes calls of one Spec, and owns their buffers.
type Workload struct {
	spec    Spec
	arena   *frwr.Arena
	pattern []byte
	made    uint32
}

// NewWorkload returns a Workload, which the caller closes after its calls have ended.
func NewWorkload(spec Spec) *Workload {
	w := &Workload{spec: spec, arena: frwr.NewArena()}
	if spec.Verify {
		w.pattern = w.arena.Alloc(spec.Size + offsets)
	} else {
		w.pattern = w.arena.Alloc(spec.Size)
	}
	fillPattern(w.pattern)
	return w
}

// Close releases the registered memory.
func (w *Workload) Close() error { return w.arena.Close() }

// Call is a call that can be made again and again. It has one owner.
type Call struct {
	oncrpc.Call
	spec    Spec
	pattern []byte
	offset  uint32
}

// NewCall returns a call that is ready to be made. It is not safe for concurrent use.
func (w *Workload) NewCall() *Call {
	c := &Call{spec: w.spec, pattern: w.pattern}
	c.Program, c.Version, c.Procedure = Program, Version, uint32(w.spec.Op)
	switch w.spec.Op {
	case Null:
		c.Program, c.Version, c.Procedure = w.spec.Program, w.spec.Version, w.spec.Procedure
	case Echo:
		c.MaxResults = 4 + w.spec.Size + len(oncrpc.Padding(w.spec.Size))
	case Read:
		c.MaxResults, c.Buffers = 4, [][]byte{w.arena.Alloc(w.spec.Size)}
	case Write:
		c.MaxResults = 4
	}
	if w.spec.Verify {
		// Calls in flight together start apart, so that mixing them up shows.
		c.offset = w.made % offsets
		w.made++
	}
	c.encode()
	return c
}

func (c *Call) data() []byte { return c.pattern[c.offset:][:c.spec.Size] }

func (c *Call) encode() {
	c.Args.Reset()
	switch c.spec.Op {
	case Null:
	case Echo:
		c.Args.Opaque(c.data())
	case Read:
		c.Args.Uint32(c.offset)
		c.Args.Uint32(uint32(c.spec.Size))
	case Write:
		c.Args.Uint32(c.offset)
		c.Args.Bool(c.spec.Verify)
		c.Args.Bulk(c.data())
	}
}

// Finish returns the outcome of a call that has ended, and makes it ready again.
func (c *Call) Finish() error {
	if c.Err != nil || c.spec.Op == Null {
		return c.Err
	}
	err := c.checkResults()
	if c.spec.Verify {
		const stride = 1021
		c.offset = (c.offset + stride) % offsets
		c.encode()
	}
	return err
}

func (c *Call) checkResults() error {
	var data []byte
	var good int
	if c.spec.Op == Write {
		good = int(c.Results.Uint32())
	} else {
		data = c.Results.Bulk()
		good = len(data)
	}
	switch size := c.spec.Size; {
	case c.Results.Err() != nil:
		return fmt.Errorf("the results are %w", c.Results.Err())
	case c.spec.Op == Write && good != size:
		return fmt.Errorf("%w: the server got only the first %d of %d bytes right", ErrWrongData, good, size)
	case good != size:
		return fmt.Errorf("%w: %d bytes came back instead of %d", ErrWrongData, good, size)
	case c.spec.Verify && data != nil:
		if at := commonPrefix(data, c.data()); at < size {
			return fmt.Errorf("%w: byte %d of %d came back as %#02x instead of %#02x", ErrWrongData, at, size, data[at], c.data()[at])
		}
	}
	return nil
}

// ProbeVersion finds the highest version of a program that the server offers,
// as rpcinfo does: the refusal of an absurd version names the range. If the
// server takes any version, the result is fallback.
func ProbeVersion(ctx context.Context, client oncrpc.Client, program, fallback uint32) (uint32, error) {
	for _, absurd := range []uint32{0, math.MaxUint32} {
		err := client.Call(ctx, &oncrpc.Call{Program: program, Version: absurd})
		if offered, ok := errors.AsType[*oncrpc.VersionError](err); ok {
			return offered.High, nil
		}
		if err != nil {
			return 0, err
		}
	}
	return fallback, nil
}
