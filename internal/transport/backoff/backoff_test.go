package backoff

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestPausesDoubleUpToTheLongest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b Backoff
		for range 2 {
			for bound, n := time.Duration(0), 0; n < 20; n++ {
				start := time.Now()
				if err := b.Wait(t.Context()); err != nil {
					t.Fatal(err)
				}
				if got := time.Since(start); got < bound/2 || got > bound {
					t.Fatalf("pause %d is %v, want %v to %v", n, got, bound/2, bound)
				}
				bound = min(max(2*bound, shortest), longest)
			}
			b.Reset()
		}
	})
}

func TestWaitEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		for _, b := range []Backoff{{pause: longest}, {}} {
			if err := b.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("Wait = %v, want the context's error", err)
			}
		}
	})
}
