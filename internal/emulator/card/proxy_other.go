//go:build !linux

package card

import (
	"os"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// Serve needs Linux, as QEMU's proxy does.
func (*Card) Serve(*os.File) error { return sys.ErrNeedsLinux }
