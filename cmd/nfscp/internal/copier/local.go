package copier

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/sparse"
	"github.com/verbena-rdma/verbena/internal/tempname"
	"github.com/verbena-rdma/verbena/nfs4"
)

// machine is the local volume.
type machine struct{}

func (machine) label(path string) label              { return label(path) }
func (machine) ReadLink(path string) (string, error) { return os.Readlink(path) }
func (machine) mkdirAll(path string) error           { return os.MkdirAll(path, fs.ModePerm) }

func (machine) whyMissing(string) string { return "" }

func (machine) file(path string) content {
	return content{label: label(path), open: func() (io.ReadCloser, error) { return watch(os.Open(path)) }}
}

func (machine) directory(path string) (directory, error) {
	dir, err := openFolder(path)
	return local{dir, label(path), new(atomic.Bool)}, err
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
	// gained says that it has new names, which need a commit.
	gained *atomic.Bool
}

func (l local) label(name string) label              { return l.name.child(name) }
func (l local) ReadLink(name string) (string, error) { return l.Readlink(name) }
func (l local) afterwards() (directory, func())      { return l, func() {} }
func (l local) close()                               { _ = l.Close() }

func (l local) mkdir(name string, perm fs.FileMode) error {
	l.gained.Store(true)
	return l.Mkdir(name, perm)
}

func (l local) Symlink(target, name string) error {
	l.gained.Store(true)
	return l.folder.Symlink(target, name)
}

func (l local) sync() error {
	if !l.gained.Load() {
		return nil
	}
	return l.folder.sync()
}

func (l local) open() (dirReader, error) {
	self, err := l.OpenFile(".", os.O_RDONLY, 0)
	return localReader{self, l.folder}, err
}

type localReader struct {
	*os.File
	dir folder
}

func (r localReader) ReadDir(n int) ([]fs.DirEntry, error) {
	entries, err := r.File.ReadDir(n)
	for i, entry := range entries {
		entries[i] = localEntry{entry, r.dir}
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
	return local{dir, l.label(name), new(atomic.Bool)}, err
}

func (l local) file(name string) content {
	return content{label: l.label(name), open: func() (io.ReadCloser, error) { return watch(l.OpenFile(name, os.O_RDONLY, 0)) }}
}

func (l local) put(name string, options nfs4.PutOptions, source *meter) error {
	const private = 0o600
	fill := func(file *os.File) error {
		defer tempname.KeepFresh(func() { touch(file) })()
		if options.SparseSize <= 0 {
			return source.writeTo(file, l.label(name))
		}
		return sparse.Fill(file, options.SparseSize, func(w *sparse.Writer) error { return source.writeSparsely(w, l.label(name)) })
	}
	switch {
	case options.Attributes != nil:
		return l.publish(name, private, fill, func(file *os.File) error { return copyAttributes(file, *options.Attributes) })
	case options.New:
		return l.publish(name, options.Perm, fill)
	}
	// The first look refuses early. The second sees what has changed during the copy.
	keepAccess := func(file *os.File) error { return l.keepAccess(file, name) }
	return l.publish(name, private, keepAccess, fill, keepAccess)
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

// publish has the steps make a temporary file, which it commits and renames.
func (l local) publish(name string, perm fs.FileMode, steps ...func(*os.File) error) error {
	l.gained.Store(true)
	temporary := tempname.New()
	file, err := l.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
	if err != nil {
		return err
	}
	for _, step := range append(steps, (*os.File).Sync) {
		if err == nil {
			err = step(file)
		}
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
