package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

var (
	// guestHost is the address of the guest's rxe device, and of the simulated one.
	guestHost = guest.Main.Addr.String()
	nfsd      = guestHost + ":20049"
)

// runInGuest runs this command again in a new guest, for one suite.
func (o *options) runInGuest(s *suite) error {
	config := guest.Settings()
	config.NFS, config.Device = true, s.guest
	ctx, signals, stop := guest.Interruptible(context.Background())
	defer stop()
	machine, err := guest.Prepare(ctx, config, os.Stderr)
	if err != nil {
		return err
	}
	shared, err := os.MkdirTemp("", "verbena-bench")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(shared) }()
	args := slices.Concat(os.Args[1:], []string{"-suite", "^" + s.name + "$", "-cpuprofile", ""})
	status, err := machine.Run(ctx, guest.Job{Args: args, Shared: shared, Stdout: os.Stdout, Stderr: os.Stderr, Signals: signals})
	if err != nil || status == statusNoMatch {
		return err
	}
	if status != 0 && status != statusMissed {
		return fmt.Errorf("it ended with status %d in the guest", status)
	}
	o.compared++
	o.missed = o.missed || status == statusMissed
	return nil
}

// programs are the paths in the guest of what the suites run.
var programs struct{ rpcping, nfscp, verbsperf, streamperf, baseline string }

// prepareGuest makes the device, starts nfsd, and has the host build the programs.
func prepareGuest() error {
	ctx := context.Background()
	if !guest.HasNFS() {
		if err := guest.Setup(ctx, true); err != nil {
			return err
		}
	}
	_, source, _, _ := runtime.Caller(0)
	tests := filepath.Join(source, "../..")
	for path, program := range map[*string]guest.Program{
		&programs.rpcping:    {Dir: filepath.Dir(tests), Package: "./cmd/rpcping"},
		&programs.nfscp:      {Dir: filepath.Dir(tests), Package: "./cmd/nfscp"},
		&programs.verbsperf:  {Dir: tests, Package: "./bench/verbsperf"},
		&programs.streamperf: {Dir: tests, Package: "./bench/streamperf"},
		&programs.baseline:   {Dir: tests, C: []string{"-O2", "peers/rpc-baseline.c", "-lrdmacm", "-libverbs"}},
	} {
		var err error
		if *path, err = program.Fetch(ctx); err != nil {
			return err
		}
	}
	return nil
}

func guestDevice() string {
	if guest.HasCard() {
		return guest.Card.Device
	}
	return guest.Main.Device
}
