package rdmatest

import (
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

// Build compiles a Go command without cgo, and returns the path of the binary,
// which every user may run. pkg is an import path, or a folder relative to the
// test's. The compiler runs on the host, also for a test in the guest, and once
// for each run of the tests.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	dir, err := os.Getwd()
	must(t, err)
	program := guest.Program{Package: pkg, Dir: dir}
	var binary string
	switch {
	case guest.Inside():
		binary, err = program.Fetch(t.Context())
	case process.shared != "":
		binary, err = program.Compile(t.Context(), process.shared)
	default:
		binary, err = program.Compile(t.Context(), t.TempDir())
	}
	must(t, err)
	return binary
}

// TempDir is t.TempDir, except that the user of Command may write to it.
func TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "rdmatest")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	if os.Geteuid() == 0 {
		must(t, os.Chmod(dir, os.ModeSticky|0o777))
	}
	return dir
}

// Nobody is the user and group that Command and Unprivileged run as when the
// test is root, as it is in the guest.
const Nobody = 65534

// Command is exec.Command for a process that is not root, and may lock only
// lockedMemory bytes. It is killed if it outlives the test. The limit is
// inherited from this process, which keeps it until the test ends or calls
// Command again, so start each command before making one with another limit.
// On the software card the command starts through prlimit instead, which Path
// and Args then show.
func Command(t testing.TB, lockedMemory int64, name string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), name, args...)
	restore, err := confine(cmd, lockedMemory)
	must(t, err)
	t.Cleanup(func() { must(t, restore()) })
	return cmd
}

const unprivilegedVariable = "VERBENA_TEST_UNPRIVILEGED"

// Unprivileged runs test on the real device, in a process such as Command
// makes. That process runs the calling test again from its first line, so make
// this the test's only statement. With [WithMLX5] it makes the subtests of
// [RunReal], unless it is called from one.
func Unprivileged(t *testing.T, lockedMemory int64, test func(t *testing.T, d *Device)) {
	t.Helper()
	if process.mlx5 && !slices.Contains(realKinds(), guest.Device(path.Base(t.Name()))) {
		RunReal(t, func(t *testing.T, d *Device) { unprivileged(t, d, lockedMemory, test) })
	} else {
		unprivileged(t, Real(t), lockedMemory, test)
	}
}

// ownExecutable works even where the user cannot enter the binary's folder.
const ownExecutable = "/proc/self/exe"

func unprivileged(t *testing.T, device *Device, lockedMemory int64, test func(t *testing.T, d *Device)) {
	t.Helper()
	if os.Getenv(unprivilegedVariable) == t.Name() {
		test(t, device)
		return
	}
	args := []string{"-test.v", "-test.run=" + selecting([]string{t.Name()}, flagValue("run")), "-test.skip=" + flagValue("skip")}
	if testing.Short() {
		args = append(args, "-test.short")
	}
	if deadline, ok := t.Deadline(); ok {
		// Ending first lets the child's stacks be shown.
		args = append(args, "-test.timeout="+(time.Until(deadline)*9/10).String())
	}
	cmd := Command(t, lockedMemory, ownExecutable, args...)
	cmd.Env = append(os.Environ(), unprivilegedVariable+"="+t.Name(), "TMPDIR="+TempDir(t))
	output, err := cmd.CombinedOutput()
	// The bar keeps tools from reading the child's results as this run's.
	shown := "as an unprivileged user:\n| " + strings.ReplaceAll(strings.TrimSpace(string(output)), "\n", "\n| ")
	switch ended := func(outcome string) bool { return strings.Contains(shown, "--- "+outcome+": "+t.Name()+" (") }; {
	case err == nil && ended("PASS"):
		t.Log(shown)
	case err == nil && ended("SKIP"):
		t.Skip(shown)
	default:
		t.Fatalf("%s\n%v", shown, err)
	}
}
