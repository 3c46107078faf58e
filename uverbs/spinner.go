package uverbs

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// Polling is how CQ.Wait spends the time until a completion comes.
type Polling uint8

const (
	// Adaptive spins for a few times as long as recent waits took, and then
	// sleeps. Where spinning does not pay, it soon stops.
	Adaptive Polling = iota
	// Spin never sleeps. It takes a whole CPU, also when idle.
	Spin
	// Sleep never spins. Each wait costs an interrupt and a wake-up.
	Sleep
)

func (p Polling) String() string {
	return nameOf([]string{Adaptive: "adaptive", Spin: "spin", Sleep: "sleep"}, "polling", p)
}

// pace holds the times that suit a kind of device.
type pace struct {
	// least and most bound the time that an adaptive wait spins.
	least, most time.Duration
	// share is the time between yields to other goroutines. A yield wakes an
	// idle thread, which costs more than a card's round trip.
	share time.Duration
	// threadShare, for a device whose work needs our CPU, is the time between yields
	// to other threads. The kernel's workers mostly take the CPU by themselves, and
	// a yield during a short round trip makes it a third longer.
	threadShare time.Duration
}

var (
	cardPace     = pace{least: 20 * time.Microsecond, most: 200 * time.Microsecond, share: 10 * time.Microsecond}
	softwarePace = pace{least: 500 * time.Microsecond, most: 2 * time.Millisecond, share: time.Millisecond, threadShare: 200 * time.Microsecond}
)

const (
	// A wait spins for this many times the typical one.
	spinFactor = 4
	// A new wait counts for one part in this many of the typical one.
	smoothing = 8
	// After this many spins in a row that ended in sleep, waits begin to skip
	// spinning: 1, 2, 4 and so on between tries, up to 1<<mostSkipsLog2.
	freeMisses    = 3
	mostSkipsLog2 = 6
	// Reading the clock costs several empty polls, and a completion waits meanwhile.
	pollsPerReading = 32
	// spinShare takes the place of share for Spin, which was given a processor of its own.
	spinShare = time.Millisecond
	// yieldCost is the most that one yield counts for.
	yieldCost = 2 * time.Microsecond
)

// spinner decides when a wait stops spinning.
type spinner struct {
	pace
	polling    Polling
	processors int32
	typical    time.Duration
	misses     int
	skips      int

	// The present wait. Its times count from start.
	start                           time.Duration
	budget                          time.Duration
	elapsed, yielded, threadYielded time.Duration
	polls                           uint
	missed, counted                 bool
}

var (
	epoch = time.Now()
	// spinning counts the waits of the process that are in their spin.
	spinning atomic.Int32
)

func newSpinner(d *Device, polling Polling) spinner {
	s := spinner{pace: cardPace, polling: polling, processors: int32(min(runtime.GOMAXPROCS(0), runtime.NumCPU()))}
	if d.isSoftware() {
		s.pace = softwarePace
	}
	return s
}

func (s *spinner) begin() {
	s.budget, s.elapsed, s.yielded, s.threadYielded, s.polls, s.missed = 0, 0, 0, 0, 0, false
	switch {
	case s.polling == Sleep:
		return
	case s.skips > 0:
		s.skips--
		return
	}
	s.start, s.budget = time.Since(epoch), min(max(spinFactor*s.typical, s.least), s.most)
}

func (s *spinner) keepSpinning() bool {
	if s.polling == Spin || s.elapsed < s.budget {
		return true
	}
	if s.budget != 0 && !s.missed {
		s.missed = true
		s.stop()
		if s.misses++; s.misses > freeMisses {
			s.skips = 1 << min(s.misses-freeMisses-1, mostSkipsLog2)
		}
	}
	return false
}

// pause comes between two polls.
func (s *spinner) pause() {
	if !s.counted {
		s.counted = true
		spinning.Add(1)
	}
	turn := s.turn()
	if s.polls++; s.polls%pollsPerReading != 0 && turn != 0 {
		return
	}
	s.elapsed = time.Since(epoch) - s.start
	// Where spinners hold every processor, none is left for the kernel's workers.
	// Where waits are long, a yield costs little.
	if s.threadShare != 0 && (turn < s.share || s.typical > s.threadShare || s.elapsed-s.threadYielded >= s.threadShare) {
		s.threadYielded = s.elapsed
		sys.YieldThread()
	}
	if s.elapsed-s.yielded >= turn {
		s.yielded = s.elapsed
		s.yield()
	}
}

// yield lets other goroutines run. Their time is not spent on spinning, so it does not
// count. Or with many busy connections, every wait would end in sleep.
func (s *spinner) yield() {
	runtime.Gosched()
	s.start = max(s.start, time.Since(epoch)-s.elapsed-yieldCost)
}

// turn is how long to spin between yields. When spinners hold every processor,
// there is no idle thread to wake, and other goroutines may be waiting.
func (s *spinner) turn() time.Duration {
	switch n := spinning.Load(); {
	case n > s.processors || s.processors == 1:
		return 0
	case n == s.processors:
		return s.share / 8
	case s.polling == Spin:
		return spinShare
	}
	return s.share
}

// stop follows the last pause of a wait.
func (s *spinner) stop() {
	if s.counted {
		s.counted = false
		spinning.Add(-1)
	}
}

// end follows a wait that ended with a completion.
func (s *spinner) end() {
	took := s.elapsed
	if s.missed {
		took = time.Since(epoch) - s.start
	}
	s.learn(took)
}

func (s *spinner) learn(took time.Duration) {
	switch {
	case s.budget == 0:
	case !s.missed:
		s.misses = 0
		s.typical += (took - s.typical) / smoothing
	case took < s.most:
		// A longer spin would have caught this one.
		s.typical = max(s.typical, took/2)
	default:
		s.typical -= s.typical / smoothing
	}
}
