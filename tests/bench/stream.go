package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/tests/internal/rstream"
)

func init() {
	register(suite{
		name: "rdmanet",
		about: "rdmanet against rdma-core's rstream and against Go's TCP, on Soft-RoCE and loopback in the guest.\n" +
			"Each side is a process of its own. rstream spins, and has its own default of 512 KiB for each buffer.",
		rounds: 7,
		guest:  guest.RXE,
		run:    runStreams,
	})
	register(suite{
		name:   "rdmanet-idle",
		about:  "The share of one processor that a server takes with a Read waiting on each connection, over two turns of the keep-alive.",
		rounds: 1,
		guest:  guest.RXE,
		run: func(compare func(comparison) error) error {
			return compare(comparison{name: "1000 idle connections", unit: "%", ours: idleStreams, peers: limit(1)})
		},
	})
}

func runStreams(compare func(comparison) error) error {
	row := func(name, unit string, test rstream.Test, goal float64, convert func(micros float64) float64) comparison {
		of := func(program, flags string) measurement {
			return func() (float64, error) {
				micros, err := runStream(program, test.Args()+" "+flags)
				return convert(micros), err
			}
		}
		return comparison{name: name, unit: unit, rate: unit != "µs", operations: float64(2 * test.Count * test.Iterations), ours: of(programs.streamperf, ""), peers: []peer{
			{"rstream", of("rstream", ""), goal}, {"TCP", of(programs.streamperf, "-tcp"), 0}}}
	}
	var all []comparison
	for _, size := range []int{64, 3000} {
		all = append(all, row(fmt.Sprintf("round trip, %d B", size), "µs", rstream.Test{Size: size, Count: 1, Iterations: roundTrips}, 1,
			func(micros float64) float64 { return 2 * micros }))
	}
	for _, size := range []int{64, 700} {
		all = append(all, row(fmt.Sprintf("messages of %d B", size), "k/s", rstream.Test{Size: size, Count: 10_000, Iterations: 1}, 2,
			func(micros float64) float64 { return 1e3 / micros }))
	}
	for _, size := range []int{20_000, 1 << 20} {
		all = append(all, row(fmt.Sprintf("stream, writes of %d B", size), "MB/s", rstream.Test{Size: size, Count: 48 << 20 / size, Iterations: 1}, 1,
			func(micros float64) float64 { return float64(size) / micros }))
	}
	return compareAll(compare, all...)
}

// runStream returns the last figure that the client prints.
func runStream(program, flags string) (float64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), runLimit)
	defer cancel()
	server := command(ctx, program, "-b %s %s", guestHost, flags)
	if err := server.Start(); err != nil {
		return 0, err
	}
	for { // the server does not tell when it listens
		time.Sleep(200 * time.Millisecond)
		printed, err := output(program, "-s %s %s", guestHost, flags)
		if err != nil && ctx.Err() == nil && strings.Contains(err.Error(), "refused") {
			continue
		} else if err != nil {
			cancel()
		}
		if err := errors.Join(err, server.Wait()); err != nil {
			return 0, err
		}
		fields := strings.Fields(string(printed))
		return strconv.ParseFloat(fields[len(fields)-1], 64)
	}
}

func idleStreams() (float64, error) {
	server, err := startDaemon(programs.streamperf, "-hold -b %s", guestHost)
	if err != nil {
		return 0, err
	}
	defer server.stop()
	for range 1000 {
		conn, err := rdmanet.Dial(context.Background(), server.address, nil)
		if err != nil {
			return 0, err
		}
		defer conn.Close()
	}
	time.Sleep(idleSpan)
	return server.percentOver(time.Minute)
}
