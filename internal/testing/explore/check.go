package explore

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

// canary fills a buffer once it is the caller's again. A late write changes it,
// and a late read hands the handler wrong bytes.
const canary = 0xc5

var canaries = bytes.Repeat([]byte{canary}, 2*largestPart)

// ended checks a call at the moment that it comes back.
func (w *world) ended(c *call) {
	if c.ends.Add(1) > 1 {
		w.Fail("call %d ended twice", c.id)
	}
	for _, b := range c.buffers {
		if w.kernel.Exposed(b.bytes) {
			w.Fail("call %d came back with a live key to its buffer", c.id)
		}
	}
	switch {
	case c.Err != nil:
		w.Tell("call failed", c.id, c.Err)
	case c.results.matches(&c.Results):
		w.Tell("call succeeded", c.id)
	default:
		w.Fail("call %d succeeded with wrong bytes", c.id)
	}
	for _, b := range c.buffers {
		copy(b.bytes, canaries)
	}
}

// returned checks that a client's call ended in time, and failed only with a reason.
func (w *world) returned(j *job, c *call) {
	w.ended(c)
	// Connections that are still draining may hold the room that a call needs.
	crowded := errors.Is(c.Err, uverbs.ErrLockedMemory) && w.kernel.Usage().QPs > 2*len(w.clients)
	w.mu.Lock()
	defer w.mu.Unlock()
	givenUp := !j.givenUp.IsZero() && !time.Now().Before(j.givenUp)
	switch late := time.Since(j.givenUp); {
	case givenUp && late > w.cancelLimit(j):
		w.Fail("call %d came back %v after its context ended", c.id, late)
	case c.Err == nil || givenUp || crowded || j.client.closed || w.has(failedSyscalls) || w.failCall > 0:
	case c.cramped && errors.Is(c.Err, rpcrdma.ErrChunk):
	case w.independent():
		w.Fail("call %d failed, and nothing had gone wrong: %v", c.id, c.Err)
	case c.Idempotent:
		w.Fail("call %d failed, and could have been sent again: %v", c.id, c.Err)
	}
}

// cancelLimit is how long after its context's end a call may come back.
func (w *world) cancelLimit(j *job) time.Duration {
	switch {
	case w.foreign:
		return prompt
	case w.smooth():
		return roundTrip
	}
	// The grace begins again with each reply.
	return prompt + min(max(w.faults.lastArrival().Sub(j.givenUp), 0), longestGrace-cancelGrace)
}

// checkContext makes sure that a handler's context ends with its caller's, and no sooner.
func (w *world) checkContext(ctx context.Context, c *call) {
	w.mu.Lock()
	defer w.mu.Unlock()
	j := c.job
	if j == nil || !w.smooth() || j.client.closed {
		return
	}
	ended := ctx.Err() != nil
	switch givenUp := !j.givenUp.IsZero() && !time.Now().Before(j.givenUp); {
	case ended && givenUp:
		w.Tell("handler cancelled", c.id)
	case ended:
		w.Fail("nobody cancelled call %d, and its handler's context ended: %v", c.id, context.Cause(ctx))
	case givenUp && time.Since(j.givenUp) > roundTrip:
		w.Fail("call %d was cancelled %v ago, and its handler's context has not ended", c.id, time.Since(j.givenUp))
	}
}

// checkReconnects makes sure that no cancellation has cost a connection to a Verbena server.
func (w *world) checkReconnects() {
	if !w.smooth() || w.has(shutdowns) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, c := range w.dialled {
		if n := c.Stats().Reconnects; n > 0 {
			w.Fail("a client reconnected %d times, and nothing had gone wrong", n)
		}
	}
}

func bounds(b []byte) (start, end uintptr) {
	start = uintptr(unsafe.Pointer(unsafe.SliceData(b)))
	return start, start + uintptr(len(b))
}

// checkExposures makes sure that a key to a caller's buffer opens only that, with only the right that it needs.
func (w *world) checkExposures() {
	exposures := w.kernel.Exposures()
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, e := range exposures {
		from, to := bounds(e.Memory)
		for _, c := range w.calls {
			for _, b := range c.buffers {
				if start, end := bounds(b.bytes); start < to && from < end && start != end &&
					(from < start || to > end || e.Atomic || e.Write != b.writable || e.Read == b.writable || c.ends.Load() > 0) {
					w.Fail("key %#x opens too much around a buffer of call %d", e.Key, c.id)
				}
			}
		}
	}
}

func (w *world) checkViolations() {
	for _, v := range w.kernel.Violations() {
		// A key that was taken back by force may still be in the server's hands,
		// or in a bind that a stalled send queue has not reached.
		deadKey := v.Rule == connectx.RemoteProtection || v.Rule == connectx.BadInvalidation || v.Rule == connectx.BadBind
		if deadKey && !w.smooth() && w.graceHasEnded() {
			w.Tell("dead key used", v)
		} else {
			w.Fail("%v", v)
		}
	}
}

// graceHasEnded tells whether any job was given up for long enough to lose its keys.
func (w *world) graceHasEnded() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(w.jobs, func(j *job) bool { return !j.givenUp.IsZero() && time.Since(j.givenUp) >= cancelGrace })
}

// checkLeftovers looks for leaks while the device is open, since closing it frees them.
func (w *world) checkLeftovers() {
	w.awaitHandlers()
	w.sleep(prompt)
	if server := w.currentServer(); server != nil && w.handlers.Load() == 0 {
		if s := server.Stats(); s.InFlight > 0 || s.Handlers > 0 || s.Buffered > 0 {
			w.Fail("an idle server counts %d calls, %d handlers and %d bytes", s.InFlight, s.Handlers, s.Buffered)
		}
	}
	connections := 0
	for _, id := range w.kernel.Connections() {
		if !id.Listening {
			connections++
		}
	}
	// Each client has a domain, and the server one.
	if u := w.kernel.Usage(); u.QPs > connections || u.CQs > u.QPs || u.PDs > min(u.QPs, len(w.clients)+1) {
		w.Fail("%d connections are left, and hold %v", connections, u)
	}
}

// audit runs when all is closed.
func (w *world) audit() {
	for _, j := range w.jobs {
		for _, c := range j.calls {
			if c.ends.Load() == 0 {
				w.Fail("call %d never ended", c.id)
			}
		}
	}
	for _, c := range w.calls {
		if c.ends.Load() > 0 {
			w.auditCall(c)
		}
	}
	if n := w.deferred.Load(); n > 0 {
		w.Fail("%d functions given to Defer were never called", n)
	}
	if pinned := w.kernel.Ledger().Pinned(); pinned != 0 {
		w.Fail("the ledger still shows %d pinned bytes", pinned)
	}
	if err := w.kernel.Close(); err != nil {
		w.Fail("%v", err)
	}
}

func (w *world) auditCall(c *call) {
	switch runs := c.runs.Load(); {
	case runs > 1 && !c.Idempotent:
		w.Fail("call %d is not idempotent, and ran %d times", c.id, runs)
	case runs == 0 && c.Err == nil:
		w.Fail("call %d succeeded, and never ran", c.id)
	case runs > 0 && c.Err != nil && !errors.Is(c.Err, oncrpc.ErrOutcomeUnknown):
		w.Fail("call %d ran, and its error says that it did not: %v", c.id, c.Err)
	}
	for _, b := range c.buffers {
		if !bytes.HasPrefix(canaries, b.bytes) {
			w.Fail("a buffer of call %d changed after it came back", c.id)
		}
	}
}
