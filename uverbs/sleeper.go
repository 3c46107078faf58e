package uverbs

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// The bits of a sleeper's state.
const (
	woken = 1 << iota
	asleep
)

var longAgo = time.Unix(1, 0)

// sleeper parks one goroutine on a completion channel. Whoever wants it up
// records the reason first, then moves the read deadline into the past. The
// sleeper lifts the deadline first, then looks for reasons; so none is missed.
type sleeper struct {
	state   atomic.Uint32
	channel sys.File
	event   abi.IbUverbsCompEventDesc

	// The latest context stays watched, so that sleeping under it again is free.
	mu      sync.Mutex
	watched <-chan struct{}
	unwatch func() bool
	closed  bool
}

func (s *sleeper) wake() {
	if s.state.Or(woken) == asleep {
		s.interrupt()
	}
}

func (s *sleeper) takeWake() bool {
	if s.state.Load()&woken == 0 {
		return false
	}
	s.state.And(^uint32(woken))
	return true
}

func (s *sleeper) interrupt() { _ = s.channel.SetReadDeadline(longAgo) }

// sleep reads one event, unless it is interrupted or already has a reason to be.
func (s *sleeper) sleep(ctx context.Context, gate *provider.Gate) (notified bool, err error) {
	s.watch(ctx)
	if ctx.Err() != nil || gate.IsShut() || !s.state.CompareAndSwap(0, asleep) {
		return false, nil
	}
	_, err = s.channel.Read(abi.Bytes(&s.event))
	s.state.And(^uint32(asleep))
	if errors.Is(err, os.ErrDeadlineExceeded) {
		// If the channel has been closed meanwhile, the gate says so.
		_ = s.channel.SetReadDeadline(time.Time{})
		return false, nil
	}
	return err == nil, err
}

func (s *sleeper) watch(ctx context.Context) {
	done := ctx.Done()
	if done == nil || done == s.watched {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopWatching(); !s.closed {
		s.watched, s.unwatch = done, context.AfterFunc(ctx, s.interrupt)
	}
}

func (s *sleeper) stopWatching() {
	if s.unwatch != nil {
		s.unwatch()
		s.unwatch = nil
	}
}

func (s *sleeper) close() error {
	s.mu.Lock()
	s.closed = true
	s.stopWatching()
	s.mu.Unlock()
	return s.channel.Close()
}
