package main

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"syscall"
	"time"

	"github.com/go-git/go-billy/v5"
)

// folder is the billy.Filesystem that go-nfs serves. os.Root keeps every path
// inside it, whatever names and links clients make. go-nfs tells clients that
// each write is on disk, so data and names are synced before it answers.
type folder struct {
	root    *os.Root
	handles *handles
}

func openFolder(dir string) (*folder, error) {
	root, err := os.OpenRoot(dir)
	return &folder{root, newHandles()}, err
}

func (f *folder) Join(names ...string) string { return path.Join(".", path.Join(names...)) }
func (f *folder) Root() string                { return "/" }

// Stat does not follow a link: in NFS that is for the client to do.
func (f *folder) Stat(name string) (fs.FileInfo, error)  { return f.root.Lstat(name) }
func (f *folder) Lstat(name string) (fs.FileInfo, error) { return f.root.Lstat(name) }
func (f *folder) Readlink(name string) (string, error)   { return f.root.Readlink(name) }

func (f *folder) Open(name string) (billy.File, error) { return f.OpenFile(name, os.O_RDONLY, 0) }

// Create keeps the data of a file that exists. A client that wants it gone sets the size.
func (f *folder) Create(name string) (billy.File, error) {
	created, err := f.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := f.syncParent(name, nil); err != nil {
		return nil, errors.Join(err, created.Close())
	}
	return created, nil
}

// OpenFile opens only regular files, since a device or a pipe leads elsewhere.
func (f *folder) OpenFile(name string, flag int, perm fs.FileMode) (billy.File, error) {
	if info, err := f.root.Lstat(name); err == nil && !info.Mode().IsRegular() {
		return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrPermission}
	}
	opened, err := f.root.OpenFile(name, flag|os.O_SYNC, perm)
	if err != nil {
		return nil, err
	}
	return &file{opened, name}, nil
}

func (f *folder) openDir(name string) (*os.File, error) {
	return f.root.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
}

func (f *folder) ReadDir(name string) ([]fs.FileInfo, error) {
	dir, err := f.openDir(name)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.Readdir(-1)
}

// syncParent makes a change of name last, unless it failed with err.
func (f *folder) syncParent(name string, err error) error {
	if err != nil {
		return err
	}
	dir, err := f.openDir(path.Dir(name))
	if errors.Is(err, fs.ErrPermission) {
		return nil // a folder that can be written and not read
	} else if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// MkdirAll makes just one folder, which is all that go-nfs asks for.
func (f *folder) MkdirAll(name string, perm fs.FileMode) error {
	return f.syncParent(name, f.root.Mkdir(name, perm&fs.ModePerm))
}

func (f *folder) Symlink(target, name string) error {
	return f.syncParent(name, f.root.Symlink(target, name))
}

func (f *folder) Remove(name string) error {
	err := f.root.Remove(name)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		f.handles.remove(name)
	}
	return f.syncParent(name, err)
}

func (f *folder) Rename(from, to string) error {
	if err := f.root.Rename(from, to); err != nil {
		return err
	}
	f.handles.rename(from, to)
	return f.syncParent(from, f.syncParent(to, nil))
}

// unlessLink keeps a change from reaching a link's target.
func (f *folder) unlessLink(name string, change func() error) error {
	if info, err := f.root.Lstat(name); err != nil || info.Mode()&fs.ModeSymlink != 0 {
		return err
	}
	return change()
}

func (f *folder) Chmod(name string, mode fs.FileMode) error {
	return f.unlessLink(name, func() error { return f.root.Chmod(name, mode) })
}

func (f *folder) Chtimes(name string, accessed, modified time.Time) error {
	return f.unlessLink(name, func() error { return f.root.Chtimes(name, accessed, modified) })
}

func (f *folder) Chown(name string, uid, gid int) error  { return f.root.Lchown(name, uid, gid) }
func (f *folder) Lchown(name string, uid, gid int) error { return f.root.Lchown(name, uid, gid) }

// go-nfs uses neither of these.
func (f *folder) Chroot(string) (billy.Filesystem, error)     { return nil, billy.ErrNotSupported }
func (f *folder) TempFile(string, string) (billy.File, error) { return nil, billy.ErrNotSupported }

type file struct {
	*os.File
	name string
}

// Name is the path within the folder, which go-nfs passes back to Lstat.
func (f *file) Name() string  { return f.name }
func (f *file) Lock() error   { return billy.ErrNotSupported }
func (f *file) Unlock() error { return billy.ErrNotSupported }

func (f *file) Truncate(size int64) error {
	if err := f.File.Truncate(size); err != nil {
		return err
	}
	return f.Sync()
}
