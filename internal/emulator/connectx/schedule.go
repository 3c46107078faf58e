package connectx

import (
	"slices"
	"sync/atomic"
)

// Schedule decides what goes wrong with each of a kind of event, by a hook and
// by injections that wait for their moment. The zero value lets all pass.
type Schedule[Event, Outcome any] struct {
	// Hook, if set, sees every event. An injection that is due overrides it.
	Hook    func(Event) Outcome
	waiting []*pending[Event, Outcome]
}

type pending[Event, Outcome any] struct {
	Injection
	matches func(Event) bool
	skip    int
	outcome Outcome
}

// Injection is a fault that waits for its moment. It is safe for concurrent use.
type Injection struct{ fired atomic.Bool }

// Fired tells whether the fault has happened.
func (i *Injection) Fired() bool { return i.fired.Load() }

// Add gives an outcome to one matching event, after skip others.
func (s *Schedule[Event, Outcome]) Add(outcome Outcome, skip int, matches func(Event) bool) *Injection {
	p := &pending[Event, Outcome]{matches: matches, skip: skip, outcome: outcome}
	s.waiting = append(s.waiting, p)
	return &p.Injection
}

// Active tells whether Decide could return other than zero.
func (s *Schedule[Event, Outcome]) Active() bool { return s.Hook != nil || len(s.waiting) > 0 }

// Decide counts an event against each injection, and fires the first that is due.
func (s *Schedule[Event, Outcome]) Decide(event Event) (outcome Outcome) {
	if s.Hook != nil {
		outcome = s.Hook(event)
	}
	fired := false
	s.waiting = slices.DeleteFunc(s.waiting, func(p *pending[Event, Outcome]) bool {
		if !p.matches(event) {
			return false
		}
		if p.skip--; p.skip >= 0 || fired {
			return false
		}
		outcome, fired = p.outcome, true
		p.fired.Store(true)
		return true
	})
	return outcome
}
