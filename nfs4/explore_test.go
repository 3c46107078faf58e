package nfs4_test

// The explorer looks for lost, reordered and hanging calls. A seed chooses a server,
// a client, and the troubles of a run on simulated time. Workers then change files at
// random, and each checks its own against a model.
//
//	explore_test.go         the plan, the faults, and the checks at the end
//	explore_link_test.go    a transport that delays, reorders and loses messages
//	explore_worker_test.go  the calls
//	explore_model_test.go   what a file may hold

import (
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/internal/testing/seeds"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/oncrpc"
)

const quickRun = 1500

var (
	firstSeed = flag.Uint64("first", 0, "the explorer's first seed")
	seedCount = flag.Uint64("seeds", quickRun, "the explorer's number of seeds")
)

func TestSeeds(t *testing.T) {
	count := *seedCount
	if testing.Short() {
		count /= 10
	}
	totals := seeds.Each(t, *firstSeed, count, func(t *testing.T, seed uint64) *seeds.Story {
		p := newPlan(seed)
		return seeds.Bubble(t, "./nfs4", seed, p, func(story *seeds.Story) { newWorld(p, story).play() })
	})
	if t.Log(totals); t.Failed() || totals[seeds.Run] < quickRun {
		return
	}
	// A schedule that no longer reaches these proves little.
	for _, kind := range append(faultNames(), "resent", "abandoned", "late", "delay", "disk error", "outcome unknown", "write lost", "client closed") {
		if totals[kind] == 0 {
			t.Errorf("no seed had a %q", kind)
		}
	}
}

// fault is something that happens to the server or the network.
type fault struct {
	name   string
	strike func(*world)
}

var faults = []fault{
	{"connection lost", func(w *world) { w.link.drop(1, w.duration(time.Second)) }},
	{"restart", func(w *world) {
		w.link.drop(w.connections, w.duration(5*time.Second))
		w.server.Restart()
		w.graceEnds.Store(time.Now().Add(w.duration(20 * time.Second)).UnixNano())
	}},
	{"new verifier", func(w *world) { w.server.ChangeVerifier() }},
	{"lease expired", func(w *world) { w.server.ExpireLeases() }},
	{"slots changed", func(w *world) { w.server.WantSlots(1+uint32(w.n(w.n(int(w.slots))+1)), w.n(2) == 0) }},
}

func faultNames() (names []string) {
	for _, f := range faults {
		names = append(names, f.name)
	}
	return names
}

// plan is what a seed fixes beforehand. Each trouble is in half of the seeds or fewer,
// so that one does not always hide another.
type plan struct {
	seed                        uint64
	workers, steps, connections int
	slots, maxOps, busy         uint32
	maxIO, depth, window        int
	faults                      []int // by index
	late, delays, cancels       bool
	diskErrors, closes, rain    bool // rain: the verifier changes all the time
}

const (
	exploredBlock = nfs4.MinBlockSize
	maxFaults     = 10
	// hangLimit is far more simulated time than all delays of a seed add up to.
	hangLimit = 6 * time.Hour
)

func newPlan(seed uint64) plan {
	r := rand.New(rand.NewPCG(seed, 0))
	oneOf := func(values ...int) int { return values[r.IntN(len(values))] }
	p := plan{
		seed: seed, workers: 1 + r.IntN(4), steps: 5 + r.IntN(25),
		slots: uint32(oneOf(1, 2, 3, 4, 16)), maxOps: uint32(oneOf(8, 16, 16)), busy: uint32(oneOf(nfstest.Delay, nfstest.Delay, nfstest.Misordered)),
		maxIO: oneOf(0, 0, 300), depth: oneOf(1, 3, 8), window: oneOf(1, 16<<10, 64<<10, 1<<20),
		late: r.IntN(2) == 0, delays: r.IntN(3) == 0, cancels: r.IntN(2) == 0,
		diskErrors: r.IntN(8) == 0, closes: r.IntN(10) == 0, rain: r.IntN(10) == 0, connections: oneOf(1, 4),
	}
	for i := range faults {
		if r.IntN(2) == 0 {
			p.faults = append(p.faults, i)
		}
	}
	return p
}

// world is one run.
type world struct {
	plan
	*seeds.Story
	*dice
	server *nfstest.Server
	link   *link
	client *nfs4.Client

	calls []runningCall // by worker

	troubled  atomic.Bool // faults may strike
	struck    atomic.Int32
	graceEnds atomic.Int64
	closing   atomic.Bool
}

type runningCall struct{ stop atomic.Pointer[func()] }

func (c *runningCall) cancel() {
	if stop := c.stop.Load(); stop != nil {
		(*stop)()
	}
}

// dice is a source of random numbers for many goroutines.
type dice struct {
	mu   sync.Mutex
	rand *rand.Rand
}

func (d *dice) n(limit int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.rand.IntN(limit)
}

// duration returns up to limit, and often far less.
func (d *dice) duration(limit time.Duration) time.Duration {
	return time.Duration(1 + d.n(int(limit)>>d.n(8)))
}

