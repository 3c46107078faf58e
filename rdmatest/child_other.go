//go:build !linux

package rdmatest

import (
	"os/exec"

	"github.com/verbena-rdma/verbena/internal/sys"
)

func confine(*exec.Cmd, int64) (restore func() error, err error) { return nil, sys.ErrNeedsLinux }

func setLockLimit(int64, bool) (restore func() error, err error) { return nil, sys.ErrNeedsLinux }
