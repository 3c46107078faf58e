//go:build linux

// Package differential makes the same random calls on the simulated kernel and
// on Linux's mlx5 driver, and wants the same results. One walk uses package
// uverbs. The other sends commands itself, since uverbs refuses much misuse
// before the kernel sees it.
package differential

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

var (
	calls     = flag.Int("calls", 10000, "how many calls the two walks make together")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first episode")
)

// episode is the number of calls on one open device.
const episode = 250

func TestMain(m *testing.M) { rdmatest.Main(m) }

func TestVerbs(t *testing.T)    { compare(t, walkVerbs) }
func TestCommands(t *testing.T) { compare(t, walkCommands) }

func compare(t *testing.T, walk func(*log)) {
	rdmatest.MLX5(t)
	outcomes, made := map[string]map[string]int{}, 0
	for i := range uint64((*calls/2 + episode - 1) / episode) {
		seed := *firstSeed + i
		simulated, driver := newLog(t, seed), newLog(t, seed)
		onSimulator(t, func() { walk(simulated) })
		walk(driver)
		// The ends differ from any call, so neither log can be the longer one unnoticed.
		simulated.entries, driver.entries = append(simulated.entries, entry{}), append(driver.entries, entry{})
		for i, want := range driver.entries {
			if got := simulated.entries[i]; got != want {
				t.Errorf("-seed %d, call %d, after:\n%s\ndriver:    %v\nsimulator: %v", seed, i, driver.text(i), want, got)
				break
			}
			if want == (entry{}) {
				break
			}
			if outcomes[want.call] == nil {
				outcomes[want.call] = map[string]int{}
			}
			outcomes[want.call][want.failure]++
			made++
		}
	}
	t.Logf("%d calls had the same results", made)
	for _, call := range slices.Sorted(maps.Keys(outcomes)) {
		if t.Logf("%s: %v", call, outcomes[call]); outcomes[call][success] == 0 {
			t.Errorf("%s never succeeded", call)
		}
	}
}

func onSimulator(t *testing.T, run func()) {
	kernel := sim.New(&sim.Config{Devices: []sim.DeviceConfig{{MTU: 4096}}, Privileged: true})
	defer sys.Use(kernel)()
	run()
	kernel.Violations() // the walks break rules on purpose
	must.OK(t, kernel.Close())
}

// entry is one call, without the numbers that a kernel is free to choose.
type entry struct{ call, arguments, failure, results string }

func (e entry) String() string {
	return fmt.Sprintf("%s(%s) = %s %s", e.call, e.arguments, e.failure, e.results)
}

// log makes an episode's choices, and keeps its calls.
type log struct {
	testing.TB
	*rand.Rand
	entries []entry
	// spoiled says that the call being made has its bad argument.
	spoiled bool
	// form is what is wrong with its attributes, if anything.
	form string
}

func newLog(t testing.TB, seed uint64) *log { return &log{TB: t, Rand: rand.New(rand.NewPCG(seed, 0))} }

// record keeps results only for a call that succeeded, and tells whether it did.
func (l *log) record(call string, arguments any, err error, results ...any) bool {
	e := entry{call: call, arguments: fmt.Sprintf("%+v %s", arguments, l.form), failure: describe(err)}
	if err == nil && len(results) > 0 {
		e.results = fmt.Sprintf("%+v", results)
	}
	l.entries, l.spoiled, l.form = append(l.entries, e), false, ""
	return err == nil
}

func (l *log) text(end int) string {
	var text strings.Builder
	for _, e := range l.entries[max(0, end-*history):end] {
		fmt.Fprintln(&text, "   ", e)
	}
	return text.String()
}

var history = flag.Int("history", 10, "how many calls to show before one that differs")

const success = "ok"

var errorKinds = map[string]error{
	"closed": uverbs.ErrClosed, "busy": uverbs.ErrBusy, "unsupported": uverbs.ErrUnsupported, "argument": uverbs.ErrInvalidArgument,
	"state": uverbs.ErrWrongState, "full": uverbs.ErrQueueFull, "request": uverbs.ErrInvalidRequest, "large": uverbs.ErrTooLarge,
	"resources": uverbs.ErrNoResources, "overrun": uverbs.ErrOverrun, "removed": uverbs.ErrDeviceRemoved,
}

// describe returns all that a program can tell about an error.
func describe(err error) string {
	if err == nil {
		return success
	}
	var words []string
	for word, kind := range errorKinds {
		if errors.Is(err, kind) {
			words = append(words, word)
		}
	}
	slices.Sort(words)
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		words = append(words, unix.ErrnoName(errno))
	}
	return cmp.Or(strings.Join(words, "+"), "other")
}

func oneOf[T any](l *log, choices ...T) T { return choices[l.IntN(len(choices))] }

// misuses tells whether the next argument is to be a bad one. A call gets at most one.
func (l *log) misuses() bool {
	if l.spoiled || l.IntN(14) > 0 {
		return false
	}
	l.spoiled = true
	return true
}

// usually returns good, or now and then one of the others.
func usually[T any](l *log, good T, bad ...T) T {
	if l.misuses() {
		return oneOf(l, bad...)
	}
	return good
}
