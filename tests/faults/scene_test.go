//go:build linux

package faults

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"os"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// plan is what the processes of a test agree on.
type plan struct {
	Listen, Dial string
	CM           rdmacm.Config // the client's
	Strategy     frwr.Strategy
	Deadline     time.Duration // of each call
}

var everyAddress = ":" + strconv.Itoa(rpcrdma.DefaultPort)

// shortDeadline is for faults that last until calls have expired.
const shortDeadline = 1500 * time.Millisecond

func (p plan) dial(trace func(rpcrdma.Event)) (*rpcrdma.Client, error) {
	return rpcrdma.Dial(context.Background(), p.Dial, &rpcrdma.ClientConfig{CM: p.CM, Strategy: p.Strategy, Trace: trace})
}

// scene is one test's clients and servers. Those in the test's own process are
// under its leak check. Its methods are for the test's goroutine.
type scene struct {
	*testing.T
	plan        plan
	journal     *journal
	journalFile *os.File
}

// newScene audits the journal when the test ends. The plan may be changed until
// the first client or server starts.
func newScene(t *testing.T, client, server *rdmatest.Device, strategy frwr.Strategy) *scene {
	address := netip.AddrPortFrom(server.Addr, rpcrdma.DefaultPort).String()
	s := &scene{T: t, plan: plan{address, address, rdmacm.Config{Source: client.Addr}, strategy, waitLimit}}
	fd, err := unix.MemfdCreate("journal", unix.MFD_CLOEXEC)
	must.OK(t, err)
	s.journalFile = os.NewFile(uintptr(fd), "journal")
	must.OK(t, s.journalFile.Truncate(int64(journalSize)))
	var unmap func() error
	s.journal, unmap, err = mapJournal(s.journalFile)
	must.OK(t, err)
	t.Cleanup(func() {
		j := s.journal
		reruns, err := j.audit()
		t.Logf("%d calls: %d had an unknown outcome, %d expired, and %d safe ones ran again", j.lastID.Load(), j.unknown.Load(), j.expired.Load(), reruns)
		if must.OK(t, errors.Join(err, s.journalFile.Close())); !t.Failed() {
			must.OK(t, unmap()) // after a failure, stuck goroutines may still use it
		}
	})
	return s
}

// await waits for a condition, and fails the test with all stacks if it never holds.
func (s *scene) await(what string, holds func() bool) {
	s.Helper()
	for begin := time.Now(); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Since(begin) > waitLimit {
			var stacks strings.Builder
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1)
			s.Fatalf("still waiting for %s after %v\n%s", what, waitLimit, &stacks)
		}
	}
}

// finish runs something that must neither fail nor hang.
func (s *scene) finish(what string, do func() error) {
	s.Helper()
	done := make(chan error, 1)
	go func() { done <- do() }()
	s.await(what, func() bool { return len(done) > 0 })
	if err := <-done; err != nil {
		s.Fatalf("%s: %v", what, err)
	}
}

// awaitHealth waits until calls of every shape succeed. It wants more than were
// in flight, so some of them began just now.
func (s *scene) awaitHealth() {
	s.Helper()
	const each = 4
	var before [len(shapes)]uint64
	for i := range before {
		before[i] = s.journal.succeeded[i].Load()
	}
	for i, shape := range shapes {
		s.await("calls to succeed: "+shape.name, func() bool { return s.journal.succeeded[i].Load() >= before[i]+each })
	}
}

// awaitExpiry waits until as many calls have met their deadline as can be in flight.
func (s *scene) awaitExpiry() {
	s.Helper()
	before := s.journal.expired.Load()
	s.await("calls to expire", func() bool { return s.journal.expired.Load() > before+callers })
}

// wantNoExpiry is for faults that end long before the calls' deadline.
func (s *scene) wantNoExpiry() {
	s.Helper()
	if n := s.journal.expired.Load(); n > 0 {
		s.Errorf("%d calls waited until their deadline", n)
	}
}

// endings collects why connections ended. It is safe for concurrent use.
type endings struct {
	mu     sync.Mutex
	causes []error
}

func (e *endings) trace(event rpcrdma.Event) {
	if event.Kind == rpcrdma.Disconnected {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.causes = append(e.causes, event.Err)
	}
}

func (e *endings) since(n int) []error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.causes[n:])
}

func (e *endings) count() int { return len(e.since(0)) }

type server struct {
	*rpcrdma.Server
	endings
	scene  *scene
	served chan error
	holds  chan chan struct{} // each keeps one call in its handler, until it is closed
}

// serve starts a server in this process, until the test ends.
func (s *scene) serve() *server {
	s.Helper()
	v := &server{scene: s, served: make(chan error, 1), holds: make(chan chan struct{})}
	var err error
	v.Server, err = rpcrdma.Listen(s.Context(), s.plan.Listen, v, &rpcrdma.ServerConfig{Trace: v.trace})
	must.OK(s.T, err)
	go func() { v.served <- v.Serve() }()
	s.Cleanup(func() {
		s.finish("the server's Close", v.Close)
		s.review("server", &v.endings)
	})
	return v
}

func (v *server) ServeRPC(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	select {
	case release := <-v.holds:
		<-release
	default:
	}
	return v.scene.journal.ServeRPC(ctx, request, reply)
}

// whileBusy begins an outage while the server owes a reply. One that owes none
// learns of an outage that nobody announces only from its IdleTimeout.
func (v *server) whileBusy(begin func()) {
	v.scene.Helper()
	release := make(chan struct{})
	defer close(release)
	v.scene.finish("a call to reach the server", func() error {
		v.holds <- release
		return nil
	})
	begin()
}

func (v *server) open() uint64 {
	stats := v.Stats()
	return stats.Connections - stats.Disconnects
}

type client struct {
	*rpcrdma.Client
	endings
	// stop ends the load and closes the client, as the end of the test does.
	stop func()
}

// call starts a client and its load in this process.
func (s *scene) call() *client {
	s.Helper()
	c := new(client)
	var err error
	c.Client, err = s.plan.dial(c.trace)
	must.OK(s.T, err)
	l := newLoad(s.journal, c, s.plan.Deadline).start()
	c.stop = sync.OnceFunc(func() {
		s.finish("the client's end", func() error { return errors.Join(l.stop(), c.Close()) })
		s.review("client", &c.endings)
		s.logCounts("calls", l.failures)
		if l.latest > 0 {
			s.Logf("the latest call returned %v after its deadline", l.latest.Round(time.Millisecond))
		}
		if stats := c.Stats(); stats.Binds+stats.Registrations != stats.Revocations+stats.RemoteInvalidations {
			s.Errorf("the keys that were made and ended differ: %+v", stats)
		}
	})
	s.Cleanup(c.stop)
	return c
}

// review fails the test if a fault was blamed on the peer's manners, or left
// something that could not be closed.
func (s *scene) review(side string, e *endings) {
	counts := map[string]int{}
	for _, cause := range e.since(0) {
		if errors.Is(cause, rpcrdma.ErrProtocol) || strings.Contains(cause.Error(), "closing failed") {
			s.Errorf("the %s: %v", side, cause)
		}
		counts[plainText(cause)]++
	}
	s.logCounts(side+" connections", counts)
}

func (s *scene) logCounts(what string, counts map[string]int) {
	for _, text := range slices.Sorted(maps.Keys(counts)) {
		s.Logf("%d %s: %s", counts[text], what, text)
	}
}
