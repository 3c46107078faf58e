package main

import (
	"errors"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/cmd/rpcping/internal/load"
	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/pingprog"
)

const (
	nfsProgram = 100003
	// anyVersion is used with a server that takes every version. It is ntirpc's default.
	anyVersion = 3

	defaultCalls     = 10_000
	defaultSpan      = 3 * time.Second
	defaultSweepSpan = 500 * time.Millisecond // for each size
	defaultSize      = 4 << 10
	defaultSweepSize = 1 << 20
	defaultRateDepth = 64

	maxThreads  = 1024
	maxInFlight = 65536
	maxBuffered = 4 << 30 // bytes in all calls in flight
	minRate     = 0.001
)

type pingFlags struct {
	linkFlags
	spec                  pingprog.Spec
	sizeRanges            sizeFlag
	sizes                 []int // of each run
	count                 cli.Count
	threads, depth        int
	rate                  float64
	duration, timeout     cli.Duration
	warmup                warmupFlag
	source                ipFlag
	strategy              frwr.Strategy
	sweep, json, simulate bool
	plot                  string
}

func (f *pingFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.SortFlags = false
	f.timeout = cli.Duration(10 * time.Second)
	flags.VarP(&f.count, "count", "c", "`calls` on each connection (default 10k, or 3s if that is sooner)")
	flags.Var(&f.duration, "duration", "how long to run")
	flags.IntVarP(&f.threads, "threads", "t", 1, "`connections`")
	flags.IntVar(&f.depth, "depth", 1, "`calls` in flight on each connection; with --rate, up to 64 by default")
	flags.Float64Var(&f.rate, "rate", 0, "start so many `calls` a second, and time each from when it was due")
	flags.Var(&f.warmup, "warmup", "calls (100) or time (1s) before measuring (default a tenth of the run, at most 100 calls)")
	flags.Var(&f.timeout, "timeout", "longest wait for a connection or a reply")

	flags.Uint32VarP(&f.spec.Program, "program", "m", nfsProgram, "RPC program `number`")
	flags.Uint32VarP(&f.spec.Version, "version", "v", 0, "RPC version `number` (default the server's highest)")
	flags.Uint32VarP(&f.spec.Procedure, "procedure", "x", 0, "`number` of a procedure that takes no arguments")

	cli.Choice(cmd, &f.spec.Op, "op", "what to call (all but null need rpcping serve)", pingprog.Null, pingprog.Echo, pingprog.Read, pingprog.Write)
	flags.Var(&f.sizeRanges, "size", "data in each call, up to 16M (default 4k); write 1k,4k or 4088..4104 for several runs")
	flags.BoolVar(&f.spec.Verify, "verify", false, "check every byte")
	flags.BoolVar(&f.sweep, "sweep", false, "double the size from 64 bytes to 1M, to --size, or through its range")
	cli.Choice(cmd, &f.strategy, "register", "how buffers are opened to the server", frwr.Auto, frwr.Windows, frwr.PerCall)

	f.linkFlags.register(cmd)
	flags.Var(&f.source, "source", "local address, which also picks the device")
	flags.BoolVar(&f.simulate, "simulate", false, "run the self-test on the simulated adapter, even if there is a device")
	flags.BoolVar(&f.json, "json", false, "print one JSON object")
	flags.StringVar(&f.plot, "plot", "", "draw the latency distribution, or the sweep, in `FILE.svg`")
	_ = cmd.MarkFlagFilename("plot", "svg") // fails only for a flag that does not exist
}

