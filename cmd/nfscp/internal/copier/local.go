package copier

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/verbena-rdma/verbena/nfs4"
)

// machine is the local volume.
type machine struct{}

func (machine) label(path string) label               { return label(path) }
func (machine) stat(path string) (fs.FileInfo, error) { return os.Stat(path) }

func (machine) whyMissing(string) string { return "" }

func (machine) file(path string) content {
	return content{label: label(path), open: func() (io.ReadCloser, error) { return watch(os.Open(path)) }}
}

func (machine) directory(path string) (directory, error) {
	dir, err := openFolder(path)
	return local{dir, label(path)}, err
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

// local is a directory on this machine. The kernel applies the umask, or a default ACL
// in its place.
type local struct {
	folder
	name label
}

func (l local) label(name string) label                   { return l.name.child(name) }
func (l local) ReadLink(name string) (string, error)      { return l.Readlink(name) }
func (l local) mkdir(name string, perm fs.FileMode) error { return l.Mkdir(name, perm) }
func (l local) afterwards() (directory, func())           { return l, func() {} }
func (l local) close()                                    { _ = l.Close() }

func (l local) entries() ([]fs.DirEntry, error) {
	self, err := l.OpenFile(".", os.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	defer self.Close()
	entries, err := self.ReadDir(-1)
	for i, entry := range entries {
		entries[i] = localEntry{entry, l.folder}
	}
	return entries, err
}

// localEntry finds its file through its directory, and not by a path.
type localEntry struct {
	fs.DirEntry
	dir folder
}

func (e localEntry) Info() (fs.FileInfo, error) { return e.dir.Lstat(e.Name()) }

func (l local) enter(name string) (directory, error) {
	dir, err := l.child(name)
	return local{dir, l.label(name)}, err
}

func (l local) file(name string) content {
	return content{label: l.label(name), open: func() (io.ReadCloser, error) { return watch(l.OpenFile(name, os.O_RDONLY, 0)) }}
}

func (l local) put(name string, perm fs.FileMode, source *meter) error {
	return l.publish(name, perm, func(file *os.File) error { return source.writeTo(file, l.label(name)) })
}

func (l local) replace(name string, _ fs.FileMode, source *meter) error {
	return l.publish(name, 0o600, func(file *os.File) error {
		// The first look refuses early. The second sees what has changed during the copy.
		err := l.keepAccess(file, name)
		if err == nil {
			err = source.writeTo(file, l.label(name))
		}
		if err == nil {
			err = l.keepAccess(file, name)
		}
		return err
	})
}

func (l local) keepAccess(file *os.File, name string) error {
	old, err := l.OpenFile(name, os.O_RDONLY, 0)
	if errors.Is(err, fs.ErrPermission) {
		old, err = l.OpenFile(name, os.O_WRONLY, 0)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w: you can neither read nor write it", nfs4.ErrAccessNotKept)
	case err != nil:
		return err
	}
	defer old.Close()
	return grant(file, old)
}

// publish has fill write a temporary file, which it commits and renames.
func (l local) publish(name string, perm fs.FileMode, fill func(*os.File) error) error {
	temporary := temporaryName()
	file, err := l.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
	if err != nil {
		return err
	}
	if err = fill(file); err == nil {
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
