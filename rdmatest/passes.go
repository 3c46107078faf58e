package rdmatest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

// guestKinds are the guests, in the order of their passes.
var guestKinds = []guest.Device{guest.RXE, guest.MLX5}

// prepareGuest is called by the first test that needs each guest, so a run with
// no such test needs no QEMU.
var prepareGuest = map[guest.Device]func() (*guest.Machine, error){guest.RXE: preparing(guest.RXE), guest.MLX5: preparing(guest.MLX5)}

func preparing(kind guest.Device) func() (*guest.Machine, error) {
	return sync.OnceValues(func() (*guest.Machine, error) {
		config := guest.Settings()
		config.Device, config.NFS = kind, process.nfs
		return guest.Prepare(context.Background(), config, os.Stderr)
	})
}

// runPasses runs the binary on the host, and then in each guest for the tests
// that asked for it.
func runPasses(ctx context.Context, executable string) (int, error) {
	begin := time.Now()
	ctx, signals, stop := guest.Interruptible(ctx)
	defer stop()
	out := newMerger(os.Stdout, flagValue("v"))
	status, err := hostPass(ctx, executable, out, signals)
	finished := out.endPass()
	for _, kind := range guestKinds {
		if err != nil || len(out.wanted[kind]) == 0 {
			continue
		}
		if !finished || status != 0 && flagValue("failfast") == "true" {
			status = max(status, 1)
			break
		}
		out.beginGuest(kind)
		guestStatus, err := guestPass(ctx, kind, out, signals, time.Since(begin))
		finished = out.endPass()
		if missed := out.unclaimed(); err == nil && guestStatus == 0 && len(missed) > 0 {
			err = fmt.Errorf("the guest never reached %s; a test must have the same name on each run", strings.Join(missed, ", "))
		}
		if err != nil {
			out.print("rdmatest: " + err.Error() + "\n")
			guestStatus = 1
		}
		status = max(status, guestStatus)
	}
	out.abandon()
	out.finish(status == 0)
	return status, err
}

func hostPass(ctx context.Context, executable string, out *merger, signals <-chan os.Signal) (int, error) {
	cmd := exec.CommandContext(ctx, executable, os.Args[1:]...)
	cmd.Env = append(os.Environ(), passVariable+"="+process.shared)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, out, out
	cmd.WaitDelay = 5 * time.Second // for the output of children that outlive it
	if err := cmd.Start(); err != nil {
		return 1, err
	}
	done := make(chan struct{})
	defer close(done)
	go func() {
		select {
		case signal := <-signals:
			_ = cmd.Process.Signal(signal)
		case <-done:
		}
	}()
	err := cmd.Wait()
	if status := cmd.ProcessState.ExitCode(); status >= 0 {
		return status, nil
	}
	return 1, err
}

// flagsFile holds the flags that differ in the guest. The list of tests can be
// longer than a command line.
const flagsFile = "flags.json"

// hangGrace is how long after its timeout a guest may take to print its stacks.
const hangGrace = 30 * time.Second

func guestPass(ctx context.Context, kind guest.Device, out *merger, signals <-chan os.Signal, spent time.Duration) (int, error) {
	machine, err := prepareGuest[kind]()
	if err != nil {
		return 0, err
	}
	var tests, benchmarks []string
	for name := range out.wanted[kind] {
		if isBenchmark(name) {
			benchmarks = append(benchmarks, name)
		} else {
			tests = append(tests, name)
		}
	}
	flags := map[string]string{"run": selecting(tests, flagValue("run")), "bench": ""}
	if len(benchmarks) > 0 {
		flags["bench"] = selecting(benchmarks, flagValue("bench"))
	}
	if timeout, _ := time.ParseDuration(flagValue("timeout")); timeout > 0 {
		left := max(timeout-spent, time.Second).Round(time.Second)
		flags["timeout"] = left.String()
		// The testing package does not time benchmarks.
		if len(benchmarks) == 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeoutCause(ctx, left+hangGrace, errors.New("the guest hung past the test's timeout"))
			defer cancel()
		}
	}
	collect, err := redirectOutputs(flags, kind)
	if err != nil {
		return 0, err
	}
	encoded, err := json.Marshal(flags)
	if err == nil {
		err = os.WriteFile(filepath.Join(process.shared, flagsFile), encoded, 0o644)
	}
	if err != nil {
		return 0, err
	}
	status, err := machine.Run(ctx, guest.Job{
		Args: os.Args[1:], Env: []string{passVariable + "=" + guest.Shared},
		Shared: process.shared, Stdout: out, Stderr: out, Signals: signals, Excused: process.excused,
	})
	return status, errors.Join(err, collect())
}

