package rpcrdma_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithMLX5()) }

// waitLimit only turns a hang into a failure.
const waitLimit = 30 * time.Second

// strict makes a missing receive break the connection, where a retry would hide it.
var strict = rdmacm.Config{RNRRetries: rdmacm.NoRetries}

func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), waitLimit)
	t.Cleanup(cancel)
	return ctx
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v; want %v", what, got, want)
	}
}

func receive[T any](t testing.TB, channel <-chan T) T {
	t.Helper()
	select {
	case value := <-channel:
		return value
	case <-time.After(waitLimit):
		t.Fatal("gave up waiting on a channel")
		panic("unreachable")
	}
}

// noise returns n bytes that depend on seed.
func noise(seed, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(data)
	return data
}

func anyPort(d *rdmatest.Device) string { return netip.AddrPortFrom(d.Addr, 0).String() }

// journal is a trace hook. Tests run with one, to show that tracing changes nothing.
type journal struct {
	mu     sync.Mutex
	events []rpcrdma.Event
}

func (j *journal) trace(event rpcrdma.Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.events = append(j.events, event)
}

func (j *journal) of(kind rpcrdma.EventKind) (events []rpcrdma.Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, event := range j.events {
		if event.Kind == kind {
			events = append(events, event)
		}
	}
	return events
}

func serveAt(t testing.TB, address string, handler oncrpc.Handler, config rpcrdma.ServerConfig) *rpcrdma.Server {
	t.Helper()
	if config.CM = strict; config.Trace == nil {
		config.Trace = new(journal).trace
	}
	return serveExactly(t, address, handler, &config)
}

func serveExactly(t testing.TB, address string, handler oncrpc.Handler, config *rpcrdma.ServerConfig) *rpcrdma.Server {
	t.Helper()
	server, err := rpcrdma.Listen(testContext(t), address, handler, config)
	must.OK(t, err)
	served := make(chan error, 1)
	go func() { served <- server.Serve() }()
	t.Cleanup(func() {
		must.OK(t, server.Close())
		must.Match(t, receive(t, served), oncrpc.ErrServerClosed)
	})
	return server
}

func serve(t testing.TB, d *rdmatest.Device, handler oncrpc.Handler, config rpcrdma.ServerConfig) *rpcrdma.Server {
	t.Helper()
	return serveAt(t, anyPort(d), handler, config)
}

func dial(t testing.TB, address netip.AddrPort, config rpcrdma.ClientConfig) *rpcrdma.Client {
	t.Helper()
	if config.CM = strict; config.Trace == nil {
		config.Trace = new(journal).trace
	}
	return dialExactly(t, address, &config)
}

// dialExactly also checks, at the end, that each key that was made was ended once.
func dialExactly(t testing.TB, address netip.AddrPort, config *rpcrdma.ClientConfig) *rpcrdma.Client {
	t.Helper()
	client, err := rpcrdma.Dial(testContext(t), address.String(), config)
	must.OK(t, err)
	t.Cleanup(func() {
		if err := client.Close(); !errors.Is(err, oncrpc.ErrClosed) {
			must.OK(t, err)
		}
		stats := client.Stats()
		equal(t, "the number of keys ended", stats.Revocations+stats.RemoteInvalidations, stats.Binds+stats.Registrations)
	})
	return client
}

func newArena(t testing.TB) *frwr.Arena {
	arena := frwr.NewArena()
	t.Cleanup(func() { must.OK(t, arena.Close()) })
	return arena
}

// eachStrategy runs a test on both devices with both strategies.
func eachStrategy(t *testing.T, test func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy)) {
	for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
		t.Run(strategy.String(), func(t *testing.T) {
			rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) { test(t, d, strategy) })
		})
	}
}

// start makes a call on another goroutine.
func start(ctx context.Context, client oncrpc.Client, call *oncrpc.Call) <-chan error {
	ended := make(chan error, 1)
	go func() { ended <- client.Call(ctx, call) }()
	return ended
}