func newWorld(p plan, story *seeds.Story) *world {
	w := &world{plan: p, Story: story, dice: &dice{rand: rand.New(rand.NewPCG(p.seed, 1))}}
	w.server = nfstest.New(nfstest.File(string(make([]byte, p.workers*maxFileSize))).Named(sharedName), nfstest.Dir().Named("dir"))
	w.server.Slots, w.server.MaxOps, w.server.MaxIO, w.server.BusyStatus = p.slots, p.maxOps, p.maxIO, p.busy
	w.server.Before, w.server.After = w.beforeOperation, func(uint32, int) { w.maybeStrike(60) }
	w.link, w.calls = newLink(w), make([]runningCall, p.workers)
	return w
}

// maybeStrike brings a fault once in so many times.
func (w *world) maybeStrike(odds int) {
	if w.troubled.Load() && len(w.faults) > 0 && w.n(odds) == 0 && w.struck.Add(1) <= maxFaults {
		f := faults[w.faults[w.n(len(w.faults))]]
		w.Tell(f.name)
		f.strike(w)
	}
}

func (w *world) beforeOperation(op uint32, _ int) (status uint32) {
	changes := op == nfstest.Write || op == nfstest.SetAttr || op == nfstest.Rename || op == nfstest.Remove || op == nfstest.Open
	if !w.troubled.Load() || !changes && op != nfstest.Sequence && op != nfstest.Commit && op != nfstest.Read && op != nfstest.CreateSession {
		return 0
	}
	if w.late && w.n(30) == 0 {
		w.Tell("late", op)
		if w.maybeStrike(3); w.cancels { // a slow call is the one that meets its deadline
			w.calls[w.n(w.workers)].cancel()
		}
		time.Sleep(w.duration(time.Duration(1+w.n(4)*w.n(40)) * time.Second))
	}
	if w.maybeStrike(100); w.rain && op == nfstest.Commit {
		w.server.ChangeVerifier()
	}
	switch {
	case (op == nfstest.Open || op == nfstest.Read || op == nfstest.Write) && time.Now().UnixNano() < w.graceEnds.Load():
		return nfstest.Grace
	case w.delays && w.n(15) == 0:
		w.Tell("delay", op)
		return nfstest.Delay
	case w.diskErrors && op == nfstest.Commit && w.n(8) == 0:
		w.Tell("disk error")
		w.server.ChangeVerifier()
		return nfstest.IO
	}
	return 0
}

func (w *world) play() {
	var err error
	config := &nfs4.Config{BlockSize: exploredBlock, Depth: w.depth, MaxUncommitted: w.window, Credential: new(oncrpc.SysCredential)}
	if w.client, err = nfs4.DialThrough(context.Background(), w.link, config); err != nil {
		w.Fail("dial: %v", err)
		return
	}
	w.troubled.Store(true)
	var (
		workers []*worker
		running sync.WaitGroup
	)
	for id := range w.workers {
		worker := newWorker(w, id)
		workers = append(workers, worker)
		running.Go(worker.work)
	}
	limit := hangLimit
	if w.closes {
		time.Sleep(w.duration(time.Second))
		w.Tell("client closed")
		w.closing.Store(true)
		w.within(10*time.Second, "Close", func() { _ = w.client.Close() })
		limit = 10 * time.Second
	}
	if !w.within(limit, "a worker", running.Wait) {
		return
	}
	w.troubled.Store(false)
	if !w.closes {
		w.within(hangLimit, "the end", w.checkClient)
	}
	w.link.serving.Wait()
	w.server.Restart()
	for _, worker := range workers {
		worker.checkAtEnd()
	}
	w.checkLeftovers(workers)
}

// within reports work that hangs.
func (w *world) within(limit time.Duration, what string, work func()) bool {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	select {
	case <-done:
		return true
	case <-time.After(limit):
		w.Fail("%s still runs after %v", what, limit)
		return false
	}
}

// checkClient checks that the client works, follows the server's wish for slots,
// holds nothing, and closes.
func (w *world) checkClient() {
	w.link.serving.Wait()
	time.Sleep(5 * time.Minute) // for the doubts, and the commits in the background
	files, wanted := w.client.FS(context.Background()), 1+w.n(int(w.slots))
	w.server.WantSlots(uint32(wanted), false)
	_, err := files.Stat(".")
	if w.link.highestSlot.Store(0); err == nil {
		err = files.Get(sharedName, io.Discard)
	}
	if used := int(w.link.highestSlot.Load()) + 1; err != nil || used > wanted {
		w.Fail("the last read used %d slots of the %d wanted, and gave %v", used, wanted, err)
	}
	if buffers, bytes, logs := w.client.Held(); buffers != 0 || bytes != 0 || logs != 0 {
		w.Fail("with no open file the client holds %d buffers, %d bytes and %d logs", buffers, bytes, logs)
	}
	if err := w.client.Close(); err != nil {
		w.Fail("close: %v", err)
	}
}

func (w *world) checkLeftovers(workers []*worker) {
	var reported strings.Builder
	for _, worker := range workers {
		fmt.Fprint(&reported, worker.leftovers)
	}
	for path := range w.server.Files() {
		if i := strings.Index(path, ".verbena-"); i >= 0 && !strings.Contains(reported.String(), path[i:]) {
			w.Fail("%s is left, and no error has named it", path)
		}
	}
}
