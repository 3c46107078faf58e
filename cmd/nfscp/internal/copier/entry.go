package copier

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"time"

	"github.com/verbena-rdma/verbena/internal/tempname"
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
	errNotYours    skipError = "is another user's, and was not replaced; add -f to replace it"
)

func isRoot() bool { return os.Geteuid() == 0 }

// putFile gives a new file the source's permissions. One that is replaced keeps its
// own access, so that nobody gains or loses any, unless the source's is to be preserved.
func (r *run) putFile(to target, name string, source *meter) error {
	options := nfs4.PutOptions{Perm: 0o666, SparseSize: source.sparseSize()}
	if source.info != nil {
		options.Perm = source.info.Mode().Perm()
	}
	if r.Preserve && source.isFile() {
		options.Attributes = attributesOf(source.info)
	}
	old, err := to.replaceable(name)
	switch {
	case err != nil:
	case source.isFile() && r.skips(old, source.info):
		return nil
	case old == nil || !old.Mode().IsRegular():
		options.New = true
		err = r.putNew(to, name, options, source)
	default:
		err = r.replace(to, name, old, options, source)
	}
	return r.copied(to.label(name), source.moved, err)
}

// skips tells whether an update leaves old, which may be nil, and counts it if so.
func (r *run) skips(old, source fs.FileInfo) bool {
	current := r.Update && old != nil && r.isAsNew(old.ModTime(), source.ModTime())
	if current {
		r.Observer.Skipped()
	}
	return current
}

// putNew tries a source that changes again. With an old file at stake that would be
// rash: the source's writer may only have paused.
func (r *run) putNew(to target, name string, options nfs4.PutOptions, source *meter) error {
	err := to.admitsNew()
	for attempt := 1; err == nil; attempt++ {
		if err = to.put(name, options, source); !errors.Is(err, nfs4.ErrChanged) || attempt == copyAttempts || !source.restart() {
			break
		}
		err = backoff.Sleep(r.ctx, changePause)
	}
	return err
}

// copied reports the end of a file or link.
func (r *run) copied(dest label, size int64, err error) error {
	if err == nil {
		r.Observer.Copied(string(dest), size)
	}
	return dest.blame(err)
}

func (r *run) replace(to target, name string, old fs.FileInfo, options nfs4.PutOptions, source *meter) error {
	options.Perm = old.Mode().Perm()
	owner, err := strconv.Atoi(inodeOf(old).Owner)
	switch {
	case isRoot() || r.Force:
	case options.Perm&ownerWrite == 0:
		return errReadOnly
	case options.Attributes != nil && err == nil && owner != os.Geteuid():
		return errNotYours
	}
	switch err = to.put(name, options, source); {
	case !errors.Is(err, nfs4.ErrAccessNotKept):
		return err
	case !r.Force:
		return fmt.Errorf("%w; add -f to put a private file of your own in its place", bare(err))
	case !source.restart():
		return err
	}
	options.Perm, options.New = options.Perm&ownerAll, true
	return to.put(name, options, source)
}

func (r *run) putLink(to target, name, link string, source fs.FileInfo) error {
	old, err := to.replaceable(name)
	if err == nil && r.skips(old, source) {
		return nil
	}
	if err = cmp.Or(to.admitsNew(), err); err == nil {
		err = to.makeLink(name, link, old != nil)
	}
	if err == nil && r.Preserve {
		err = to.CopyAttributes(name, *attributesOf(source))
	}
	return r.copied(to.label(name), 0, err)
}

func (t target) makeLink(name, link string, replaces bool) (err error) {
	if !replaces {
		if err = again(func() error { return t.Symlink(link, name) }); !errors.Is(err, fs.ErrExist) {
			return err
		}
		t.fresh = false // another copy has come first
		if _, err = t.replaceable(name); err != nil {
			return err
		}
	}
	temporary := tempname.New()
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
