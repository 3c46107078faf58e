//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"sort"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// selfTest returns a self-test on d's kind of device.
func selfTest(t *testing.T, d *rdmatest.Device, args ...string) *exec.Cmd {
	if d.Simulated {
		args = append(args, "--simulate")
	}
	return rpcping(t, args...)
}

// thresholds finds the sizes at which op's calls and replies stop going inline.
func thresholds(t *testing.T, d *rdmatest.Device, op pingprog.Op, strategy frwr.Strategy) (sizes []int) {
	ctx, handler := context.Background(), pingprog.NewHandler()
	server, err := rpcrdma.Listen(ctx, netip.AddrPortFrom(d.Addr, 0).String(), handler, nil)
	must.OK(t, err)
	go func() { _ = server.Serve() }()
	client, err := rpcrdma.Dial(ctx, server.Addr().String(), &rpcrdma.ClientConfig{Strategy: strategy, CM: rdmacm.Config{AckTimeout: 30 * time.Second}})
	must.OK(t, err)
	defer func() { must.OK(t, errors.Join(client.Close(), server.Close(), handler.Close())) }()

	const beyond = 1 << 14
	for _, chunks := range []func(rpcrdma.Stats) uint64{
		func(s rpcrdma.Stats) uint64 { return s.ReadChunks + s.LongCalls },
		func(s rpcrdma.Stats) uint64 { return s.WriteChunks + s.ReplyChunks },
	} {
		first := sort.Search(beyond, func(size int) bool {
			workload, before := pingprog.NewWorkload(pingprog.Spec{Op: op, Size: size}), chunks(client.Stats())
			must.OK(t, errors.Join(client.Call(ctx, &workload.NewCall().Call), workload.Close()))
			return chunks(client.Stats()) > before
		})
		if first < beyond {
			sizes = append(sizes, first)
		}
	}
	if len(sizes) == 0 {
		t.Fatalf("%v never used a chunk", op)
	}
	return sizes
}

func TestVerifyAtEverySize(t *testing.T) {
	if testing.Short() {
		t.Skip("moves several hundred megabytes")
	}
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
			for _, op := range []pingprog.Op{pingprog.Echo, pingprog.Read, pingprog.Write} {
				// When rxe sends a packet again, as on a busy host, it repeats the binds and fails.
				args, sizes := fmt.Sprintf("--verify --op %v --register %v -c 1 --ack-timeout 30s", op, strategy), map[int]bool{}
				add := func(first, last int) {
					args += fmt.Sprintf(" --size %d..%d", first, last)
					for size := first; size <= last; size++ {
						sizes[size] = true
					}
				}
				for _, edge := range append(thresholds(t, d, op, strategy), 8, os.Getpagesize(), 2*os.Getpagesize()) {
					add(max(0, edge-9), edge+8)
				}
				for _, size := range []int{1024, 65537, 1<<20 - 1, pingprog.MaxSize} {
					add(size, size)
				}
				if o := measures(t, selfTest(t, d, args), len(sizes)); o.Register != strategy.String() || len(o.Sweep) != len(sizes) || o.MBPerSecond <= 0 {
					t.Errorf("%s: %d sizes by %s", args, len(o.Sweep), o.Register)
				}
			}
		}
	})
}

func TestBulkWithinTheUsualLimit(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		address := startServer(t, asUser(t, "serve", netip.AddrPortFrom(d.Addr, 0).String()), "rdma and tcp")
		for _, op := range []string{"read", "write"} {
			for _, host := range []string{"", address} {
				measures(t, asUser(t, host, "--size 1M --depth 64 -c 80 --warmup 0 --verify --op", op), 80)
			}
			// Waiting for memory would end in the timeout's message instead.
			fails(t, asUser(t, address, "--size 16M --timeout 1m --op", op), cli.ExitFailure, "8388608 bytes", "RLIMIT_MEMLOCK", "ulimit -l")
		}
		measures(t, asUser(t, "tcp", address, "-c 10"), 10)
	})
}
