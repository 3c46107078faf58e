package rdmatest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

func confine(cmd *exec.Cmd, lockedMemory int64) (restore func() error, err error) {
	root := os.Geteuid() == 0
	if cmd.SysProcAttr = new(syscall.SysProcAttr); root {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: Nobody, Gid: Nobody}
	}
	if guest.HasCard() {
		return func() error { return nil }, limitOnlyChild(cmd, lockedMemory)
	}
	// Only the guest's root is sure to be allowed to raise a hard limit again.
	return setLockLimit(lockedMemory, root && guest.Inside())
}

// limitOnlyChild starts a command through prlimit. In the card's guest a limit
// binds root too, so this process must not take it on.
func limitOnlyChild(cmd *exec.Cmd, lockedMemory int64) (err error) {
	program := cmd.Path
	if program == ownExecutable {
		program, err = os.Executable()
	}
	prlimit, lookErr := exec.LookPath("prlimit")
	cmd.Path, cmd.Args = prlimit, append([]string{"prlimit", fmt.Sprint("--memlock=", lockedMemory), "--", program}, cmd.Args[1:]...)
	return errors.Join(err, lookErr)
}

// setLockLimit sets this process's soft limit, and if asked its hard one too.
func setLockLimit(bytes int64, hard bool) (restore func() error, err error) {
	var old unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old); err != nil {
		return nil, err
	}
	limit := unix.Rlimit{Cur: uint64(bytes), Max: old.Max}
	if hard {
		limit.Max = limit.Cur
	}
	if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return nil, fmt.Errorf("limit locked memory to %d bytes, of at most %d: %w", bytes, old.Max, err)
	}
	return func() error { return unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old) }, nil
}
