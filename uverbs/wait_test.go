package uverbs_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/uverbs"
)

var pollings = []uverbs.Polling{uverbs.Adaptive, uverbs.Spin, uverbs.Sleep}

func TestConformanceWaiting(t *testing.T) {
	trials := []trial{
		{"a spent budget polls again", spentBudget}, {"a completion in each gap", completionInEachGap},
		{"solicited only", solicitedOnly}, {"second waiter", secondWaiter}, {"one processor", oneProcessor},
	}
	for _, polling := range pollings {
		trials = append(trials,
			trial{"interruptions with " + polling.String(), func(r *rig) { interruptions(r, polling) }},
			trial{"no wake is lost with " + polling.String(), func(r *rig) { wakeStorm(r, polling) }},
			trial{"shared with " + polling.String(), func(r *rig) { sharedThroughLocker(r, polling) }})
	}
	conform(t, trials...)
}

// waiterPair connects a sender to an end whose queue has the given settings.
func (r *rig) waiterPair(config uverbs.CQConfig) (sender, waiter *end) {
	return r.connect(r.newEnd(uverbs.QPConfig{}), r.newEnd(uverbs.QPConfig{SendCQ: must.Value(r.device.CreateCQ(config))}))
}

// In 2015 Linux's RPC/RDMA client spent its poll budget, left a completion in
// an edge-triggered queue, and slept. Here four share one event.
func spentBudget(r *rig) {
	a, b := r.waiterPair(uverbs.CQConfig{Polling: uverbs.Sleep})
	r.ok(b.cq.Arm(false))
	for id := range uint64(4) {
		a.deliver(b, id, 0)
	}
	r.ok(b.cq.WaitEvent(r.ctx))
	budget := make([]uverbs.Completion, 3)
	for _, want := range []int{3, 1} {
		n, err := b.cq.Wait(r.ctx, budget)
		r.ok(err)
		r.equal("completions", n, want)
	}
	r.equal("last ID", budget[0].ID, uint64(3))
}

// gaps counts each time that Wait calls out, to its context or its Locker, and
// acts at one of them. There is one between any two of its steps.
type gaps struct {
	context.Context
	left int
	act  func()
}

func (g *gaps) pass() {
	if g.left--; g.left == 0 {
		g.act()
	}
}

func (g *gaps) Err() error { g.pass(); return g.Context.Err() }
func (g *gaps) Lock()      {}
func (g *gaps) Unlock()    { g.pass() }

// A completion comes after the first poll, after the poll that follows the
// arming, or just before the sleep; then there is silence.
func completionInEachGap(r *rig) {
	for _, staleEvent := range []bool{false, true} {
		// Reading a stale event and arming again goes through them all twice.
		last := 4
		if staleEvent {
			last = 7
		}
		for gap := 1; gap <= last; gap++ {
			g := &gaps{Context: context.Background()}
			a, b := r.waiterPair(uverbs.CQConfig{Polling: uverbs.Sleep, Locker: g})
			if staleEvent {
				r.ok(b.cq.Arm(false))
				a.deliver(b, 0, 0)
				b.succeeds(0, uverbs.OpRecv)
			}
			g.left, g.act = gap, func() { a.deliver(b, 1, 0) }
			stop := context.AfterFunc(r.ctx, b.cq.Wake)
			if n, err := b.cq.Wait(g, make([]uverbs.Completion, 1)); n != 1 || r.ctx.Err() != nil {
				r.Fatalf("Wait slept on a completion that came in gap %d (stale event: %v): %v", gap, staleEvent, err)
			}
			stop()
		}
	}
}

// sleepSignal is a Locker that reports when a sleeping Wait lets go of it.
type sleepSignal chan struct{}

func (sleepSignal) Lock() {}

func (s sleepSignal) Unlock() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// waitInBackground returns once the wait has begun.
func waitInBackground(began sleepSignal, wait func() error) <-chan error {
	select {
	case <-began:
	default:
	}
	result := make(chan error, 1)
	go func() { result <- wait() }()
	<-began
	return result
}

func solicitedOnly(r *rig) {
	began := make(sleepSignal, 1)
	a, b := r.waiterPair(uverbs.CQConfig{Locker: began})
	b.receive(1, nil)
	r.ok(b.cq.Arm(true))
	result := waitInBackground(began, func() error { return b.cq.WaitEvent(r.ctx) })
	a.run(uverbs.SendWR{}, uverbs.OpSend)
	for range 20 {
		a.run(b.aim(uverbs.SendWR{Op: uverbs.OpWrite}, 0), uverbs.OpWrite)
	}
	select {
	case err := <-result:
		r.Fatalf("an unsolicited message raised an event: %v", err)
	default:
	}
	b.receive(2, nil)
	a.send(uverbs.SendWR{Flags: uverbs.Solicited})
	r.ok(<-result)
	r.equal("completions", must.Value(b.cq.Poll(make([]uverbs.Completion, 3))), 2)
}

