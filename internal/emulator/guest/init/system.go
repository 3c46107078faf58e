//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
)

// Linux's numbers on amd64, which package syscall lacks.
const (
	sysFinitModule = 313
	compressedFile = 4      // MODULE_INIT_COMPRESSED_FILE
	reseedRandom   = 0x5207 // RNDRESEEDCRNG
	lockedMemory   = 8      // RLIMIT_MEMLOCK
)

func loadModules() error {
	paths, _ := filepath.Glob("/" + protocol.ModulesDir + "/*")
	for _, path := range paths {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		var flags uintptr
		if filepath.Ext(path) != ".ko" {
			flags = compressedFile
		}
		noParameters := new(byte)
		_, _, errno := syscall.Syscall(sysFinitModule, file.Fd(), uintptr(unsafe.Pointer(noParameters)), flags)
		// A module for a feature that the processor lacks answers ENODEV.
		if errno != 0 && errno != syscall.ENODEV {
			return fmt.Errorf("load %s: %w", path, errno)
		}
		if err := errors.Join(file.Close(), os.Remove(path)); err != nil {
			return err
		}
	}
	return nil
}

type mount struct{ source, target, kind, options string }

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		var flags uintptr
		if m.kind == "bind" {
			flags = syscall.MS_BIND
		}
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := syscall.Mount(m.source, m.target, m.kind, flags, m.options); err != nil {
			return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// enter makes the host's files, under a scratch overlay, the root.
func enter(job protocol.Job) error {
	const ninep = "trans=virtio,version=9p2000.L,msize=512000"
	now := syscall.NsecToTimeval(job.Now.UnixNano())
	unlimited := syscall.Rlimit{Cur: ^uint64(0), Max: ^uint64(0)}
	const files = 1 << 16
	// The steps run in order, and the first error is the one that matters.
	return errors.Join(
		syscall.Settimeofday(&now),
		reseed(job.Seed),
		syscall.Sethostname([]byte("localhost")),
		syscall.Setrlimit(lockedMemory, &unlimited),
		syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: files, Max: files}),
		mountAll(
			mount{protocol.RootTag, "/host", "9p", ninep + ",cache=loose"},
			mount{"tmpfs", "/scratch", "tmpfs", "size=90%"},
		),
		os.Mkdir("/scratch/upper", 0o755),
		os.Mkdir("/scratch/work", 0o755),
		mountAll(mount{"overlay", "/new", "overlay", "lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work"}),
		// Moving the mount lets the kernel find the host's modprobe.
		os.Chdir("/new"),
		syscall.Mount(".", "/", "", syscall.MS_MOVE, ""),
		syscall.Chroot("."),
		mountAll(
			mount{job.Modules, "/lib/modules", "bind", ""},
			mount{"proc", "/proc", "proc", ""},
			mount{"sysfs", "/sys", "sysfs", ""},
			mount{"devtmpfs", "/dev", "devtmpfs", ""},
			mount{"devpts", "/dev/pts", "devpts", ""},
			mount{"tmpfs", "/dev/shm", "tmpfs", ""},
			mount{"tmpfs", "/run", "tmpfs", "mode=755"},
			mount{protocol.SharedTag, protocol.Shared, "9p", ninep},
		),
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("fd/0", "/dev/stdin"),
		os.Symlink("fd/1", "/dev/stdout"),
		os.Symlink("fd/2", "/dev/stderr"),
	)
}

// prepareForCard marks the guest, and keeps CAP_IPC_LOCK from the job. A test
// can then lower its own limit of locked memory, though it is root.
func prepareForCard() error {
	const capIPCLock = 14
	if _, _, errno := syscall.AllThreadsSyscall(syscall.SYS_PRCTL, syscall.PR_CAPBSET_DROP, capIPCLock, 0); errno != 0 {
		return errno
	}
	return os.WriteFile(protocol.CardMark, nil, 0o644)
}

func reseed(seed []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = random.Write(seed)
	// This fails only if the generator has yet to start, and then takes the seed.
	_, _, _ = syscall.Syscall(syscall.SYS_IOCTL, random.Fd(), reseedRandom, 0)
	return errors.Join(err, random.Close())
}
