// Rxeguest runs a command as root in a throw-away guest with a real Soft-RoCE
// device, or with Linux's mlx5 driver on a software card. It changes nothing on
// the host, and needs no root there.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

const usage = `Usage: rxeguest [FLAGS] -- COMMAND [ARGUMENT...]

Runs COMMAND as root in a throw-away QEMU guest that has one RDMA device, on
192.0.2.1 and 2001:db8::1, and no way to a network. The device is rxe0 or, with
--device mlx5, a software ConnectX-5 named mlx5_0. The guest sees this machine's
files and starts in this folder; what it writes is thrown away. If COMMAND is
the folder of a Go program, it is built on the host first.

  rxeguest --nfsd -- ./cmd/rpcping 192.0.2.1
  rxeguest --device mlx5 -- sh -c 'rdma link; ibv_devinfo'

The exit status is COMMAND's, or 125 if the guest failed.

`

const (
	badUsage    = 2
	guestFailed = 125
	notFound    = 127
)

type options struct {
	guest.Config
	veth    bool
	shared  string
	timeout time.Duration
}

func main() {
	o := options{Config: guest.Settings()}
	flag.Func("device", "the guest's `device`: rxe, the default, or mlx5", func(name string) error {
		o.Device = parseDevice(name)
		return nil
	})
	flag.StringVar(&o.Card, "card", o.Card, "the `shape` of the mlx5 card: vf or pf, and no-wc for no write-combining")
	flag.BoolVar(&o.NFS, "nfsd", false, "start the kernel's NFS server on "+guest.Export+", RDMA port 20049")
	flag.BoolVar(&o.veth, "veth", false, "add rxe_a on 198.51.100.1 and rxe_b on 198.51.100.2, joined by a veth pair")
	flag.StringVar(&o.Kernel, "kernel", o.Kernel, "a `series` of Debian's, or the path of a vmlinuz")
	flag.StringVar(&o.CPUs, "cpus", o.CPUs, "the `number` of processors")
	flag.StringVar(&o.Memory, "memory", o.Memory, "the `size` of memory")
	flag.StringVar(&o.shared, "share", "", "a `folder` that keeps what the guest writes to "+guest.Shared)
	flag.DurationVar(&o.timeout, "timeout", 0, "stop the guest after this long")
	flag.Usage = func() {
		_, _ = io.WriteString(flag.CommandLine.Output(), usage)
		flag.PrintDefaults()
	}
	flag.Parse()
	if flag.NArg() == 0 {
		flag.Usage()
		os.Exit(badUsage)
	}
	run := o.onHost
	if guest.Inside() {
		run = o.inGuest
	}
	status, err := run(context.Background())
	if err != nil {
		fmt.Fprintln(os.Stderr, "rxeguest:", err)
		status = guestFailed
	}
	if errors.Is(err, exec.ErrNotFound) {
		status = notFound
	}
	os.Exit(status)
}

// parseDevice takes the name of a driver or of its device in the guest, in any case.
func parseDevice(name string) guest.Device {
	switch name = strings.ToLower(strings.TrimSpace(name)); name {
	case guest.Main.Device:
		return guest.RXE
	case guest.Card.Device:
		return guest.MLX5
	}
	return guest.Device(name)
}

func (o options) onHost(ctx context.Context) (int, error) {
	machine, err := guest.Prepare(ctx, o.Config, os.Stderr)
	if err != nil {
		return 0, err
	}
	if o.shared == "" {
		if o.shared, err = os.MkdirTemp("", "rxeguest"); err != nil {
			return 0, err
		}
		defer func() { _ = os.RemoveAll(o.shared) }()
	} else if o.shared, err = filepath.Abs(o.shared); err != nil {
		return 0, err
	}
	if err := os.MkdirAll(o.shared, 0o755); err != nil {
		return 0, err
	}
	if o.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, o.timeout, fmt.Errorf("--timeout %v has passed", o.timeout))
		defer cancel()
	}
	ctx, signals, stop := guest.Interruptible(ctx)
	defer stop()
	return machine.Run(ctx, guest.Job{Args: os.Args[1:], Shared: o.shared, Stdout: os.Stdout, Stderr: os.Stderr, Signals: signals})
}

// inGuest returns only if it cannot become the command.
func (o options) inGuest(ctx context.Context) (int, error) {
	err := guest.Setup(ctx, o.NFS)
	if err == nil && o.veth {
		err = guest.CreatePair()
	}
	if err != nil {
		return 0, err
	}
	program, err := locate(ctx, flag.Arg(0))
	if err != nil {
		return 0, err
	}
	return 0, syscall.Exec(program, flag.Args(), os.Environ())
}

func locate(ctx context.Context, command string) (string, error) {
	program, err := exec.LookPath(command)
	if info, statErr := os.Stat(command); err == nil || statErr != nil || !info.IsDir() {
		return program, err
	}
	dir, err := filepath.Abs(command)
	if err != nil {
		return "", err
	}
	return guest.Program{Package: ".", Dir: dir}.Fetch(ctx)
}
