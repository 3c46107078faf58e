package copier

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	ownerAll, ownerWrite, ownerSearch fs.FileMode = 0o700, 0o200, 0o100
	othersWrite                       fs.FileMode = 0o022

	// A source that changes gets so many attempts, this far apart.
	copyAttempts = 3
	changePause  = 100 * time.Millisecond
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
	errReadOnly    skipError = "is read-only, and was not replaced; add -f to replace it"
)

func isRoot() bool { return os.Geteuid() == 0 }

// target is a directory that takes copies.
type target struct {
	directory
	// fresh says that the job made it, so that there is nothing in it to look at.
	fresh bool
	// borrowed is the owner's rights that the job has added, and takes away at the end.
	borrowed fs.FileMode
	// withheld is the rights of others that it gets only at the end.
	withheld fs.FileMode
}

// borrowWrite opens a read-only directory of the user's own for temporary files. cp
// needs none to change the files in it.
func (t *target) borrowWrite(info fs.FileInfo) {
	// A user outside the group would lose the setgid bit, and could not set it again.
	if info.Mode()&(ownerWrite|fs.ModeSetgid) == 0 && t.Chmod(".", info.Mode()|ownerWrite) == nil {
		t.borrowed = ownerWrite
	}
}

// admitsNew refuses what the directory's own mode would.
func (t target) admitsNew() error {
	if t.borrowed != 0 && !t.fresh && !isRoot() {
		return syscall.EACCES
	}
	return nil
}

// finish commits the directory's names and gives it its final mode, also after an
// interruption.
func (t target) finish() error {
	dir, stop := t.afterwards()
	defer stop()
	err := dir.sync()
	if t.borrowed|t.withheld == 0 {
		return err
	}
	return errors.Join(err, adjustMode(dir, t.withheld, t.borrowed))
}

// adjustMode leaves the rest of a directory's mode as it is, since that may be inherited.
func adjustMode(dir directory, add, remove fs.FileMode) error {
	info, err := dir.Lstat(".")
	if err != nil {
		return err
	}
	return dir.Chmod(".", info.Mode()&^remove|add)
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

// putFile gives a new file the source's permissions. One that is replaced keeps its
// own access, so that nobody gains or loses any.
func (r *run) putFile(to target, name string, perm fs.FileMode, source *meter) error {
	old, err := to.replaceable(name)
	switch {
	case err != nil:
	case old == nil || !old.Mode().IsRegular():
		err = r.putNew(to, name, perm, source)
	default:
		err = r.replace(to, name, old.Mode().Perm(), source)
	}
	return r.copied(to.label(name), err)
}

// putNew tries a source that changes again. With an old file at stake that would be
// rash: the source's writer may only have paused.
func (r *run) putNew(to target, name string, perm fs.FileMode, source *meter) error {
	err := to.admitsNew()
	for attempt := 1; err == nil; attempt++ {
		if err = to.put(name, perm, source); !errors.Is(err, nfs4.ErrChanged) || attempt == copyAttempts || !source.restart() {
			break
		}
		err = backoff.Sleep(r.ctx, changePause)
	}
	return err
}

// copied reports the end of a file or link.
func (r *run) copied(dest label, err error) error {
	if err == nil {
		r.Observer.Copied(string(dest))
	}
	return dest.blame(err)
}

func (r *run) replace(to target, name string, perm fs.FileMode, source *meter) error {
	if perm&ownerWrite == 0 && !isRoot() && !r.Force {
		return errReadOnly
	}
	err := to.replace(name, perm, source)
	switch {
	case !errors.Is(err, nfs4.ErrAccessNotKept):
		return err
	case !r.Force:
		return fmt.Errorf("%w; add -f to put a private file of your own in its place", bare(err))
	case !source.restart():
		return err
	}
	return to.put(name, perm&ownerAll, source)
}

func (t target) putLink(name, link string) error {
	if err := t.admitsNew(); err != nil {
		return err
	}
	old, err := t.replaceable(name)
	if err == nil && old == nil {
		if err = again(func() error { return t.Symlink(link, name) }); !errors.Is(err, fs.ErrExist) {
			return err
		}
		t.fresh = false // another copy has come first
		_, err = t.replaceable(name)
	}
	if err != nil {
		return err
	}
	temporary := temporaryName()
	if err = again(func() error { return t.Symlink(link, temporary) }); err == nil {
		err = t.Rename(temporary, name)
	}
	if err != nil {
		dir, stop := t.afterwards()
		defer stop()
		_ = dir.Remove(temporary)
	}
	return err
}

// makeDirectory enters name, after making it if need be. It never follows a link.
// The result needs finish and close.
func (r *run) makeDirectory(parent target, name string, mode fs.FileMode) (to target, err error) {
	old, err := parent.existing(name)
	if err == nil && old == nil {
		// As with cp, nobody else may write in it until it is complete.
		perm := mode&(fs.ModePerm|fs.ModeSticky)&^othersWrite | ownerSearch
		if err = parent.admitsNew(); err == nil {
			err = again(func() error { return parent.mkdir(name, perm) })
		}
		if errors.Is(err, fs.ErrExist) { // another copy has come first
			old, err = parent.Lstat(name)
		}
	}
	if err == nil && old != nil && !old.IsDir() {
		err = errOverFile
	}
	if err == nil {
		to.directory, err = parent.enter(name)
	}
	switch {
	case err != nil:
	case old == nil:
		to.fresh, to.borrowed, to.withheld = true, ownerAll&^(mode&^r.Umask), mode&othersWrite&^r.Umask
		if to.borrowed != 0 {
			_ = adjustMode(to, ownerAll, 0) // the entries report it if that was needed
		}
	default:
		to.borrowWrite(old)
	}
	return to, err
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
