// Package oracle checks the mlx5 provider and the simulated adapter against
// the system's unmodified libmlx5.
package oracle

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/oracle"
	"github.com/verbena-rdma/verbena/tests/internal/libmlx5"
	"github.com/verbena-rdma/verbena/uverbs"
)

var (
	update  = flag.Bool("update", false, "record libmlx5's digests anew")
	current = flag.Bool("current", false, "libmlx5 is of rdma-core 48 or later, so compare the order of an SRQ's entries too")
)

const recordingPath = "../../internal/testing/oracle/libmlx5.digests"

func TestProviderMatchesLibmlx5(t *testing.T) {
	var recording strings.Builder
	seen, steps := map[oracle.Case]int{}, 0
	for _, scenario := range oracle.Scenarios {
		if testing.Short() {
			scenario.Steps, scenario.WrapBits = 2000, 0
		}
		t.Run(scenario.Name, func(t *testing.T) {
			for met, count := range walkBoth(t, &scenario, &recording) {
				seen[met] += count
			}
			steps += scenario.Steps
		})
	}
	if t.Failed() || testing.Short() || strings.Contains(flag.Lookup("test.run").Value.String(), "/") {
		return
	}
	t.Logf("no difference in %d steps", steps)
	for _, want := range requiredCases() {
		if seen[want] == 0 {
			t.Errorf("no step met %+v", want)
		}
	}
	if *update {
		must.OK(t, os.WriteFile(recordingPath, []byte(recording.String()), 0o600))
	} else if diff := cmp.Diff(oracle.Recording, recording.String()); diff != "" {
		t.Errorf("the recording is not of these scenarios; run with -update:\n%s", diff)
	}
}

func requiredCases() (cases []oracle.Case) {
	for _, what := range []oracle.What{
		oracle.Refused, oracle.Failed, oracle.OutOfOrder, oracle.Reset, oracle.Replaced,
		oracle.SendWrap, oracle.RecvWrap, oracle.SharedWrap, oracle.CQWrap,
	} {
		cases = append(cases, oracle.Case{What: what})
	}
	for _, transport := range []uverbs.QPType{uverbs.RC, uverbs.UC, uverbs.UD} {
		cases = append(cases, oracle.Case{What: oracle.Straddled, Type: transport})
		for op := range uverbs.OpRecv {
			if provider.Transport(transport).Opcodes()>>op&1 != 0 {
				cases = append(cases, oracle.Case{What: oracle.Posted, Type: transport, Op: op})
			}
		}
	}
	return cases
}

func walkBoth(t *testing.T, scenario *oracle.Scenario, recording *strings.Builder) map[oracle.Case]int {
	keep := func(walk *oracle.Walk, err error) *oracle.Walk {
		must.OK(t, err)
		t.Cleanup(func() { must.OK(t, walk.Close()) })
		return walk
	}
	theirs, ours := keep(oracle.Start(scenario, libmlx5.Open)), keep(oracle.Start(scenario, oracle.OpenVerbena))
	for {
		if diff := difference(theirs.Views, ours.Views); diff != "" {
			t.Fatalf("%s at step %d (%s), in %s", differenceMark, theirs.Steps, theirs.Action, diff)
		}
		if *current && !slices.Equal(theirs.SharedOrder, ours.SharedOrder) {
			t.Fatalf("%s at step %d: the SRQ's entries are %v and %v", differenceMark, theirs.Steps, theirs.SharedOrder, ours.SharedOrder)
		}
		if line, ok := theirs.Checkpoint(); ok {
			recording.WriteString(line)
		}
		if theirs.Steps == scenario.Steps {
			return theirs.Seen
		}
		if err := theirs.Step(); err != nil {
			t.Fatal("libmlx5:", err)
		}
		if err := ours.Step(); err != nil {
			t.Fatal("Verbena:", err)
		}
	}
}

const differenceMark = "the libraries differ"

func difference(theirs, ours []oracle.View) string {
	if len(theirs) != len(ours) {
		return "the steps that they took"
	}
	for i, view := range theirs {
		if !bytes.Equal(view.Bytes, ours[i].Bytes) {
			return fmt.Sprintf("the %s (-libmlx5 +Verbena):\n%s", view.Name, cmp.Diff(view.Bytes, ours[i].Bytes))
		}
	}
	return ""
}
