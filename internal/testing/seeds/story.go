package seeds

import (
	"fmt"
	"strings"
	"sync"
	"time"
)

// Totals counts what happened in some seeds, by kind.
type Totals map[string]int

// Run is the kind that counts the seeds themselves.
const Run = "seeds"

// Story is what happened in one seed. It is safe for concurrent use.
type Story struct {
	mu       sync.Mutex
	began    time.Time
	lines    []line
	failures []string
}

// line is formatted only if somebody reads it.
type line struct {
	at      time.Duration
	kind    string
	details []any
}

// Tell records an event. Kinds are few, since they are counted.
func (s *Story) Tell(kind string, details ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lines = append(s.lines, line{time.Since(s.began), kind, details})
}

func (s *Story) Fail(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	s.Tell("FAILURE:", text)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures = append(s.failures, text)
}

func (s *Story) Failed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.failures) > 0
}

func (s *Story) AddTo(totals Totals) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.lines {
		totals[l.kind]++
	}
}

func (s *Story) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var b strings.Builder
	for _, l := range s.lines {
		fmt.Fprintf(&b, "%12.6f %s %s", l.at.Seconds(), l.kind, fmt.Sprintln(l.details...))
	}
	return b.String()
}
