package copier

import (
	"errors"
	"io/fs"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// skipError is a reason not to copy one entry of a tree.
type skipError string

func (e skipError) Error() string { return string(e) }

const (
	errSpecial     skipError = "is a device, pipe or socket, and was not copied"
	errOverSpecial skipError = "is a device, pipe or socket, and was not replaced"
	errOverDir     skipError = "is a directory, and the source is not"
	errOverFile    skipError = "is not a directory, and the source is"
	errIntoItself  skipError = "is the destination, which cannot be copied into itself"
)

// target is a directory that takes copies.
type target struct {
	directory
	// fresh says that the job made it, so that there is nothing in it to look at.
	fresh bool
}

// existing returns what has a name already, or nil.
func (t target) existing(name string) (info fs.FileInfo, err error) {
	if !t.fresh {
		if info, err = t.Lstat(name); errors.Is(err, fs.ErrNotExist) {
			info, err = nil, nil
		}
	}
	return info, err
}

// replaceable is existing for a name that a file or link is about to take.
func (t target) replaceable(name string) (fs.FileInfo, error) {
	old, err := t.existing(name)
	switch {
	case err != nil || old == nil:
		return nil, err
	case old.IsDir():
		return nil, errOverDir
	case old.Mode().Type()&^fs.ModeSymlink != 0:
		return nil, errOverSpecial
	}
	return old, nil
}

// putFile gives a new file the source's permissions less the umask. A file that is
// replaced keeps its own, so that a private one stays private.
func (r *run) putFile(to target, name string, perm fs.FileMode, source *meter) error {
	old, err := to.replaceable(name)
	if perm &^= r.Umask; old != nil && old.Mode().IsRegular() {
		perm = old.Mode().Perm()
	}
	if err == nil {
		err = to.put(name, perm, source)
	}
	if err == nil {
		r.Observer.Copied()
	}
	return to.label(name).blame(err)
}

func (t target) putLink(name, link string) error {
	old, err := t.replaceable(name)
	if err != nil {
		return err
	}
	if old == nil {
		return again(func() error { return t.Symlink(link, name) })
	}
	temporary := temporaryName()
	if err = t.Symlink(link, temporary); err == nil {
		err = t.Rename(temporary, name)
	}
	if err != nil {
		_ = t.Remove(temporary)
	}
	return err
}

// makeDirectory enters name, after making it if need be. It never follows a link.
func (t target) makeDirectory(name string, perm fs.FileMode) (target, error) {
	old, err := t.existing(name)
	switch {
	case err != nil:
	case old == nil:
		err = again(func() error { return t.Mkdir(name, perm) })
	case !old.IsDir():
		err = errOverFile
	}
	if err != nil {
		return target{}, err
	}
	dir, err := t.enter(name)
	return target{directory: dir, fresh: old == nil}, err
}

// again repeats the making of a name whose reply a restart of the server took. If
// the name then exists, the first attempt worked.
func again(create func() error) error {
	err := create()
	if errors.Is(err, oncrpc.ErrOutcomeUnknown) {
		if err = create(); errors.Is(err, fs.ErrExist) {
			return nil
		}
	}
	return err
}
