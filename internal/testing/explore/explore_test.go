//go:build linux

package explore

import (
	"flag"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/testing/seeds"
)

const quickRun = 1000

var (
	first = flag.Uint64("first", 0, "the first seed")
	count = flag.Uint64("seeds", quickRun, "the number of seeds")
)

func TestSeeds(t *testing.T) {
	n := *count
	if testing.Short() {
		n /= 5
	}
	totals := Seeds(t, *first, n)
	if t.Failed() || totals[seeds.Run] < quickRun {
		return
	}
	// A schedule that no longer reaches these proves little.
	reached := []string{
		"call succeeded", "call failed", "dead key used", "listener lost", "event call resent", "event reconnected",
		"event remote invalidated", "event credit stall", "event memory stall", "event reply chunk", "event error sent", syscallFailed,
		"event cancel received", "event going away", "handler cancelled", "handlers at their limit",
		string(shrinkMessage), string(growMessage), "fault in " + string(cancelMessage), "fault in " + string(goingAwayMessage),
	}
	for fault := connectx.Flush; fault <= connectx.HoldCompletion; fault++ {
		reached = append(reached, "fault: "+fault.String())
	}
	for _, kind := range reached {
		if totals[kind] == 0 {
			t.Errorf("no seed had a %q", kind)
		}
	}
}

func TestEachSystemCallFailsInTurn(t *testing.T) {
	for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
		p := newPlan(1)
		p.strategy, p.troubles, p.actions, p.clients = strategy, closes|restarts, 12, 1
		for p.failCall = 1; !t.Failed(); p.failCall++ {
			totals := seeds.Totals{}
			if run(t, p).AddTo(totals); totals[syscallFailed] == 0 {
				break
			}
		}
		if t.Logf("%v: failed each of %d calls", strategy, p.failCall-1); p.failCall < 50 {
			t.Errorf("with %v, call %d was the last", strategy, p.failCall-1)
		}
	}
}
