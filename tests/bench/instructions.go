package main

/*
#include <valgrind/callgrind.h>

static int under_valgrind(void) { return RUNNING_ON_VALGRIND; }
static void dump(void) { CALLGRIND_DUMP_STATS; }
static void zero(void) { CALLGRIND_ZERO_STATS; }
*/
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

// A suite counts instructions by running once more under callgrind, with a stopwatch that ticks
// once for each. That counts Go and C alike, and needs no counter of the processor's.

const dumpVariable = "BENCH_CALLGRIND_FILE"

var (
	countsInstructions = C.under_valgrind() != 0
	clockStart         = time.Now()
	dumps              int
)

// stopwatch adds up the parts of some work.
type stopwatch struct {
	total, started time.Duration
	dumps          []int
}

func (w *stopwatch) start() {
	if countsInstructions {
		C.zero()
	} else {
		w.started = time.Since(clockStart)
	}
}

// stop leaves the reading of a dump for later: other goroutines would run meanwhile.
func (w *stopwatch) stop() {
	if !countsInstructions {
		w.total += time.Since(clockStart) - w.started
		return
	}
	C.dump()
	dumps++
	w.dumps = append(w.dumps, dumps)
}

func (w *stopwatch) read() time.Duration {
	for _, number := range w.dumps {
		count, err := numberAfter(fmt.Sprint(os.Getenv(dumpVariable), ".", number), "\ntotals:")
		if err != nil {
			panic(err)
		}
		w.total += time.Duration(count)
	}
	w.dumps = nil
	return w.total
}

// loopsPerFigure is how many timed loops give one figure, their median.
func loopsPerFigure() int {
	if countsInstructions {
		return 9
	}
	return 101
}

// countInstructions returns the figures of each comparison's contenders.
func (o *options) countInstructions(s *suite) (counts map[string][]float64, err error) {
	dir, err := os.MkdirTemp("", "verbena-bench")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*runLimit)
	defer cancel()
	dump := filepath.Join(dir, "dump")
	cmd := exec.CommandContext(ctx, "valgrind", "-q", "--tool=callgrind", "--fair-sched=yes", "--callgrind-out-file="+dump, self, "-suite", "^"+s.name+"$", "-run", o.run.String())
	cmd.Env, cmd.Stderr = append(os.Environ(), dumpVariable+"="+dump, "GODEBUG=asyncpreemptoff=1", "GOMAXPROCS=1"), os.Stderr
	printed, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("count instructions with valgrind: %w", err)
	}
	err = json.Unmarshal(printed, &counts)
	return counts, err
}

// printInstructions is the other side of countInstructions.
func (o *options) printInstructions(s *suite) error {
	counts := map[string][]float64{}
	o.compared++
	return errors.Join(s.run(func(c comparison) (err error) {
		if o.run.MatchString(c.name) {
			_, err = c.once() // credits and windows grow with the first calls
			if err == nil {
				counts[c.name], err = c.once()
			}
		}
		return err
	}), json.NewEncoder(os.Stdout).Encode(counts))
}
