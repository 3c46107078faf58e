// Package explore looks for recovery bugs in rpcrdma and the packages below it.
//
// A seed chooses a simulated host, settings, and a schedule of calls,
// cancellations, closes and faults. The schedule runs in a [testing/synctest] bubble, so
// timeouts cost nothing, and each action begins when all goroutines have come to
// rest after the one before.
package explore

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/seeds"
)

// Seeds runs count seeds from first as subtests, and stops at one that fails.
// It changes the process's current kernel, so nothing may run beside it.
func Seeds(t *testing.T, first, count uint64) seeds.Totals {
	t.Helper()
	return seeds.Each(t, first, count, func(t *testing.T, seed uint64) *seeds.Story { return run(t, newPlan(seed)) })
}

func run(t *testing.T, p plan) *seeds.Story {
	t.Helper()
	return seeds.Bubble(t, "./internal/testing/explore", p.seed, p, func(story *seeds.Story) { newWorld(p, story).play() })
}
