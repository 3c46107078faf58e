// Package simtest gives our own tests a simulated host of any shape, with the
// handle that makes things go wrong on it.
package simtest

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/rdmatest"
)

// Use is rdmatest.Simulated for a host as config describes it. The Device is
// its first adapter.
func Use(t testing.TB, config *sim.Config) (*sim.Kernel, *rdmatest.Device) {
	t.Helper()
	device := rdmatest.Simulated(t) // for its check of goroutines and descriptors
	kernel := sim.New(config)
	restore := sys.Use(kernel)
	t.Cleanup(func() {
		restore()
		if err := kernel.Close(); err != nil {
			t.Error("the test leaked:", err)
		} else if pinned := kernel.Ledger().Pinned(); pinned != 0 {
			t.Errorf("the test left %d bytes in the ledger", pinned)
		}
	})
	return kernel, device
}
