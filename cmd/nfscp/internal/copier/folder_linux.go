package copier

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/filemode"
	"github.com/verbena-rdma/verbena/internal/tempname"
)

// folder is an open directory that takes single names and follows no link. Unlike
// an [os.Root] it needs no right to read the directory, as a drop box gives none.
type folder struct{ fd int }

const searchOnly = unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC

func openFolder(path string) (folder, error) {
	fd, err := unix.Open(path, searchOnly, 0)
	return folder{fd}, err
}

func (f folder) child(name string) (folder, error) {
	fd, err := unix.Openat(f.fd, name, searchOnly|unix.O_NOFOLLOW, 0)
	return folder{fd}, err
}

func (f folder) Close() error { return unix.Close(f.fd) }

func (f folder) OpenFile(name string, flag int, perm fs.FileMode) (*os.File, error) {
	fd, err := unix.Openat(f.fd, name, flag|unix.O_NOFOLLOW|unix.O_CLOEXEC, filemode.Bits(perm))
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

func (f folder) Readlink(name string) (string, error) {
	target := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(f.fd, name, target)
	return string(target[:max(n, 0)]), err
}

func (f folder) Mkdir(name string, perm fs.FileMode) error {
	return unix.Mkdirat(f.fd, name, filemode.Bits(perm))
}

func (f folder) Chmod(name string, mode fs.FileMode) error {
	return unix.Fchmodat(f.fd, name, filemode.Bits(mode), 0)
}

func (f folder) Symlink(target, name string) error { return unix.Symlinkat(target, f.fd, name) }
func (f folder) Rename(from, to string) error      { return unix.Renameat(f.fd, from, f.fd, to) }
func (f folder) Remove(name string) error          { return unix.Unlinkat(f.fd, name, 0) }

// sync commits the directory's names. Where it cannot be opened for that, a file in
// it leads to its file system.
func (f folder) sync() error {
	self, err := f.OpenFile(".", os.O_RDONLY, 0)
	if errors.Is(err, fs.ErrPermission) {
		return f.syncFileSystem()
	}
	if err != nil {
		return err
	}
	defer self.Close()
	if err := self.Sync(); !errors.Is(err, unix.EINVAL) { // some file systems have no need
		return err
	}
	return nil
}

func (f folder) syncFileSystem() error {
	name := tempname.New()
	file, err := f.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0)
	if errors.Is(err, fs.ErrPermission) {
		return nil // then the copy has made no name here either
	}
	if err != nil {
		return err
	}
	defer file.Close()
	return errors.Join(f.Remove(name), unix.Syncfs(int(file.Fd())))
}