var errWoken = errors.New("woken")

func interruptions(r *rig, polling uverbs.Polling) {
	began := make(sleepSignal, 1)
	cq := must.Value(r.device.CreateCQ(uverbs.CQConfig{Polling: polling, Locker: began}))
	waitWith := func(ctx context.Context) func() error {
		return func() error {
			if n, err := cq.Wait(ctx, make([]uverbs.Completion, 1)); n != 0 || err != nil {
				return err
			}
			return errWoken
		}
	}
	cq.Wake()
	cq.Wake()
	r.refused(waitWith(r.ctx)(), errWoken)
	for range 3 {
		ctx, cancel := context.WithCancel(r.ctx)
		result := waitInBackground(began, waitWith(ctx))
		cq.Wake()
		r.refused(<-result, errWoken)
		result = waitInBackground(began, waitWith(ctx))
		cancel()
		r.refused(<-result, context.Canceled)
	}
	result := waitInBackground(began, waitWith(r.ctx))
	r.ok(cq.Close())
	r.refused(<-result, uverbs.ErrClosed)

	cq = must.Value(r.device.CreateCQ(uverbs.CQConfig{Polling: polling, Locker: began}))
	result = waitInBackground(began, waitWith(r.ctx))
	r.ok(r.device.Close())
	r.refused(<-result, uverbs.ErrClosed)
}

// Two goroutines wake each other in turn, at every stage of going to sleep.
func wakeStorm(r *rig, polling uverbs.Polling) {
	var queues [2]*uverbs.CQ
	for i := range queues {
		queues[i] = must.Value(r.device.CreateCQ(uverbs.CQConfig{Polling: polling}))
	}
	var both sync.WaitGroup
	for i, cq := range queues {
		both.Go(func() {
			for range 300 {
				if _, err := cq.Wait(r.ctx, make([]uverbs.Completion, 1)); err != nil {
					r.Error(err)
					return
				}
				queues[1-i].Wake()
			}
		})
	}
	queues[0].Wake()
	both.Wait()
}

func sharedThroughLocker(r *rig, polling uverbs.Polling) {
	const posters, each = 4, 10
	var lock sync.Mutex
	peer, shared := r.waiterPair(uverbs.CQConfig{Polling: polling, Locker: &lock})
	write := []uverbs.SendWR{peer.aim(uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Signaled}, 0)}
	var all sync.WaitGroup
	defer all.Wait()
	lock.Lock()
	defer lock.Unlock()
	for range posters {
		all.Go(func() {
			for range each {
				lock.Lock()
				if _, err := shared.qp.PostSend(write); err != nil {
					r.Error(err)
				}
				lock.Unlock()
			}
		})
	}
	for range posters * each {
		shared.succeeds(0, uverbs.OpWrite)
	}
}

func secondWaiter(r *rig) {
	began := make(sleepSignal, 1)
	cq := must.Value(r.device.CreateCQ(uverbs.CQConfig{Polling: uverbs.Sleep, Locker: began}))
	wait := func() error { return errorOf(cq.Wait(r.ctx, make([]uverbs.Completion, 1))) }
	first := waitInBackground(began, wait)
	r.refused(wait(), uverbs.ErrBusy, "another goroutine")
	r.refused(cq.WaitEvent(r.ctx), uverbs.ErrBusy, "another goroutine")
	cq.Wake()
	r.ok(<-first)
}

// Each end's wait can end only if it lets the other end run.
func oneProcessor(r *rig) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const rounds = 50
	for _, polling := range pollings {
		config := func() uverbs.QPConfig {
			return uverbs.QPConfig{SendCQ: must.Value(r.device.CreateCQ(uverbs.CQConfig{Polling: polling}))}
		}
		a, b := r.connect(r.newEnd(config()), r.newEnd(config()))
		var both sync.WaitGroup
		for _, e := range []*end{a, b} {
			r.ok(errorOf(e.qp.PostRecv(make([]uverbs.RecvWR, rounds+1))))
		}
		a.send(uverbs.SendWR{})
		for _, e := range []*end{a, b} {
			both.Go(func() {
				for range rounds {
					_, err := e.cq.Wait(r.ctx, make([]uverbs.Completion, 1))
					if err = errors.Join(err, errorOf(e.qp.PostSend([]uverbs.SendWR{{}}))); err != nil {
						r.Error(err)
						return
					}
				}
			})
		}
		both.Wait()
	}
}