// settle fills in the defaults that depend on other flags, and refuses what makes no sense.
func (f *pingFlags) settle(cmd *cobra.Command) (err error) {
	given := cmd.Flags().Changed
	if !given("op") && (given("size") || f.sweep || f.spec.Verify) {
		f.spec.Op = pingprog.Echo
	}
	if f.rate > 0 && !given("depth") {
		f.depth = defaultRateDepth
	}
	switch {
	case given("size"):
	case f.sweep:
		f.sizeRanges = sizeFlag{{last: defaultSweepSize}}
	case f.spec.Op == pingprog.Null:
		f.sizeRanges = sizeFlag{{}}
	default:
		f.sizeRanges = sizeFlag{{last: defaultSize}}
	}
	if f.sizes, err = f.sizeRanges.expand(f.sweep); err != nil {
		return err
	}
	f.spec.Size = slices.Max(f.sizes)
	if err := f.checkRanges(given); err != nil {
		return err
	}
	if f.spec.Op != pingprog.Null {
		f.spec.Program, f.spec.Version, f.spec.Procedure = pingprog.Program, pingprog.Version, uint32(f.spec.Op)
		return cli.Refuse(cmd, "goes only with --op null; echo, read and write belong to rpcping's own program", "program", "version", "procedure")
	}
	if f.spec.Size > 0 {
		return cli.Usagef("a null call has no size: use --op echo, read or write")
	}
	return nil
}

// several tells whether there is a run for each of several sizes.
func (f *pingFlags) several() bool { return f.sweep || len(f.sizes) > 1 }

func (f *pingFlags) checkRanges(given func(string) bool) error {
	switch {
	case given("count") && f.count < 1:
		return cli.Usagef("--count must be at least 1; for a long run, use --duration")
	case given("duration") && f.duration == 0, f.timeout == 0:
		return cli.Usagef("--duration and --timeout must be above zero")
	case f.threads < 1 || f.threads > maxThreads:
		return cli.Usagef("--threads must be from 1 to %d", maxThreads)
	case f.depth < 1 || f.depth > maxInFlight/f.threads:
		return cli.Usagef("--depth must be at least 1, and times --threads at most %d", maxInFlight)
	case given("rate") && !(f.rate >= minRate && f.rate < math.Inf(1)):
		return cli.Usagef("--rate must be at least %v calls a second", minRate)
	case int64(f.spec.Size)*int64(f.depth*f.threads) > maxBuffered:
		return cli.Usagef("--size times --depth times --threads must be at most %d GiB", maxBuffered>>30)
	case given("plot") && !strings.EqualFold(filepath.Ext(f.plot), ".svg"):
		return cli.Usagef("--plot writes SVG: give a name that ends in .svg")
	}
	return nil
}

func (f *pingFlags) loadConfig(size int) load.Config {
	config := load.Config{
		Spec: f.spec, Limit: load.Limit{Calls: int64(f.count), Duration: time.Duration(f.duration)},
		Warmup: f.warmup.Limit, Depth: f.depth, Rate: f.rate, Timeout: time.Duration(f.timeout),
	}
	config.Spec.Size = size
	if config.Limit == (load.Limit{}) {
		if config.Limit = (load.Limit{Calls: defaultCalls, Duration: defaultSpan}); f.several() {
			config.Limit.Duration = defaultSweepSpan
		}
	}
	if !f.warmup.given {
		config.Warmup = defaultWarmup(config.Limit)
	}
	return config
}

func defaultWarmup(run load.Limit) load.Limit {
	warmup := load.Limit{Calls: 100, Duration: defaultSpan / 10}
	if run.Calls > 0 {
		warmup.Calls = min(warmup.Calls, run.Calls/10)
	}
	if run.Duration > 0 {
		warmup.Duration = min(warmup.Duration, run.Duration/10)
	}
	if warmup.Calls == 0 {
		return load.Limit{}
	}
	return warmup
}

// warmupFlag takes a number of calls, or a time with its unit.
type warmupFlag struct {
	load.Limit
	given bool
}

func (*warmupFlag) Type() string   { return "calls|time" }
func (*warmupFlag) String() string { return "" }

func (f *warmupFlag) Set(text string) error {
	*f = warmupFlag{given: true}
	// 1m is a minute here.
	if calls := cli.Count(0); calls.Set(text) == nil && calls >= 0 && !strings.ContainsAny(text, "mM") {
		f.Calls = int64(calls)
	} else if (*cli.Duration)(&f.Duration).Set(text) != nil {
		return errors.New("write a number of calls such as 100, or a time such as 1s")
	}
	return nil
}
