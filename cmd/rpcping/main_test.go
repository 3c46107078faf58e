//go:build linux

package main

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithNFS(), rdmatest.WithMLX5()) }

// usualLimit is what an ordinary user may lock.
const usualLimit = 8 << 20

// rpcping returns a command for the real binary. Spaces separate its arguments.
func rpcping(t *testing.T, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), rdmatest.Build(t, "."), strings.Fields(strings.Join(args, " "))...)
}

// asUser is rpcping for a user who is not root, and has the usual limit.
func asUser(t *testing.T, args ...string) *exec.Cmd {
	cmd := rpcping(t, args...)
	return rdmatest.Command(t, usualLimit, cmd.Path, cmd.Args[1:]...)
}

// finish runs cmd, and wants an exit status.
func finish(t *testing.T, cmd *exec.Cmd, status int) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &errs
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != status {
		t.Fatalf("%v: %v; want status %d\n%.2000s%.2000s", cmd.Args[1:], err, status, &errs, &out)
	}
	return out.String(), errs.String()
}

func wantPhrases(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("%q is missing from:\n%.2000s", phrase, text)
		}
	}
}

func succeeds(t *testing.T, cmd *exec.Cmd, phrases ...string) string {
	t.Helper()
	stdout, _ := finish(t, cmd, 0)
	wantPhrases(t, stdout, phrases...)
	return stdout
}

// fails wants cmd to end with status and one line that holds the phrases.
func fails(t *testing.T, cmd *exec.Cmd, status int, phrases ...string) (stdout string) {
	t.Helper()
	stdout, stderr := finish(t, cmd, status)
	if !strings.HasPrefix(stderr, "rpcping: ") || strings.Count(stderr, "\n") != 1 {
		t.Errorf("%v did not fail with one line:\n%s", cmd.Args[1:], stderr)
	}
	wantPhrases(t, stderr, phrases...)
	return stdout
}

// outcome is declared apart from report, so that a renamed key fails a test.
type outcome struct {
	Device, Register, Error string
	Simulated, Interrupted  bool
	Version, Size           int
	Calls, Errors           int
	P50                     float64 `json:"p50_us"`
	P99                     float64 `json:"p99_us"`
	CallsPerSecond          float64 `json:"calls_per_s"`
	MBPerSecond             float64 `json:"mb_per_s"`
	Sweep                   []outcome
}

func parse(t *testing.T, stdout string) (o outcome) {
	t.Helper()
	must.OK(t, json.Unmarshal([]byte(stdout), &o))
	return o
}

// measures wants cmd to make so many calls, with no error.
func measures(t *testing.T, cmd *exec.Cmd, calls int) outcome {
	t.Helper()
	cmd.Args = append(cmd.Args, "--json", "--timeout=1m")
	stdout := succeeds(t, cmd, `"device":`, `"simulated":`, `"errors":0`)
	o := parse(t, stdout)
	if o.Calls != calls || o.P50 <= 0 || o.P99 < o.P50 || o.CallsPerSecond <= 0 {
		t.Errorf("%v printed %.1000s; want %d calls", cmd.Args[1:], stdout, calls)
	}
	return o
}

// startServer runs `rpcping serve` until the test ends, and returns its address.
func startServer(t *testing.T, cmd *exec.Cmd, transports string) string {
	t.Helper()
	if cmd.Stderr == nil {
		cmd.Stderr = t.Output()
	}
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	stdout, err := cmd.StdoutPipe()
	must.OK(t, err)
	must.OK(t, cmd.Start())
	t.Cleanup(func() {
		if err := cmd.Wait(); !cmd.ProcessState.Success() {
			t.Errorf("the server ended with %v", err)
		}
	})
	line, err := bufio.NewReader(stdout).ReadString('\n')
	address, ok := strings.CutSuffix(strings.TrimPrefix(line, "listening on "), " over "+transports+"\n")
	if !ok {
		t.Fatalf("the server said %q, %v", line, err)
	}
	return address
}
