//go:build linux

// Package faults does harm to clients and servers on rxe and mlx5 while they
// carry a load that checks every byte. Each fault must end in recovery, or in a
// clear error by the call's deadline.
package faults

import (
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
)

var (
	rounds     = flag.Int("rounds", 1, "how often each fault strikes")
	reconnects = flag.Int("reconnects", 30, "how many connections must leave resources flat")
)

func TestMain(m *testing.M) {
	if order, isChild := os.LookupEnv(childVariable); isChild {
		if err := runChild(order); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	// rxe warns when lost packets make it end a Read early, whoever posted it.
	rdmatest.Main(m, stage.ExcuseWarnings("rxe_completer"))
}

// waitLimit is how long anything may take before it counts as a hang.
const waitLimit = 60 * time.Second

func eachStrategy(t *testing.T, test func(t *testing.T, strategy frwr.Strategy)) {
	for _, strategy := range []frwr.Strategy{frwr.PerCall, frwr.Windows} {
		t.Run(strategy.String(), func(t *testing.T) { test(t, strategy) })
	}
}
