package rdmatest

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

func confine(cmd *exec.Cmd, lockedMemory int64) (restore func() error, err error) {
	var old unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old); err != nil {
		return nil, err
	}
	limit := unix.Rlimit{Cur: uint64(lockedMemory), Max: old.Max}
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: Nobody, Gid: Nobody}
	}
	// Only the guest's root is sure to be allowed to raise a hard limit again.
	if os.Geteuid() == 0 && guest.Inside() {
		limit.Max = limit.Cur
	}
	if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return nil, fmt.Errorf("limit locked memory to %d bytes, of at most %d: %w", lockedMemory, old.Max, err)
	}
	return func() error { return unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old) }, nil
}
