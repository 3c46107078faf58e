// Package balance spreads a client's calls over its connections.
package balance

import (
	"fmt"
	"math"
	"sync/atomic"

	"golang.org/x/sys/cpu"
)

// MaxConnections is that of Linux's nconnect.
const MaxConnections = 16

// Check refuses a number of connections that is out of range.
func Check(connections int) error {
	if connections < 1 || connections > MaxConnections {
		return fmt.Errorf("there can be 1 to %d connections, and not %d", MaxConnections, connections)
	}
	return nil
}

// DialError is the failure to make connection i, counted from 0, of n.
func DialError(i, n int, err error) error {
	if i == 0 {
		return err
	}
	return fmt.Errorf("connection %d of %d: %w", i+1, n, err)
}

// Loads counts each connection's calls in flight. It is safe for concurrent use.
type Loads []struct {
	calls atomic.Int32
	_     cpu.CacheLinePad
}

func New(connections int) Loads { return make(Loads, connections) }

// Take returns the connection with the fewest calls, and counts one more. Any usable one comes
// before the others. A lone call gets the first, which keeps that one's caches warm.
func (l Loads) Take(usable func(int) bool) (best int) {
	const unusable = math.MaxInt32
	least := int64(math.MaxInt64)
	for i := range l {
		load := int64(l[i].calls.Load())
		if !usable(i) {
			load += unusable
		}
		if load < least {
			best, least = i, load
		}
	}
	l[best].calls.Add(1)
	return best
}

// Release follows the end of a call.
func (l Loads) Release(i int) { l[i].calls.Add(-1) }
