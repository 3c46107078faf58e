//go:build linux

package soak

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

var calls = flag.Int("calls", 120_000, "the number of verified calls")

const rounds = 20

// mix has each form of call: inline, long, with a Write chunk and with a Read chunk.
var mix = []pingprog.Spec{
	{Op: pingprog.Echo, Size: 1}, {Op: pingprog.Echo, Size: 1001}, {Op: pingprog.Echo, Size: 5003},
	{Op: pingprog.Read, Size: 300}, {Op: pingprog.Read, Size: 8192}, {Op: pingprog.Read, Size: 20_001},
	{Op: pingprog.Write, Size: 300}, {Op: pingprog.Write, Size: 4095}, {Op: pingprog.Write, Size: 20_002},
}

// caller keeps two calls of each form in flight on one client.
type caller struct {
	client *rpcrdma.Client
	calls  []*oncrpc.Call
}

func newCaller(t *testing.T, address string, strategy frwr.Strategy) *caller {
	client, err := rpcrdma.Dial(t.Context(), address, &rpcrdma.ClientConfig{Strategy: strategy})
	if err != nil {
		t.Fatal(err)
	}
	closeLater(t, client.Close)
	c := &caller{client: client}
	for _, spec := range mix {
		spec.Verify = true
		workload := pingprog.NewWorkload(spec)
		closeLater(t, workload.Close)
		for range 2 {
			call := workload.NewCall()
			call.Tag, call.Idempotent = call, true
			c.calls = append(c.calls, &call.Call)
		}
	}
	return c
}

func closeLater(t *testing.T, end func() error) {
	t.Cleanup(func() {
		if err := end(); err != nil {
			t.Error(err)
		}
	})
}

func (c *caller) call(ctx context.Context, n int) error {
	pipeline, done := c.client.Pipeline(), make([]*oncrpc.Call, len(c.calls))
	defer pipeline.Cancel(nil)
	started := min(n, len(c.calls))
	pipeline.Start(c.calls[:started]...)
	for verified := 0; verified < n; {
		ended, err := pipeline.Wait(ctx, done)
		for _, call := range done[:ended] {
			err = errors.Join(err, call.Tag.(*pingprog.Call).Finish())
		}
		if err != nil {
			return err
		}
		again := min(ended, n-started)
		pipeline.Start(done[:again]...)
		verified, started = verified+ended, started+again
	}
	return nil
}

// TestCalls has two clients that keep their connections, so that slow growth
// would show, and one that loses its own in every round.
func TestCalls(t *testing.T) {
	kernel, _ := simtest.Use(t, nil)
	handler := pingprog.NewHandler()
	closeLater(t, handler.Close)
	server, err := rpcrdma.Listen(t.Context(), "192.0.2.1", handler, nil)
	if err != nil {
		t.Fatal(err)
	}
	closeLater(t, server.Close)
	go func() { _ = server.Serve() }() // a lost listener fails the calls

	var callers []*caller
	for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall, frwr.Windows} {
		callers = append(callers, newCaller(t, server.Addr().String(), strategy))
	}
	share := (*calls + rounds*len(callers) - 1) / (rounds * len(callers))
	var samples []sample
	for round := 1; round <= rounds; round++ {
		qps := kernel.QPs()
		kernel.Inject(connectx.FlushApplied, connectx.Match{QP: qps[len(qps)-1].Num, Skip: share / 2})
		var running sync.WaitGroup
		for _, c := range callers {
			running.Go(func() {
				if err := c.call(t.Context(), share); err != nil {
					t.Error(err)
				}
			})
		}
		if running.Wait(); t.Failed() {
			return
		}
		samples = append(samples, measure(t, kernel, len(callers)))
		t.Logf("%9d calls: %+v", round*share*len(callers), samples[round-1])
	}
	checkFlat(t, samples)
	for i, want := range []uint64{0, 0, rounds} {
		if got := callers[i].client.Stats().Reconnects; got != want {
			t.Errorf("client %d reconnected %d times, want %d", i, got, want)
		}
	}
	for _, v := range kernel.Violations() {
		t.Error(v)
	}
}

type sample struct {
	HeapKiB, ResidentKiB, Goroutines, Descriptors int
	Kernel                                        sim.Usage
}

func measure(t *testing.T, kernel *sim.Kernel, connections int) sample {
	// The server may still be closing its end of the connection that was lost.
	for deadline := time.Now().Add(time.Minute); kernel.Usage().CMIDs > 2*connections+1 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	runtime.GC() // runs the clean-ups that unmap rings
	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		t.Fatal(err)
	}
	var size, resident int
	if pages, err := os.ReadFile("/proc/self/statm"); err != nil {
		t.Fatal(err)
	} else if _, err := fmt.Sscan(string(pages), &size, &resident); err != nil {
		t.Fatal(err)
	}
	return sample{int(memory.HeapAlloc >> 10), resident * os.Getpagesize() >> 10, runtime.NumGoroutine(), len(descriptors), kernel.Usage()}
}

// checkFlat compares the least of the last quarter with the most of the first
// half. Pools fill to their high-water marks, so those get some slack.
func checkFlat(t *testing.T, samples []sample) {
	for _, figure := range []struct {
		name  string
		slack int
		of    func(s sample) int
	}{
		{"KiB of heap", 1024, func(s sample) int { return s.HeapKiB }},
		{"resident KiB", 4096, func(s sample) int { return s.ResidentKiB }},
		{"pinned KiB", 1024, func(s sample) int { return int(s.Kernel.PinnedBytes >> 10) }},
		{"regions and windows", 16, func(s sample) int { return s.Kernel.MRs + s.Kernel.MWs }},
		{"register pages", 2, func(s sample) int { return s.Kernel.UARs }},
		{"goroutines", 0, func(s sample) int { return s.Goroutines }},
		{"descriptors", 0, func(s sample) int { return s.Descriptors + s.Kernel.Files }},
		{"other kernel objects", 0, func(s sample) int {
			k := s.Kernel
			return k.Contexts + k.PDs + k.CQs + k.QPs + k.CMIDs
		}},
	} {
		early, late := 0, figure.of(samples[rounds-1])
		for _, s := range samples[:rounds/2] {
			early = max(early, figure.of(s))
		}
		for _, s := range samples[rounds-rounds/4:] {
			late = min(late, figure.of(s))
		}
		if late > early+figure.slack {
			t.Errorf("%s grew from %d to %d", figure.name, early, late)
		}
	}
}
