//go:build linux

package faults

import (
	"fmt"
	"os/exec"
	"runtime"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
)

// disturb repeats something beside a client and a server, while they connect,
// work and close. No call may fail.
func disturb(t *testing.T, times int64, disturbance func() error) {
	eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) {
		s := oneDevice(t, strategy)
		var count atomic.Int64
		var stopping atomic.Bool
		done := make(chan error, 1)
		go func() {
			var err error
			for ; err == nil && !stopping.Load(); count.Add(1) {
				err = disturbance()
			}
			done <- err
		}()
		t.Cleanup(func() {
			stopping.Store(true)
			s.finish("the disturbance", func() error { return <-done })
			t.Logf("disturbed %d times", count.Load())
		})
		s.serve()
		for range *rounds + 1 {
			client, before := s.call(), count.Load()
			s.awaitHealth()
			s.await("the disturbances", func() bool { return count.Load() >= before+times || len(done) > 0 })
			s.wantUnharmed(client)
			client.stop()
		}
	})
}

// Memory that the device uses, and that the collector takes for garbage, goes
// back to the kernel here. The device then works on pages that we no longer see.
func TestConstantGarbageCollection(t *testing.T) {
	disturb(t, 10, func() error {
		runtime.GC()
		debug.FreeOSMemory()
		return nil
	})
}

// A child must neither inherit a descriptor, nor take pinned pages from us
// by copy-on-write.
func TestChildProcesses(t *testing.T) {
	var turn int
	disturb(t, 4, func() error {
		cmd := exec.Command("ls", "-ln", "/proc/self/fd")
		// Go shares its memory with a child until the exec, except with this flag.
		if turn++; turn%2 == 0 {
			cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER}
		}
		listing, err := cmd.CombinedOutput()
		const own = 4 // the standard three, and the folder that ls reads
		if err != nil || strings.Count(string(listing), " -> ") != own {
			return fmt.Errorf("the child has these descriptors (%v):\n%s", err, listing)
		}
		return nil
	})
}
