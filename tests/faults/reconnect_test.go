//go:build linux

package faults

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testhook"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// The client, the server and the device stay open throughout, so that closing
// them cannot hide what the connections left behind.
func TestReconnectsLeaveResourcesFlat(t *testing.T) {
	eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) {
		r := newReconnector(oneDevice(t, strategy))
		const warmUp = 2 * len(shapes)
		r.reconnect(warmUp)
		before := r.usage()
		r.reconnect(*reconnects)
		var after map[string]int64
		defer func() {
			for _, name := range slices.Sorted(maps.Keys(before)) {
				t.Logf("%s: %d, then %d", name, before[name], after[name])
			}
		}()
		// The last handler may not have returned yet.
		r.await("resources to fall back", func() bool {
			after = r.usage()
			for name := range before {
				if after[name] > before[name]+slack[name] {
					return false
				}
			}
			return true
		})
		if stats := r.client.Stats(); stats.Reconnects < uint64(warmUp+*reconnects) {
			t.Errorf("too few reconnects: %+v", stats)
		}
	})
}

const (
	heapBytes   = "bytes of live heap"
	heapObjects = "live objects"
	mappings    = "mappings"
)

// slack is for what is made once, but perhaps late: a thread of the Go runtime,
// or a slab of the server's arena. It does not grow with the number of reconnects.
var slack = map[string]int64{heapBytes: 768 << 10, heapObjects: 500, mappings: 24}

// hangingProcedure does not answer while its connection lasts.
const hangingProcedure = 2

// reconnector makes a client end its own connections, by cancelling a call that
// has a buffer open to a server which takes no Cancel.
type reconnector struct {
	*scene
	server  *rpcrdma.Server
	client  *rpcrdma.Client
	calls   [2]*call
	anchor  *rpcrdma.Client // keeps the device open
	giveUp  atomic.Pointer[context.CancelFunc]
	hanging oncrpc.Call
}

func newReconnector(s *scene) *reconnector {
	r := &reconnector{scene: s}
	testhook.NoControl.Store(true)
	s.Cleanup(func() { testhook.NoControl.Store(false) })
	var err error
	r.server, err = rpcrdma.Listen(s.Context(), s.plan.Listen, r, nil)
	must.OK(s.T, err)
	go func() { _ = r.server.Serve() }()
	s.Cleanup(func() { s.finish("the server's Close", r.server.Close) })
	r.anchor, err = s.plan.dial(nil)
	must.OK(s.T, err)
	s.Cleanup(func() { must.OK(s.T, r.anchor.Close()) })
	r.client, err = s.plan.dial(nil)
	must.OK(s.T, err)
	l := newLoad(s.journal, r.client, waitLimit)
	s.Cleanup(func() { must.OK(s.T, errors.Join(r.client.Close(), l.stop())) })
	r.calls = [2]*call{l.newCall(0), l.newCall(1)}
	r.hanging = oncrpc.Call{Program: program, Version: 1, Procedure: hangingProcedure, Idempotent: true, Buffers: [][]byte{l.arena.Alloc(maxBulk)}}
	return r
}

func (r *reconnector) ServeRPC(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	switch request.Procedure {
	case procedure:
		return r.journal.ServeRPC(ctx, request, reply)
	case hangingProcedure:
		(*r.giveUp.Load())()
		<-ctx.Done()
	}
	return nil
}

func (r *reconnector) work() {
	// Or the server would drop it as idle.
	must.OK(r.T, r.anchor.Call(r.Context(), &oncrpc.Call{Program: program, Version: 1}))
	for _, c := range r.calls {
		c.make()
		must.OK(r.T, c.Err)
	}
}

func (r *reconnector) disconnect() {
	ctx, cancel := context.WithTimeout(r.Context(), waitLimit)
	defer cancel()
	r.giveUp.Store(&cancel)
	if err := r.client.Call(ctx, &r.hanging); !errors.Is(err, context.Canceled) {
		r.Fatalf("the hanging call ended with: %v", err)
	}
}

// reconnect goes through at least n connections, and leaves only the anchor's.
func (r *reconnector) reconnect(n int) {
	for range n + 1 {
		r.work()
		r.disconnect()
	}
	r.await("both sides to let go", func() bool {
		server, client := r.server.Stats(), r.client.Stats()
		return server.Disconnects == server.Connections-1 && client.Disconnects == client.Connections
	})
}

func (s *scene) usage() map[string]int64 {
	runtime.GC()
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, err := os.ReadDir("/proc/self/fd")
	must.OK(s.T, err)
	usage := map[string]int64{
		heapBytes:                  int64(memory.HeapAlloc),
		heapObjects:                int64(memory.HeapObjects),
		mappings:                   int64(bytes.Count(s.read("/proc/self/maps"), []byte("\n"))),
		"descriptors":              int64(len(descriptors)),
		"goroutines":               int64(runtime.NumGoroutine()),
		"pinned bytes":             sys.Host().Ledger().Pinned(),
		"KiB that the kernel pins": s.status("VmPin"),
	}
	for kind, count := range ask(s, guest.Main.Device, (*rdmanl.Conn).Resources) {
		usage["the kernel's count of "+kind] = int64(count)
	}
	return usage
}

func (s *scene) read(path string) []byte {
	data, err := os.ReadFile(path)
	must.OK(s.T, err)
	return data
}

func (s *scene) status(field string) int64 {
	number := regexp.MustCompile(field + `:\s*(\d+)`).FindSubmatch(s.read("/proc/self/status"))[1]
	n, err := strconv.ParseInt(string(number), 10, 64)
	must.OK(s.T, err)
	return n
}

// ask puts a question on a device to the kernel.
func ask[T any](s *scene, name string, question func(*rdmanl.Conn, uint32) (T, error)) T {
	s.Helper()
	conn, err := rdmanl.Dial()
	must.OK(s.T, err)
	defer conn.Close()
	device, err := conn.Device(name)
	must.OK(s.T, err)
	answer, err := question(conn, device.Index)
	must.OK(s.T, err)
	return answer
}
