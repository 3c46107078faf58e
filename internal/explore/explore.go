// Package explore looks for recovery bugs in rpcrdma and the packages below it.
//
// A seed chooses a simulated host, settings, and a schedule of calls,
// cancellations, closes and faults. The schedule runs in a [synctest] bubble, so
// timeouts cost nothing, and each action begins when all goroutines have come to
// rest after the one before.
package explore

import (
	"context"
	"fmt"
	"os"
	"runtime/debug"
	"runtime/pprof"
	"strconv"
	"testing"
	"testing/synctest"
	"time"
)

// replayVariable names the one seed to run instead of a range.
const replayVariable = "VERBENA_SEED"

// Totals counts what happened in some seeds, by kind.
type Totals map[string]int

// Seeds runs count seeds from first as subtests, and stops at one that fails.
// It changes the process's current kernel, so nothing may run beside it.
func Seeds(t *testing.T, first, count uint64) Totals {
	t.Helper()
	text, replay := os.LookupEnv(replayVariable)
	if replay {
		seed, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			t.Fatalf("%s is %q, which is not a seed", replayVariable, text)
		}
		first, count = seed, 1
	}
	// A panic on any goroutine then shows the label that run gives it.
	t.Setenv("GODEBUG", "tracebacklabels=1")
	totals := Totals{}
	for seed := first; seed < first+count && !t.Failed(); seed++ {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			story := run(t, newPlan(seed))
			if story.addTo(totals); replay && !t.Failed() {
				t.Log(story)
			}
		})
	}
	return totals
}

// patience is the real time after which a seed is taken to spin, or to be stuck
// on a lock. A bubble notices neither.
const patience = 2 * time.Minute

func run(t *testing.T, p plan) (s *story) {
	t.Helper()
	replay := fmt.Sprintf("replay it with: %s=%d go test ./internal/explore -run TestSeeds -v", replayVariable, p.seed)
	watchdog := time.AfterFunc(patience, func() {
		debug.SetTraceback("all")
		panic("the seed is stuck; " + replay)
	})
	defer watchdog.Stop()
	pprof.Do(context.Background(), pprof.Labels(replayVariable, strconv.FormatUint(p.seed, 10)), func(context.Context) {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(p)
			s = &w.story
			w.play()
			if s.failed() {
				// Printed at once: if goroutines are left behind, the bubble panics.
				fmt.Fprintf(os.Stderr, "%+v\n%v\nseed %d failed; %s\n", p, s, p.seed, replay)
				t.Errorf("seed %d: %s", p.seed, s.failures[0])
			}
		})
	})
	return s
}
