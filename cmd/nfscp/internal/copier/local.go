package copier

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
)

// machine is the local volume.
type machine struct{}

func (machine) label(path string) label               { return label(path) }
func (machine) stat(path string) (fs.FileInfo, error) { return os.Stat(path) }

func (machine) whyMissing(string) string { return "" }

func (machine) file(path string) content {
	return content{label: label(path), open: func() (io.ReadCloser, error) { return os.Open(path) }}
}

func (machine) directory(path string) (directory, error) {
	root, err := os.OpenRoot(path)
	return local{root, label(path)}, err
}

func (machine) split(path string) (dir, name string, err error) {
	path = strings.TrimRight(filepath.FromSlash(path), string(filepath.Separator))
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSymlink {
		if path, err = filepath.EvalSymlinks(path); err != nil {
			return "", "", errors.New("it is a symbolic link that leads nowhere")
		}
	}
	// Cleaning the path would change its meaning where ".." follows a link.
	if dir, name = filepath.Split(path); dir == "" {
		dir = "."
	}
	return dir, name, nil
}

// local is a directory on this machine. The kernel keeps its names inside it.
type local struct {
	*os.Root
	name label
}

func (l local) label(name string) label              { return l.name.child(name) }
func (l local) ReadLink(name string) (string, error) { return l.Readlink(name) }
func (l local) entries() ([]fs.DirEntry, error)      { return fs.ReadDir(l.FS(), ".") }
func (l local) close()                               { _ = l.Close() }

func (l local) enter(name string) (directory, error) {
	root, err := l.OpenRoot(name)
	return local{root, l.label(name)}, err
}

func (l local) file(name string) content {
	return content{label: l.label(name), open: func() (io.ReadCloser, error) { return l.Open(name) }}
}

func (l local) put(name string, perm fs.FileMode, source *meter) error {
	temporary := temporaryName()
	file, err := l.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
	if err != nil {
		return err
	}
	// This restores what the umask took from the mode of a file that is replaced. A
	// file system with no modes may refuse.
	_ = file.Chmod(perm)
	if err = source.writeTo(file, l.label(name)); err == nil {
		err = file.Sync()
	}
	if closeErr := file.Close(); err == nil {
		err = closeErr
	}
	if err == nil {
		err = l.Rename(temporary, name)
	}
	if err != nil {
		_ = l.Remove(temporary)
	}
	return err
}

func (l local) chmod(perm fs.FileMode) error {
	return l.withSelf(func(self *os.File) error { return self.Chmod(perm) })
}

func (l local) sync() error {
	err := l.withSelf((*os.File).Sync)
	if errors.Is(err, syscall.EINVAL) || runtime.GOOS == "windows" {
		return nil // directories cannot be synced there
	}
	return err
}

func (l local) withSelf(act func(*os.File) error) error {
	self, err := l.Open(".")
	if err != nil {
		return err
	}
	return errors.Join(act(self), self.Close())
}
