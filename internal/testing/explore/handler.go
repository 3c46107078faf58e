package explore

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// freeBuffer is how much of Reply.Buffer does not count against MaxBuffered.
const freeBuffer = 4 << 10

// service is the handler of one server, or of one client's callbacks.
type service struct {
	*world
	config *rpcrdma.ServerConfig

	lock    sync.Mutex
	running []*handler
}

// handler is one run of a call.
type handler struct {
	peer  oncrpc.Peer
	holds int64 // bytes that count against MaxBuffered
}

func (w *world) newService(config *rpcrdma.ServerConfig) *service {
	return &service{world: w, config: config}
}

// callbacks gives half of all seeds a client that takes none, which then polls only for its calls.
func (w *world) callbacks() oncrpc.Handler {
	if w.seed%2 == 0 {
		return nil
	}
	return w.newService(&rpcrdma.ServerConfig{})
}

func (w *world) find(id int) *call {
	w.mu.Lock()
	defer w.mu.Unlock()
	if id < len(w.calls) {
		return w.calls[id]
	}
	return nil
}

// ServeRPC runs a call on either side.
func (s *service) ServeRPC(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	id := int(request.Args.Uint32())
	c := s.find(id)
	if c == nil {
		s.Fail("a handler got call %d, which nobody made", id)
		return oncrpc.ErrGarbageArgs
	}
	first := c.runs.Add(1) == 1
	s.Tell("run", id)
	h := s.begin(request.Peer)
	defer s.end(h)
	if size := len(request.Args.Rest()); size > s.serverInline {
		s.hold(h, size)
	}
	s.deferOnce(reply, id, func() {})
	s.encodeResults(h, c, reply)

	// The arguments must last for as long as the handler does, also past the connection's end.
	c.wait(ctx)
	s.checkContext(ctx, c)
	if first && c.callback != nil {
		ctx, cancel := context.WithTimeout(ctx, longestHandler/2)
		defer cancel()
		if err := request.Peer.Call(ctx, &c.callback.Call); err != nil && ctx.Err() == nil && s.independent() {
			s.Fail("callback %d failed, and nothing had gone wrong: %v", c.callback.id, err)
		}
		s.ended(c.callback)
	}
	if !c.args.matches(&request.Args) {
		s.Fail("the handler of call %d got wrong bytes", id)
	}
	return nil
}

func (c *call) wait(ctx context.Context) {
	if !c.heeds {
		time.Sleep(c.takes)
		return
	}
	select {
	case <-time.After(c.takes):
	case <-ctx.Done():
	}
}

// encodeResults takes bulk items from the transport, from memory that is reused as soon
// as Defer allows, and from the heap.
func (s *service) encodeResults(h *handler, c *call, reply *oncrpc.Reply) {
	reply.Opaque(c.results.inline)
	for i, item := range c.results.bulk {
		switch (c.id + i) % 4 {
		case 0, 2:
			item = append(reply.Buffer(len(item))[:0], item...)
			if len(item) > freeBuffer {
				s.hold(h, len(item))
			}
		case 1:
			item = append(s.cache.Alloc(len(item))[:0], item...)
			s.deferOnce(reply, c.id, func() { copy(item, canaries) })
		}
		reply.Bulk(item)
	}
}

func (w *world) deferOnce(reply *oncrpc.Reply, id int, f func()) {
	var called atomic.Bool
	w.deferred.Add(1)
	reply.Defer(func() {
		if called.Swap(true) {
			w.Fail("a function that call %d gave to Defer was called twice", id)
		}
		w.deferred.Add(-1)
		f()
	})
}

// begin checks MaxHandlers. A handler that began on a polling goroutine may add one for
// its connection.
func (s *service) begin(peer oncrpc.Peer) *handler {
	s.handlers.Add(1)
	s.lock.Lock()
	defer s.lock.Unlock()
	h := &handler{peer: peer}
	s.running = append(s.running, h)
	if limit := s.config.MaxHandlers; limit > 0 && len(s.running) >= limit {
		s.Tell("handlers at their limit")
		peers := map[oncrpc.Peer]bool{}
		for _, other := range s.running {
			peers[other.peer] = true
		}
		if len(s.running) > limit+len(peers) {
			s.Fail("%d handlers run for %d connections, and MaxHandlers is %d", len(s.running), len(peers), limit)
		}
	}
	return h
}

func (s *service) end(h *handler) {
	s.lock.Lock()
	defer s.lock.Unlock()
	s.running = slices.DeleteFunc(s.running, func(other *handler) bool { return other == h })
	s.handlers.Add(-1)
}

// hold checks MaxBuffered. Two calls may pass it: one whose arguments came when nothing
// was held, and one that takes buffers so that the others do not wait for ever.
func (s *service) hold(h *handler, size int) {
	s.lock.Lock()
	defer s.lock.Unlock()
	h.holds += int64(size)
	var total, largest, second int64
	for _, other := range s.running {
		total += other.holds
		largest, second = max(largest, other.holds), max(second, min(largest, other.holds))
	}
	if limit := s.config.MaxBuffered; limit > 0 && total-largest-second > limit {
		s.Fail("%d handlers hold %d bytes, and MaxBuffered is %d", len(s.running), total, limit)
	}
}
