package nfs4

import (
	"context"
	"slices"
	"sync"
)

// rangeLock makes changes to the same bytes of a file take turns, in their order of
// arrival. The client then knows which of them the server ran last.
type rangeLock struct {
	mu     sync.Mutex
	claims []*claim // held or waiting
}

type claim struct {
	start, end int64
	released   chan struct{} // made for the first waiter
}

// lock waits for the bytes from start up to end. A holder waits only for the server,
// so closing the client ends this wait too.
func (l *rangeLock) lock(ctx context.Context, start, end int64) (*claim, error) {
	c := &claim{start: start, end: end}
	l.mu.Lock()
	l.claims = append(l.claims, c)
	for {
		first := l.claims[slices.IndexFunc(l.claims, func(other *claim) bool { return other == c || other.start < end && start < other.end })]
		if first == c {
			l.mu.Unlock()
			return c, nil
		}
		if first.released == nil {
			first.released = make(chan struct{})
		}
		l.mu.Unlock()
		select {
		case <-first.released:
		case <-ctx.Done():
			l.unlock(c)
			return nil, ctx.Err()
		}
		l.mu.Lock()
	}
}

func (l *rangeLock) unlock(c *claim) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.claims = slices.DeleteFunc(l.claims, func(other *claim) bool { return other == c })
	if c.released != nil {
		close(c.released)
	}
}
