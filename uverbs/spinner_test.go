package uverbs

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"
)

// waitFor takes the spinner through a wait of the given length with no real
// clock, and returns how long it spun.
func (s *spinner) waitFor(length time.Duration) time.Duration {
	s.begin()
	for s.elapsed < length && s.keepSpinning() {
		s.elapsed += time.Microsecond
	}
	s.learn(length)
	return s.elapsed
}

func (s *spinner) waitsFor(count int, length time.Duration) (spun time.Duration) {
	for range count {
		spun += s.waitFor(length)
	}
	return spun
}

func TestSpinFollowsRecentWaits(t *testing.T) {
	for _, pace := range []pace{cardPace, softwarePace} {
		for _, length := range []time.Duration{2 * time.Microsecond, pace.least * 2, pace.most * 9 / 10} {
			s := spinner{pace: pace}
			s.waitsFor(2, length)
			if spun := s.waitsFor(100, length); spun != 100*length {
				t.Errorf("100 waits of %v spun for %v, so some slept", length, spun)
			}
			if spun := s.waitFor(time.Hour); spun > min(pace.most, max(pace.least, spinFactor*length)) {
				t.Errorf("after waits of %v, an idle queue spun for %v", length, spun)
			}
		}
	}
}

func TestSpinStopsWhereItDoesNotPayAndResumes(t *testing.T) {
	s := spinner{pace: cardPace}
	s.waitsFor(200, time.Second)
	if spun := s.waitsFor(650, time.Second); spun > 10*s.least {
		t.Errorf("650 long waits spun for %v", spun)
	}
	const short = 3 * time.Microsecond
	s.waitsFor(1<<mostSkipsLog2, short)
	if spun := s.waitsFor(100, short); spun != 100*short {
		t.Errorf("100 short waits spun for %v, so some slept", spun)
	}
}

func TestSpinAndSleepDoNotAdapt(t *testing.T) {
	const length = 5 * time.Millisecond
	for polling, want := range map[Polling]time.Duration{Spin: 10 * length, Sleep: 0} {
		s := spinner{pace: cardPace, polling: polling}
		if spun := s.waitsFor(10, length); spun != want {
			t.Errorf("%v spun for %v, want %v", polling, spun, want)
		}
	}
}

func TestOtherGoroutinesDoNotUseUpTheSpin(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const work = 50 * time.Millisecond
	s := spinner{pace: pace{least: work / 2, most: work / 2}, processors: 1}
	s.begin()
	defer s.stop()
	var worked atomic.Bool
	go func() {
		for start := time.Now(); time.Since(start) < work; {
		}
		worked.Store(true)
	}()
	for !worked.Load() {
		s.pause()
	}
	if s.pause(); !s.keepSpinning() {
		t.Errorf("the wait counts %v as spun", s.elapsed)
	}
}
