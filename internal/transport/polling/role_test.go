package polling

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
)

// wakeSleepers returns with the lock held, and n goroutines woken that have not run yet.
func wakeSleepers(ctx context.Context, n int) *Role {
	role, waiters := NewRole(new(sync.Mutex)), make([]Waiter, n)
	for i := range waiters {
		go func() {
			role.lock.Lock()
			defer role.lock.Unlock()
			_ = role.Await(ctx, &waiters[i])
		}()
	}
	synctest.Wait()
	role.lock.Lock()
	for i := range waiters {
		role.Notify(&waiters[i])
	}
	return &role
}

func TestRequestsShareASendOnlyWhileOthersAreWaking(t *testing.T) {
	for name, c := range map[string]struct{ woken, requests, atOnce, inAll int }{
		"alone":             {0, 3, 3, 3},
		"joined":            {3, 5, 0, 1},
		"a full batch":      {3, maxPostponed + 1, 1, 1},
		"more than a batch": {3, maxPostponed + 2, 1, 2},
		"nothing to send":   {3, 0, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				role, sends := wakeSleepers(ctx, c.woken), 0
				cancel() // a sleeper whose context ends as it is woken counts all the same
				for range c.requests {
					role.Batch(func() { sends++ })
				}
				atOnce := sends
				role.lock.Unlock()
				synctest.Wait()
				if atOnce != c.atOnce || sends != c.inAll {
					t.Errorf("%d sends at once and %d in all, want %d and %d", atOnce, sends, c.atOnce, c.inAll)
				}
			})
		})
	}
}
