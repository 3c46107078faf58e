package pingprog

import (
	"context"
	"math/bits"
	"sync"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// Handler serves the program, and answers NULL for every other program and
// version. It is safe for concurrent use.
type Handler struct {
	arena *frwr.Arena
	// patterns has a copy for each power of two, so that small READs pin little.
	patterns [bits.UintSize]struct {
		once  sync.Once
		bytes []byte
	}
}

// NewHandler returns a Handler, which the caller closes after its servers.
func NewHandler() *Handler { return &Handler{arena: frwr.NewArena()} }

// Close releases the registered memory.
func (h *Handler) Close() error { return h.arena.Close() }

// ServeRPC implements oncrpc.Handler.
func (h *Handler) ServeRPC(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	op, args := Op(request.Procedure), &request.Args
	switch {
	case op == Null:
		return nil
	case request.Program != Program:
		return oncrpc.ErrProcedureUnavailable
	case request.Version != Version:
		return &oncrpc.VersionError{Low: Version, High: Version}
	case op == Echo:
		reply.Opaque(args.Opaque())
		return nil
	case op == Read:
		data, err := h.stretch(args.Uint32(), args.Uint32())
		reply.Bulk(data)
		return err
	case op == Write:
		offset, verify, data := args.Uint32(), args.Bool(), args.Bulk()
		good := len(data)
		if verify {
			want, err := h.stretch(offset, uint32(len(data)))
			if err != nil {
				return err
			}
			good = commonPrefix(data, want)
		}
		reply.Uint32(uint32(good))
		return nil
	}
	return oncrpc.ErrProcedureUnavailable
}

func (h *Handler) stretch(offset, size uint32) ([]byte, error) {
	if offset >= offsets || size > MaxSize {
		return nil, oncrpc.ErrGarbageArgs
	}
	const smallest = 64 << 10
	class := bits.Len32(max(size, smallest) - 1)
	pattern := &h.patterns[class]
	pattern.once.Do(func() {
		pattern.bytes = h.arena.Alloc(1<<class + offsets)
		fillPattern(pattern.bytes)
	})
	return pattern.bytes[offset:][:size], nil
}
