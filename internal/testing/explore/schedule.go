package explore

import (
	"context"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

// action is one move of a schedule.
type action struct {
	weight int
	needs  trouble // zero for one that is always allowed
	do     func(*world)
}

var actions = []action{
	{20, 0, func(w *world) { w.start(1) }},
	{6, 0, func(w *world) { w.start(2 + w.random.IntN(w.largestBatch)) }},
	{40, 0, (*world).step},
	{3, 0, (*world).rush},
	{10, 0, (*world).passTime},
	{1, 0, (*world).idle},
	{6, 0, (*world).repair},

	{8, delays, (*world).delayWork},
	{2, delays, func(w *world) { w.faults.nextEvent(connectx.Hold, w.random.IntN(6)) }},
	{2, delays, func(w *world) { w.faults.nextControl(pick(w.random, connectx.Hold, connectx.HoldCompletion)) }},
	{8, duplicates, (*world).duplicateWork},
	{8, cancels, (*world).cancelJob},
	{2, closes, func(w *world) { w.closeClient(w.anyPlace()) }},
	{3, shutdowns, (*world).replaceServer},
	{2, restarts, func(w *world) { w.stopServer(w.currentServer(), pick(w.random, 0, pause(w.random, time.Second))) }},
	{5, flushes, (*world).flushWork},
	{2, flushes, (*world).breakQP},
	{2, flushes, func(w *world) {
		w.faults.nextControl(pick(w.random, connectx.Flush, connectx.FlushApplied, connectx.Fail))
	}},
	{3, losses, (*world).loseMessage},
	{1, losses, (*world).dropLink},
	{1, losses, func(w *world) { w.faults.nextEvent(connectx.Drop, w.random.IntN(6)) }},
	{3, strayEvents, (*world).strayEvent},
	{2, strayEvents, func(w *world) { w.faults.nextEvent(connectx.Duplicate, w.random.IntN(6)) }},
	{2, removals, (*world).removeDevice},
	{5, failedSyscalls, func(w *world) { w.faults.nextSyscall(1 + w.random.IntN(pick(w.random, 4, 60))) }},
}

func (w *world) act() {
	var chosen action
	total := 0
	for _, a := range actions {
		if a.needs == 0 || w.has(a.needs) {
			if total += a.weight; w.random.IntN(total) < a.weight {
				chosen = a
			}
		}
	}
	chosen.do(w)
}

func (w *world) anyPlace() int { return w.random.IntN(len(w.clients)) }

// step moves the adapter a little, letting the software answer either each step or all together.
func (w *world) step() {
	steps, together := pick(w.random, 1, 2, 4, 4*w.largestBatch/3), oneIn(w.random, 2)
	for ; steps > 0 && w.stepped; steps-- {
		qps, moved := w.kernel.QPs(), false
		for _, i := range w.random.Perm(len(qps)) {
			if moved = w.kernel.StepQP(qps[i].Num); moved {
				break
			}
		}
		if !moved {
			return
		}
		if !together {
			w.rest()
		}
	}
}

// rush lets the adapter catch up, which is also how credits get the chance to grow.
func (w *world) rush() {
	if w.stepped {
		w.kernel.Resume()
		w.rest()
		w.kernel.Pause()
	}
}

func (w *world) passTime() {
	if w.stepped && w.timely {
		w.kernel.Resume()
		defer w.kernel.Pause()
	}
	w.sleep(pause(w.random, pick(w.random, time.Millisecond, 10*time.Millisecond, 20*time.Millisecond, 300*time.Millisecond)))
}

// idle passes enough time for a client to give back its credits. If the adapter stands
// still for the second half, the next actions cross the Shrink.
func (w *world) idle() {
	if w.stepped {
		w.kernel.Resume()
		defer w.kernel.Pause()
	}
	w.sleep(pause(w.random, time.Second))
	if w.stepped && !w.timely {
		w.kernel.Pause()
	}
	w.sleep(pause(w.random, 2*time.Second))
}

// repair undoes the lasting faults, and replaces what has closed.
func (w *world) repair() {
	w.Tell("repair")
	w.kernel.RestoreDevice(deviceName)
	w.kernel.SetLink(deviceName, true)
	w.kernel.Release()
	w.rest()
	w.listen()
	for place := range w.clients {
		w.rest()
		w.dial(place)
	}
}

// heal ends all trouble, after which every call must end by itself.
func (w *world) heal() {
	w.faults.stop()
	w.rest()
	w.kernel.Resume()
	w.rest()
	w.repair()
	// A listener that was lost only shows when the late events have arrived.
	w.sleep(2*time.Second + 1)
	w.repair()
	const longest = 5 * time.Minute
	if w.has(losses) && !w.settle(10*time.Second) {
		// Nothing tells a caller that its reply is lost, so it must give up.
		for _, j := range w.runningJobs() {
			j.cancel(w)
		}
	}
	if !w.settle(longest) {
		w.Fail("%d calls, dials or closes have not ended %v after the last fault", w.busy.Load(), longest)
	}
}

// probe checks that each client works again.
func (w *world) probe() {
	// A connection may have died unnoticed, and then costs the first call.
	const tries = 3
	for place := range w.clients {
		var err error
		for try := 0; try < tries && !w.Failed(); try++ {
			w.repair()
			w.settle(time.Minute)
			if err = context.Canceled; w.ready(place) != nil {
				c := w.newCall(true)
				w.launch(w.ready(place), []*call{c}, 20*time.Second)
				if w.settle(time.Minute) {
					err = c.Err
				}
			}
			if err == nil {
				break
			}
		}
		if err != nil {
			w.Fail("client %d does not recover: %v", place, err)
		}
	}
}

func (w *world) closeAll() {
	for _, i := range w.random.Perm(len(w.clients) + 1) {
		if i == len(w.clients) {
			w.stopServer(w.currentServer(), 0)
		} else {
			w.closeClient(i)
		}
		if oneIn(w.random, 2) {
			w.rest()
		}
	}
	if !w.settle(time.Minute) {
		w.Fail("%d goroutines are still in the library after Close", w.busy.Load())
	}
	// Handlers may outlive their server.
	w.awaitHandlers()
	_, _ = w.arena.Close(), w.cache.Close()
}

func (w *world) awaitHandlers() {
	for began := time.Now(); w.handlers.Load() > 0; w.sleep(longestHandler) {
		if time.Since(began) > waitLimit {
			w.Fail("%d handlers do not end", w.handlers.Load())
			return
		}
	}
}
