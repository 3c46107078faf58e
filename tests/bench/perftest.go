package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// verbsTest is one of perftest's programs, ib_OP_KIND, with its settings.
type verbsTest struct {
	op, kind           string
	size, depth, count int
}

func latencyTest(op string) verbsTest { return verbsTest{op, "lat", 2, 1, roundTrips} }

func (t verbsTest) program() string { return "ib_" + t.op + "_" + t.kind }

// inline is what perftest does by default.
func (t verbsTest) inline() bool { return t.kind == "lat" && t.op != "read" }

func (t verbsTest) ours() (figure float64, err error) {
	args := fmt.Sprintf("-size %d -depth %d -count %d -inline=%v %s %s", t.size, t.depth, t.count, t.inline(), t.op, t.kind)
	server, err := startDaemon(programs.verbsperf, "-serve %s %s:0", args, guestHost)
	if err != nil {
		return 0, err
	}
	defer server.stop()
	printed, err := output(programs.verbsperf, "%s %s", args, server.address)
	if err != nil {
		return 0, err
	}
	_, err = fmt.Sscan(string(printed), &figure)
	return figure, err
}

const perftestPort = 18515

// perftest gives the figure in the units of ours. It prints zeros when it was
// disturbed while it timed the processor's clock.
func (t verbsTest) perftest() (float64, error) {
	for range 5 {
		if figure, err := t.tryPerftest(); err != nil || figure > 0 && !math.IsInf(figure, 0) {
			return figure, err
		}
	}
	return 0, fmt.Errorf("%s cannot time the processor's clock; is the machine busy?", t.program())
}

func (t verbsTest) tryPerftest() (float64, error) {
	gid, err := gidIndex()
	if err != nil {
		return 0, err
	}
	args := fmt.Sprintf("-F -d %s -x %d -p %d -s %d -n %d", guestDevice(), gid, perftestPort, t.size, t.count)
	if t.inline() {
		args += fmt.Sprint(" -I ", t.size)
	} else if t.kind == "bw" {
		args += fmt.Sprintf(" -t %d -Q 1 -N", t.depth)
	}
	server := &daemon{cmd: command(context.Background(), t.program(), "%s", args)}
	if err := server.cmd.Start(); err != nil {
		return 0, err
	}
	defer server.stop()
	if err := awaitListener(perftestPort); err != nil {
		return 0, fmt.Errorf("%v: %w", server.cmd, err)
	}
	printed, err := output(t.program(), "%s %s", args, guestHost)
	if err != nil {
		return 0, err
	}
	return t.parse(string(printed))
}

func (t verbsTest) parse(printed string) (float64, error) {
	const averageBandwidth, typicalLatency = 3, 4 // columns
	row := strings.Fields(regexp.MustCompile(fmt.Sprintf(`(?m)^ *%d +%d .*`, t.size, t.count)).FindString(printed))
	if len(row) <= typicalLatency {
		return 0, fmt.Errorf("%s printed no figures:\n%s", t.program(), printed)
	}
	column, scale := typicalLatency, 2.0 // it prints half of a ping-pong
	if t.kind == "bw" {
		column, scale = averageBandwidth, 1<<20/1e6 // its MB is a MiB
	} else if t.op == "read" {
		scale = 1
	}
	figure, err := strconv.ParseFloat(row[column], 64)
	return figure * scale, err
}

// awaitListener looks in the kernel's table, since perftest takes only one connection.
func awaitListener(port int) error {
	listening := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port))
	for start := time.Now(); time.Since(start) < runLimit; time.Sleep(20 * time.Millisecond) {
		if table, err := os.ReadFile("/proc/net/tcp"); err != nil || listening.Match(table) {
			return err
		}
	}
	return errors.New("it does not listen")
}

func gidIndex() (int, error) {
	device, err := uverbs.Open(guestDevice())
	if err != nil {
		return 0, err
	}
	defer device.Close()
	gids, err := device.GIDs(1)
	for _, gid := range gids {
		if gid.Addr == guest.Main.Addr {
			return gid.Index, nil
		}
	}
	return 0, errors.Join(err, fmt.Errorf("%s has no GID for %s", guestDevice(), guestHost))
}
