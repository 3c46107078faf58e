//go:build !linux

package copier

import (
	"fmt"
	"io/fs"
	"os"

	"github.com/verbena-rdma/verbena/nfs4"
)

// folder is an open directory. Outside Linux it does only what package os offers.
type folder struct{ *os.Root }

func openFolder(path string) (folder, error) {
	root, err := os.OpenRoot(path)
	return folder{root}, err
}

func (f folder) child(name string) (folder, error) {
	root, err := f.OpenRoot(name)
	return folder{root}, err
}

func (f folder) Mkdir(name string, perm fs.FileMode) error { return f.Root.Mkdir(name, perm.Perm()) }

func (folder) sync() error { return nil }

func grant(_, _ *os.File) error {
	return fmt.Errorf("%w: its access list can be read only on Linux", nfs4.ErrAccessNotKept)
}

func sameChangeTime(_, _ fs.FileInfo) bool { return true }
