// Command bench times Verbena and its peers in turns within one run, and
// prints their ratios with the spread over the rounds.
//
//	go run ./bench [-suite REGEXP] [-run REGEXP] [-rounds N] [-check]
//
// A suite is a file that calls register from its init function.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime/pprof"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

// suite is a set of comparisons that share their set-up.
type suite struct {
	name string
	// about says what the figures mean, and what they cannot show.
	about string
	// rounds is the default number.
	rounds int
	// guest, if set, is the device of the guest that it runs in, with the kernel's NFS server.
	guest guest.Device
	// instructions says that its times are by a [stopwatch], so that it can count those too.
	instructions bool
	// run sets up, hands each comparison to compare, and cleans up.
	run func(compare func(comparison) error) error
}

var suites []suite

func register(s suite) { suites = append(suites, s) }

type options struct {
	suite, run *regexp.Regexp
	rounds     int
	check      bool
	profile    string

	// What has come out so far.
	compared int
	missed   bool
}

func main() {
	everything := regexp.MustCompile("")
	o := options{suite: new(regexp.Regexp), run: new(regexp.Regexp)}
	flag.TextVar(o.suite, "suite", everything, "run only the suites that match `regexp`")
	flag.TextVar(o.run, "run", everything, "run only the comparisons that match `regexp`")
	flag.IntVar(&o.rounds, "rounds", 0, "measure each contender `n` times (default: as the suite says)")
	flag.BoolVar(&o.check, "check", false, "fail if a median ratio misses its goal")
	flag.StringVar(&o.profile, "cpuprofile", "", "write a CPU profile of this process to `file`")
	flag.Parse()
	if !guest.Inside() && !countsInstructions {
		printProcessor()
	}
	if err := o.runSuites(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
	switch {
	case o.compared == 0:
		exit(statusNoMatch, "no comparison matches -suite and -run")
	case o.check && o.missed:
		exit(statusMissed, "a goal was missed")
	}
}

const (
	statusMissed  = 3
	statusNoMatch = 4
)

// exit leaves the telling to the host, which knows of the other suites.
func exit(status int, why string) {
	if !guest.Inside() {
		fmt.Fprintln(os.Stderr, "bench:", why)
	}
	os.Exit(status)
}

func (o *options) runSuites() error {
	if o.profile != "" {
		file, err := os.Create(o.profile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	for _, s := range suites {
		run := o.runHere
		if s.guest != "" && !guest.Inside() {
			run = o.runInGuest
		} else if countsInstructions {
			run = o.printInstructions
		}
		if o.suite.MatchString(s.name) {
			if err := run(&s); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
		}
	}
	return nil
}

func (o *options) runHere(s *suite) (err error) {
	var instructions map[string][]float64
	if s.instructions {
		if instructions, err = o.countInstructions(s); err != nil {
			return err
		}
	}
	if s.guest != "" {
		if err := prepareGuest(); err != nil {
			return err
		}
	}
	s.rounds = cmp.Or(max(o.rounds, 0), s.rounds)
	printHeading(s)
	return s.run(func(c comparison) error {
		if !o.run.MatchString(c.name) {
			return nil
		}
		results, err := c.measure(s.rounds)
		if err != nil {
			return err
		}
		counts, err := c.count(instructions[c.name])
		o.compared++
		o.missed = printResults(&c, results, counts) > 0 || o.missed
		return err
	})
}
