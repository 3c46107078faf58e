// Package rdmatest gives tests an RDMA device on a machine that has none.
//
// One line in TestMain turns it on:
//
//	func TestMain(m *testing.M) { rdmatest.Main(m) }
//
// [Simulated] then gives a test the simulated ConnectX adapter, [Real] gives it
// Linux's Soft-RoCE driver in a throw-away QEMU guest, and [Run] does both.
// [WithMLX5] adds Linux's mlx5 driver on a software card. A test can take the
// two ConnectX adapters away, or break their connections: see [Device].
// When the test ends, its descriptors, goroutines, pinned memory and kernel
// objects must be gone. That check sees the whole process, so these tests must
// not call t.Parallel.
//
// Tests start on the host. One that asks for a real device stops there, and
// runs again from its first line in the guest, once the others have finished.
//
// These environment variables are read:
//
//	VERBENA_DEVICE  guest (the default), guest:rxe, guest:mlx5, none, host, or the name of one of the host's devices
//	VERBENA_KERNEL  6.12 (the default), 6.1, or the path of a vmlinuz
//	VERBENA_CARD    the software card: vf (the default) or pf, and no-wc for no write-combining
//	VERBENA_CPUS    the guest's processors, 2 by default
//	VERBENA_MEMORY  the guest's memory, 2G by default
//	CI              if set, a test that can have no guest fails instead of skipping
package rdmatest

import (
	"context"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

// Option is a setting of Main.
type Option func(*guest.Config)

// WithNFS starts the kernel's NFS server in the guest. See [NFS].
func WithNFS() Option { return func(c *guest.Config) { c.NFS = true } }

// WithMLX5 gives [Run] and [RunReal] one more subtest, "mlx5", on the software
// card. Those subtests run last, in a guest of their own.
func WithMLX5() Option { return func(c *guest.Config) { c.Device = guest.MLX5 } }

// The variables by which a test binary tells another run of itself its part.
const (
	passVariable   = "VERBENA_TEST_PASS"   // the shared folder, for the next process only
	parentVariable = "VERBENA_TEST_PARENT" // the executable, for all that tests start
)

// process is what Main has found out. It is constant while tests run.
var process struct {
	started bool
	nfs     bool
	mlx5    bool
	excused string
	shared  string   // holds what Build makes on the host
	report  *os.File // leads to the process that merges the two passes, if any
}

// Main runs a package's tests, and exits with their status. Code before it in
// TestMain runs on the host and again in the guest.
func Main(m *testing.M, options ...Option) {
	status, err := run(m, options)
	if err != nil {
		fmt.Fprintln(os.Stderr, "rdmatest:", err)
		status = 1
	}
	os.Exit(status)
}

func run(m *testing.M, options []Option) (int, error) {
	flag.Parse()
	var config guest.Config
	for _, option := range options {
		option(&config)
	}
	executable, err := os.Executable()
	if err != nil {
		return 0, err
	}
	process.started, process.nfs, process.shared = true, config.NFS, os.Getenv(passVariable)
	process.excused, process.mlx5 = config.Excused, config.Device == guest.MLX5
	startedByTest := os.Getenv(parentVariable) == executable
	_ = os.Unsetenv(passVariable)
	_ = os.Setenv(parentVariable, executable)

	if process.shared != "" {
		process.report = os.Stdout
		if guest.Inside() {
			if err := enterGuest(); err != nil {
				return 0, err
			}
		}
		return m.Run(), nil
	}
	if startedByTest || guest.Inside() {
		return m.Run(), nil
	}
	if process.shared, err = os.MkdirTemp("", "rdmatest"); err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(process.shared) }()
	if !choosesGuest(deviceChoice()) || flagValue("list") != "" || fuzzing() {
		return m.Run(), nil
	}
	return runPasses(context.Background(), executable)
}

func flagValue(name string) string { return flag.Lookup("test." + name).Value.String() }

func fuzzing() bool { return flagValue("fuzz") != "" || flagValue("fuzzworker") == "true" }

// The values of deviceSetting that are not a device's name.
const (
	deviceSetting = "VERBENA_DEVICE"
	inGuest       = "guest"
	noDevice      = "none"
	anyHostDevice = "host"
)

func deviceChoice() string {
	choice := strings.TrimSpace(os.Getenv(deviceSetting))
	switch word := strings.ToLower(choice); word {
	case "":
		return inGuest
	case inGuest, guestWith(guest.RXE), guestWith(guest.MLX5), noDevice, anyHostDevice:
		return word
	}
	return choice
}

// guestWith is the choice that leaves out the tests of the other guest.
func guestWith(kind guest.Device) string { return inGuest + ":" + string(kind) }

func choosesGuest(choice string) bool {
	return choice == inGuest || choice == guestWith(guest.RXE) || choice == guestWith(guest.MLX5)
}

func underCI() bool {
	value := strings.ToLower(os.Getenv("CI"))
	return value != "" && value != "0" && value != "false"
}
