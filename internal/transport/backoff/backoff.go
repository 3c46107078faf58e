// Package backoff spaces out the attempts to reach a peer.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// The bounds of a pause. Each is twice the one before.
const (
	shortest = 10 * time.Millisecond
	longest  = 2 * time.Second
)

// Backoff pauses between attempts, longer each time. The zero value is ready.
// It has one owner.
type Backoff struct {
	pause time.Duration // the bound of the next one
}

// Wait pauses before an attempt, or returns the error of ctx. The first Wait,
// and the first after [Backoff.Reset], does not pause.
func (b *Backoff) Wait(ctx context.Context) error { return Sleep(ctx, b.Next()) }

// Sleep makes a pause from [Backoff.Next], or returns the error of ctx. It is for
// an owner whose lock guards the Backoff and must not be held meanwhile.
func Sleep(ctx context.Context, pause time.Duration) error {
	if err := ctx.Err(); err != nil || pause == 0 {
		return err
	}
	timer := time.NewTimer(pause)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Next returns the pause that [Backoff.Wait] would make, and counts it as made.
func (b *Backoff) Next() time.Duration {
	bound := b.pause
	b.pause = min(max(2*bound, shortest), longest)
	// Clients that lost the same server should not all return at one instant.
	// Their clocks differ by nanoseconds, while a simulated one replays exactly.
	jitter := rand.NewPCG(uint64(time.Now().UnixNano()), 0).Uint64()
	return bound - time.Duration(jitter%uint64(bound/2+1))
}

// Reset starts again with no pause. Call it when the peer has answered, not
// when it has merely accepted a connection.
func (b *Backoff) Reset() { b.pause = 0 }
