//go:build !linux

package copier

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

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

func (machine) Stat(path string) (fs.FileInfo, error)  { return os.Stat(path) }
func (machine) Lstat(path string) (fs.FileInfo, error) { return os.Lstat(path) }
func statOpen(file *os.File) (fs.FileInfo, error)      { return file.Stat() }

// Outside Linux owners are not kept, so neither are the bits that lend their rights, nor a link's times.
func (f folder) CopyAttributes(name string, a nfs4.Attributes) error {
	if name != "." {
		return nil
	}
	return errors.Join(f.Chtimes(name, a.Accessed, a.Modified), f.Chmod(name, a.Mode.Perm()))
}

func copyAttributes(file *os.File, a nfs4.Attributes) error {
	return errors.Join(os.Chtimes(file.Name(), a.Accessed, a.Modified), file.Chmod(a.Mode.Perm()))
}

func touch(file *os.File) { _ = os.Chtimes(file.Name(), time.Now(), time.Time{}) }
