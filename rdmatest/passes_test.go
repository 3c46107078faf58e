//go:build linux

package rdmatest_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
)

const fixture = "./testdata/fixture"

func TestThreePassesReadAsOneRun(t *testing.T) {
	stage.NeedGuest(t)
	t.Setenv("FIXTURE_CARD", "1")
	profile := filepath.Join(t.TempDir(), "cover.out")
	output, err := exec.CommandContext(t.Context(), "go", "test", "-json", "-count=2", "-run=Plain|Both//this one|Seed",
		"-coverprofile="+profile, fixture).Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	actions, text := map[string]string{}, ""
	for line := range strings.Lines(string(output)) {
		var event struct{ Action, Test, Output string }
		must.OK(t, json.Unmarshal([]byte(line), &event))
		if text += event.Output; event.Action != "output" {
			actions[event.Test] += event.Action + " "
		}
	}
	const stayed, moved = "run pass run pass ", "run pause run pause cont pass cont pass "
	const movedTwice = "run pause run pause cont pause cont pause cont pass cont pass "
	want := map[string]string{
		"": "start pass ", "TestGoodPlain": stayed,
		"TestGoodBoth": movedTwice, "TestGoodBoth/sim": stayed, "TestGoodBoth/sim/this_one": stayed,
		"TestGoodBoth/rxe": moved, "TestGoodBoth/rxe/this_one": stayed,
		"TestGoodBoth/mlx5": moved, "TestGoodBoth/mlx5/this_one": stayed,
		"FuzzGoodSeed": moved, "FuzzGoodSeed/seed#0": moved,
	}
	if !reflect.DeepEqual(actions, want) {
		t.Errorf("got %q\nwant %q", actions, want)
	}
	if !strings.Contains(text, "\nPASS\ncoverage: 100.0% ") || strings.Count(text, "\nPASS\n") != 1 {
		t.Errorf("want one verdict, with the coverage of all passes:\n%s", text)
	}
	if blocks, err := os.ReadFile(profile); err != nil || strings.Count(string(blocks), " 1\n") != 3 {
		t.Errorf("error %v, profile:\n%s", err, blocks)
	}
}

func TestOutcomes(t *testing.T) {
	stage.NeedGuest(t)
	binary := filepath.Join(t.TempDir(), "fixture.test")
	if output, err := exec.CommandContext(t.Context(), "go", "test", "-c", "-o", binary, fixture).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for _, c := range []struct {
		name, args, env string
		status          int
		want            []string
	}{
		{"testdata and benchmarks", "-test.run=Data -test.bench=. -test.benchtime=1x", "", 0, []string{"BenchmarkBoth/sim", "BenchmarkBoth/rxe", "PASS\n"}},
		{"host fails", "-test.run=FailsOnHost -test.v", "", 1, []string{
			"--- FAIL: TestFailsOnHost (", "    --- FAIL: TestFailsOnHost/sim", "    --- PASS: TestFailsOnHost/rxe", "\nFAIL\n",
		}},
		{"guest fails", "-test.run=FailsInGuest|FailsUnprivileged", "", 1, []string{"failed in the guest", "failed as 65534", "\nFAIL\n"}},
		{"card fails", "-test.run=FailsOnTheCard -test.v", "FIXTURE_CARD=1", 1, []string{
			"failed on the card", "--- FAIL: TestFailsOnTheCard (", "PASS: TestFailsOnTheCard/sim", "PASS: TestFailsOnTheCard/rxe", "FAIL: TestFailsOnTheCard/mlx5", "\nFAIL\n",
		}},
		{"card not asked for", "-test.run=FailsOnTheCard", "", 0, []string{"PASS\n"}},
		{"card left out", "-test.run=FailsOnTheCard -test.v", "FIXTURE_CARD=1 VERBENA_DEVICE=Guest:RXE", 0, []string{"--- SKIP: TestFailsOnTheCard/mlx5"}},
		{"bad card", "-test.run=FailsOnTheCard", "FIXTURE_CARD=1 VERBENA_DEVICE=guest:mlx5 VERBENA_CARD=big CI=", 1, []string{"give vf or pf"}},
		{"two guests", "-test.run=TwoGuests", "", 1, []string{"call MLX5 before"}},
		{"never reached", "-test.run=Renamed", "", 1, []string{"never reached TestRenamed/"}},
		{"timeout", "-test.run=Hangs -test.v -test.timeout=2s", "", 2, []string{"test timed out", "--- FAIL: TestHangs"}},
		{"kernel warns", "-test.run=KernelWarns", "", 1, []string{"kernel reported a fault", "\nFAIL\n"}},
		{"kernel panics", "-test.run=KernelPanics -test.v", "", 1, []string{"Kernel panic", "--- FAIL: TestKernelPanics"}},
		{"left out", "-test.run=FailsInGuest -test.v", "VERBENA_DEVICE=None", 0, []string{"--- SKIP: TestFailsInGuest"}},
		{"no kernel", "-test.run=Data -test.v", "VERBENA_KERNEL=2.4 CI=", 0, []string{"sudo apt-get update", "--- SKIP"}},
		{"no QEMU", "-test.run=Data -test.v", "PATH= CI=", 0, []string{"sudo apt-get install qemu-system-x86", "--- SKIP"}},
		{"no QEMU under CI", "-test.run=Data", "PATH= CI=true", 1, []string{"sudo apt-get install qemu-system-x86"}},
		{"bad kernel", "-test.run=Data", "VERBENA_KERNEL=/missing CI=", 1, []string{"vmlinuz-RELEASE"}},
		{"bad memory", "-test.run=Data", "VERBENA_MEMORY=2 CI=", 1, []string{"such as"}},
		{"missing device", "-test.run=Data", "VERBENA_DEVICE=missing0", 1, []string{"VERBENA_DEVICE=missing0"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			cmd := exec.CommandContext(t.Context(), binary, strings.Fields(c.args)...)
			cmd.Dir, cmd.Env = fixture, append(os.Environ(), strings.Fields(c.env)...)
			output, err := cmd.CombinedOutput()
			if cmd.ProcessState.ExitCode() != c.status {
				t.Errorf("ended with %v, want status %d", err, c.status)
			}
			rest := string(output)
			for _, want := range c.want {
				var found bool
				if _, rest, found = strings.Cut(rest, want); !found {
					t.Fatalf("%q is missing or out of order in %q", want, output)
				}
			}
		})
	}
	if os.Remove(fixture+"/testdata/scribble") == nil {
		t.Error("a file that the guest wrote reached the host")
	}
}