func enterGuest() error {
	encoded, err := os.ReadFile(filepath.Join(guest.Shared, flagsFile))
	if err != nil {
		return err
	}
	var flags map[string]string
	if err := json.Unmarshal(encoded, &flags); err != nil {
		return err
	}
	for name, value := range flags {
		if err := flag.Set("test."+name, value); err != nil {
			return err
		}
	}
	// One stream keeps the two in order, as it does under go test.
	os.Stderr = os.Stdout
	return guest.Setup(context.Background(), process.nfs)
}

// outputs says what becomes of each file that the guest's pass writes.
var outputs = map[string]func(path string, kind guest.Device, data []byte) error{
	// A guest starts from the counters of the passes before it, so its profile has all.
	"coverprofile": func(path string, _ guest.Device, data []byte) error { return os.WriteFile(path, data, 0o644) },
	"testlogfile":  appendLog,
	"cpuprofile":   beside, "memprofile": beside, "blockprofile": beside, "mutexprofile": beside, "trace": beside,
}

var suffixes = map[guest.Device]string{guest.RXE: ".guest", guest.MLX5: ".mlx5"}

func beside(path string, kind guest.Device, data []byte) error {
	return os.WriteFile(path+suffixes[kind], data, 0o644)
}

// appendLog lets go test's cache know of the files that the guest's tests read.
func appendLog(path string, _ guest.Device, data []byte) error {
	log, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	_, entries, _ := bytes.Cut(data, []byte("\n"))
	return os.WriteFile(path, append(log, entries...), 0o644)
}

// redirectOutputs points the guest's output flags at the shared folder, and
// returns the function that brings the files back.
func redirectOutputs(flags map[string]string, kind guest.Device) (collect func() error, err error) {
	const counters = "gocoverdir"
	flags["outputdir"] = ""
	for name := range outputs {
		if flagValue(name) != "" {
			flags[name] = guest.Shared + "/" + name
		}
	}
	hostCounters, sharedCounters := flagValue(counters), filepath.Join(process.shared, counters)
	if hostCounters != "" {
		flags[counters] = guest.Shared + "/" + counters
		err = copyNewFiles(hostCounters, sharedCounters)
	}
	return func() (err error) {
		for name, keep := range outputs {
			data, missing := os.ReadFile(filepath.Join(process.shared, name))
			if missing != nil {
				continue
			}
			path := flagValue(name)
			if !filepath.IsAbs(path) {
				path = filepath.Join(flagValue("outputdir"), path)
			}
			err = errors.Join(err, keep(path, kind, data), os.Remove(filepath.Join(process.shared, name)))
		}
		if hostCounters != "" {
			err = errors.Join(err, copyNewFiles(sharedCounters, hostCounters))
		}
		return err
	}, err
}

func copyNewFiles(from, to string) error {
	entries, err := os.ReadDir(from)
	err = errors.Join(err, os.MkdirAll(to, 0o755))
	for _, entry := range entries {
		target := filepath.Join(to, entry.Name())
		if _, missing := os.Stat(target); missing != nil && entry.Type().IsRegular() {
			data, readErr := os.ReadFile(filepath.Join(from, entry.Name()))
			err = errors.Join(err, readErr, os.WriteFile(target, data, 0o644))
		}
	}
	return err
}
