package explore

import (
	"bytes"
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	program        = 0x2000_0e00
	largestPart    = 300 << 10
	longestHandler = time.Second
)

// noise is where every part of every call and reply takes its bytes from.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, largestPart+1<<16)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// message is the contents of a call or of a reply.
type message struct {
	inline []byte
	bulk   [][]byte
}

// anyBytes favours the sizes at which a message changes its form.
func anyBytes(r *rand.Rand, small bool) []byte {
	var size int
	switch n := r.IntN(100); {
	case small || n < 30:
		size = r.IntN(100)
	case n < 60:
		size = pick(r, 1<<10, 4<<10) - r.IntN(128) + 8
	case n < 98:
		size = r.IntN(20 << 10)
	default:
		size = r.IntN(largestPart)
	}
	return noise()[r.IntN(1<<16):][:size]
}

func anyMessage(r *rand.Rand, small bool) (m message) {
	m.inline = anyBytes(r, small || !oneIn(r, 3))
	for range pick(r, 0, 0, 1, 1, 2) {
		m.bulk = append(m.bulk, anyBytes(r, small))
	}
	return m
}

func (m *message) matches(d *oncrpc.Decoder) bool {
	same := bytes.Equal(d.Opaque(), m.inline)
	for _, item := range m.bulk {
		same = same && bytes.Equal(d.Bulk(), item)
	}
	return same && d.Err() == nil && len(d.Rest()) == 0
}

// callbacks gives half of all seeds a client that takes none, whose keeper then sleeps.
func (w *world) callbacks() oncrpc.Handler {
	if w.seed%2 == 0 {
		return nil
	}
	return oncrpc.HandlerFunc(w.serve)
}

// serve runs a call on either side.
func (w *world) serve(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	id := int(request.Args.Uint32())
	w.mu.Lock()
	var c *call
	if id < len(w.calls) {
		c = w.calls[id]
	}
	w.mu.Unlock()
	if c == nil {
		w.Fail("a handler got call %d, which nobody made", id)
		return oncrpc.ErrGarbageArgs
	}
	first := c.runs.Add(1) == 1
	w.Tell("run", id)
	// The arguments must last for as long as the handler does, also past the connection's end.
	time.Sleep(c.takes)
	if first && c.callback != nil {
		ctx, cancel := context.WithTimeout(ctx, longestHandler/2)
		defer cancel()
		_ = request.Peer.Call(ctx, &c.callback.Call)
		w.ended(c.callback)
	}
	if !c.args.matches(&request.Args) {
		w.Fail("the handler of call %d got wrong bytes", id)
	}
	reply.Opaque(c.results.inline)
	for i, item := range c.results.bulk {
		if (id+i)%2 == 0 {
			item = append(reply.Buffer(len(item))[:0], item...)
		}
		reply.Bulk(item)
	}
	return nil
}
