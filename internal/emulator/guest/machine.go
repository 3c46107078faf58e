// Package guest runs a program in a throw-away QEMU guest that has Linux's
// Soft-RoCE device or the software card, and no way to a network. The guest
// sees the host's files under a scratch overlay. Prepare and Run are for the
// host; Setup and the rest are for the program inside.
package guest

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"github.com/verbena-rdma/verbena/internal/emulator/card"
	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
)

// ErrUnavailable means that this host lacks something that a guest needs. The
// error that wraps it gives the cure.
var ErrUnavailable = errors.New("no guest")

// The environment variables that shape the guest.
const (
	KernelSetting = "VERBENA_KERNEL"
	CPUsSetting   = "VERBENA_CPUS"
	MemorySetting = "VERBENA_MEMORY"
	CardSetting   = "VERBENA_CARD"
)

// Device is the kind of a guest's RDMA device, by the name of its driver.
type Device string

const (
	RXE  Device = "rxe"
	MLX5 Device = "mlx5" // on the software card
)

// Config shapes a guest.
type Config struct {
	Device Device
	Card   string // the shape of the software card
	Kernel string // a series of Debian's, or the path of an image
	CPUs   string
	Memory string
	NFS    bool // whether the job will start the kernel's NFS server
	// Excused is passed on to each Job.
	Excused string
}

// Settings returns the Config that the environment asks for.
func Settings() Config {
	setting := func(name, otherwise string) string { return cmp.Or(strings.TrimSpace(os.Getenv(name)), otherwise) }
	return Config{
		Device: RXE, Card: setting(CardSetting, "vf"),
		Kernel: setting(KernelSetting, "6.12"), CPUs: setting(CPUsSetting, "2"), Memory: setting(MemorySetting, "2G"),
	}
}

var memorySize = regexp.MustCompile(`^([1-9]\d*) ?([MG])(?:I?B)?$`)

// hardware returns QEMU's arguments for the processors and the memory.
func (c Config) hardware() ([]string, error) {
	if n, err := strconv.Atoi(c.CPUs); err != nil || n < 1 || n > 255 {
		return nil, fmt.Errorf("the guest cannot have %q processors; give a number from 1 to 255", c.CPUs)
	}
	size := memorySize.FindStringSubmatch(strings.ToUpper(c.Memory))
	if size == nil {
		return nil, fmt.Errorf("the guest cannot have %q of memory; give a size such as 1536M or 4G", c.Memory)
	}
	args := []string{"-smp", c.CPUs, "-m", size[1] + size[2]}
	switch {
	case c.Device == MLX5:
		// QEMU drops a processor's access to the card while another's waits for
		// its answer, so one thread runs them all. The card maps their memory.
		return append(args, "-accel", "tcg,thread=single", "-cpu", "Westmere",
			"-object", "memory-backend-memfd,id=ram,share=on,size="+size[1]+size[2], "-machine", "memory-backend=ram"), nil
	case c.Device != RXE:
		return nil, fmt.Errorf("the guest cannot have the device %q; give %s or %s", c.Device, RXE, MLX5)
	case c.usesKVM():
		return append(args, "-accel", "kvm", "-cpu", "host"), nil
	}
	return append(args, "-accel", "tcg,thread=multi", "-cpu", "Westmere"), nil
}

func (c Config) usesKVM() bool { return c.Device == RXE && haveKVM() }

// haveKVM also asks the processor, since inside some virtual machines /dev/kvm
// opens and then runs nothing.
func haveKVM() bool {
	info, _ := os.ReadFile("/proc/cpuinfo")
	if !regexp.MustCompile(`\b(vmx|svm)\b`).Match(info) {
		return false
	}
	kvm, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	return err == nil && kvm.Close() == nil
}

// Machine is a guest that is ready to run. It is safe for concurrent use, and
// each Run has a guest of its own.
type Machine struct {
	kernel   kernel
	hardware []string
	device   Device
	card     card.Config
	dir      string // holds the initrd and, under emulation, the snapshot
}

const (
	qemu         = "qemu-system-x86_64"
	initrdFile   = "initrd"
	snapshotFile = "snapshot"
	consoleFile  = "console"
	// An oops ends the guest. The rest spares an emulated processor needless
	// work, and false alarms when the host is busy.
	kernelArgs = "console=ttyS0 quiet oops=panic panic=-1 mitigations=off tsc=reliable no_timer_check " +
		"nowatchdog rcupdate.rcu_cpu_stall_suppress=1 cryptomgr.notests init_on_alloc=0"
)

// Prepare finds or makes all that a guest needs. The first call for a kernel
// fetches it and boots it, and says so to progress; later ones take no time.
func Prepare(ctx context.Context, config Config, progress io.Writer) (*Machine, error) {
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		return nil, fmt.Errorf("%w: it needs a linux/amd64 host", ErrUnavailable)
	}
	hardware, err := config.hardware()
	if err != nil {
		return nil, err
	}
	shape, err := parseCard(config.Card)
	if err != nil {
		return nil, err
	}
	programs := []string{qemu, "modprobe"}
	if config.NFS {
		programs = append(programs, nfsPrograms...)
	}
	if err := need(programs...); err != nil {
		return nil, err
	}
	k, err := findKernel(ctx, config.Kernel, progress)
	if err != nil {
		return nil, err
	}
	m := &Machine{kernel: k, hardware: hardware, device: config.Device, card: shape}
	m.dir, err = cached(ctx, "guest-"+m.fingerprint(), func(dir string) error {
		first := *m
		first.dir = dir
		if err := writeInitrd(ctx, k, m.device, filepath.Join(dir, initrdFile)); err != nil || config.usesKVM() {
			return err
		}
		_, _ = fmt.Fprintf(progress, "booting Linux %s for the guest's snapshot, once\n", k.release)
		return first.snapshot(ctx)
	})
	return m, err
}

// fingerprint covers all that a snapshot depends on.
func (m *Machine) fingerprint() string {
	hash := sha256.New()
	_, _ = fmt.Fprintln(hash, m.args(""), neededModules, usefulModules, string(sourceOfInit()))
	emulator, _ := lookPath(qemu)
	for _, file := range []string{emulator, m.kernel.image, filepath.Join(m.kernel.modules(), m.kernel.release, "modules.dep")} {
		if info, err := os.Stat(file); err == nil {
			_, _ = fmt.Fprintln(hash, info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%s-%x", m.kernel.release, hash.Sum(nil)[:6])
}

// args is QEMU's command line. Its standard input and output lead to init.
func (m *Machine) args(shared string) []string {
	share := func(path, tag string) string {
		return "local,security_model=none,multidevs=remap,mount_tag=" + tag + ",path=" + strings.ReplaceAll(path, ",", ",,")
	}
	return append([]string{
		"-nodefaults", "-no-user-config", "-display", "none", "-nic", "none", "-no-reboot",
		"-kernel", m.kernel.image, "-initrd", filepath.Join(m.dir, initrdFile), "-append", kernelArgs,
		"-serial", "file:" + consoleFile,
		"-chardev", "stdio,id=init,signal=off", "-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=init",
		"-virtfs", share("/", protocol.RootTag) + ",readonly=on",
		"-virtfs", share(shared, protocol.SharedTag),
	}, m.hardware...)
}
