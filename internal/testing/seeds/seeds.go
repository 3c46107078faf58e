// Package seeds runs the schedules of an explorer, each from its seed and on
// simulated time.
package seeds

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

// replays bounds the runs of one seed. It fixes the schedule, but Go still chooses
// among ready goroutines, timers and select cases.
const replays = 1000

// stuckAfter is the real time after which a seed is taken to spin, or to be stuck
// on a lock. A bubble notices neither.
const stuckAfter = 2 * time.Minute

// Each runs count seeds from first as subtests, and stops at one that fails.
func Each(t *testing.T, first, count uint64, run func(t *testing.T, seed uint64) *Story) Totals {
	t.Helper()
	totals := Totals{}
	// A panic on any goroutine then shows the label that Bubble gives it.
	t.Setenv("GODEBUG", "tracebacklabels=1")
	text, replay := os.LookupEnv(replayVariable)
	if !replay {
		for seed := first; seed < first+count && !t.Failed(); seed++ {
			t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
				totals[Run]++
				run(t, seed).AddTo(totals)
			})
		}
		return totals
	}
	seed, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		t.Fatalf("%s is %q, which is not a seed", replayVariable, text)
	}
	var last *Story
	for n := 1; n <= replays; n++ {
		if !t.Run("run "+strconv.Itoa(n), func(t *testing.T) { last = run(t, seed) }) {
			return totals
		}
	}
	t.Logf("passed %d times, the last like this:\n%v", replays, last)
	return totals
}

// Bubble runs play in a [synctest] bubble. If its story has a failure, it prints
// that, the plan, and how to replay the seed in the package at path.
func Bubble(t *testing.T, path string, seed uint64, plan any, play func(*Story)) *Story {
	t.Helper()
	s := new(Story)
	hint := fmt.Sprintf("replay it with: %s=%d go test %s -run TestSeeds -v", replayVariable, seed, path)
	watchdog := time.AfterFunc(stuckAfter, func() {
		debug.SetTraceback("all")
		panic("the seed is stuck; " + hint)
	})
	defer watchdog.Stop()
	pprof.Do(context.Background(), pprof.Labels(replayVariable, strconv.FormatUint(seed, 10)), func(context.Context) {
		synctest.Test(t, func(t *testing.T) {
			s.began = time.Now()
			if play(s); s.Failed() {
				// Printed at once: if goroutines are left behind, the bubble panics.
				fmt.Fprintf(os.Stderr, "%+v\n%v\nseed %d failed; %s\n", plan, s, seed, hint)
				t.Errorf("seed %d: %s", seed, s.failures[0])
			}
		})
	})
	return s
}
