//go:build !linux

package guest

import (
	"context"
	"os"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/sys"
)

func detached() *syscall.SysProcAttr { return nil }

// With no guest, no second process shares the files that this would lock.
func lockFile(_ context.Context, path string) (*os.File, error) { return os.Create(path) }

func mount(_, _, _ string) error { return sys.ErrNeedsLinux }
func addDummy(Link) error        { return sys.ErrNeedsLinux }
func addVeth(_, _ Link) error    { return sys.ErrNeedsLinux }
func setUp(string) error         { return sys.ErrNeedsLinux }
func deleteNetdev(string) error  { return sys.ErrNeedsLinux }
func (Link) configure() error    { return sys.ErrNeedsLinux }

func socketPair() (a, b *os.File, err error) { return nil, nil, sys.ErrNeedsLinux }
