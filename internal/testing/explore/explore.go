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

const seedsRun = "seeds"

// replays bounds the runs of one seed. It fixes the schedule, but between two
// actions Go still chooses among ready goroutines, timers and select cases.
const replays = 200

// Seeds runs count seeds from first as subtests, and stops at one that fails.
// It changes the process's current kernel, so nothing may run beside it.
func Seeds(t *testing.T, first, count uint64) Totals {
	t.Helper()
	// A panic on any goroutine then shows the label that run gives it.
	t.Setenv("GODEBUG", "tracebacklabels=1")
	totals := Totals{}
	if text, asked := os.LookupEnv(replayVariable); asked {
		replay(t, text)
		return totals
	}
	for seed := first; seed < first+count && !t.Failed(); seed++ {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			totals[seedsRun]++
			run(t, newPlan(seed)).addTo(totals)
		})
	}
	return totals
}

func replay(t *testing.T, text string) {
	t.Helper()
	seed, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		t.Fatalf("%s is %q, which is not a seed", replayVariable, text)
	}
	var last *story
	for n := 1; n <= replays; n++ {
		if !t.Run("run "+strconv.Itoa(n), func(t *testing.T) { last = run(t, newPlan(seed)) }) {
			return
		}
	}
	t.Logf("passed %d times, the last like this:\n%v", replays, last)
}

// patience is the real time after which a seed is taken to spin, or to be stuck
// on a lock. A bubble notices neither.
const patience = 2 * time.Minute

func run(t *testing.T, p plan) (s *story) {
	t.Helper()
	hint := fmt.Sprintf("replay it with: %s=%d go test ./internal/testing/explore -run TestSeeds -v", replayVariable, p.seed)
	watchdog := time.AfterFunc(patience, func() {
		debug.SetTraceback("all")
		panic("the seed is stuck; " + hint)
	})
	defer watchdog.Stop()
	pprof.Do(context.Background(), pprof.Labels(replayVariable, strconv.FormatUint(p.seed, 10)), func(context.Context) {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(p)
			s = &w.story
			w.play()
			if s.failed() {
				// Printed at once: if goroutines are left behind, the bubble panics.
				fmt.Fprintf(os.Stderr, "%+v\n%v\nseed %d failed; %s\n", p, s, p.seed, hint)
				t.Errorf("seed %d: %s", p.seed, s.failures[0])
			}
		})
	})
	return s
}
