//go:build linux

// Package soak holds the long runs on the simulated adapter. With no flags they
// are short; the script run gives them their full length.
package soak

import (
	"flag"
	"maps"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/explore"
)

var (
	first = flag.Uint64("first", 1000, "the first seed")
	seeds = flag.Uint64("seeds", 200, "the number of seeds")
)

func TestSeeds(t *testing.T) {
	totals := explore.Seeds(t, *first, *seeds)
	for _, kind := range slices.Sorted(maps.Keys(totals)) {
		t.Logf("%10d %s", totals[kind], kind)
	}
}
