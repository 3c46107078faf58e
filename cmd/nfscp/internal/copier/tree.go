package copier

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"syscall"
)

const (
	// Small files take a round trip and a commit each, so only many at once fill the
	// time. Each large one adds a block to the memory in use.
	filesAtOnce       = 16
	directoriesAtOnce = 8
	// maxDepth ends a tree that a server never ends.
	maxDepth = 256

	ownerAll fs.FileMode = 0o700
)

// walk is the copying of a tree.
type walk struct {
	*run
	files, directories chan struct{} // count those in progress
	top                fs.FileInfo   // of the destination
	problems           atomic.Int64
}

func (r *run) copyTree(info fs.FileInfo) error {
	from, err := r.from.directory(r.Source.path)
	if err != nil {
		return r.from.label(r.Source.path).blame(err)
	}
	defer from.close()
	existing, err := r.findDest()
	if err != nil {
		return err
	}
	w := &walk{run: r, files: make(chan struct{}, filesAtOnce), directories: make(chan struct{}, directoriesAtOnce)}
	err = r.inDest(existing, func(dir directory, name string) error {
		r.Observer.Begin(-1)
		return w.copyDirectory(from, target{directory: dir}, name, info, 0)
	})
	switch {
	case r.ctx.Err() != nil:
		return context.Cause(r.ctx)
	case err == nil && w.problems.Load() > 0:
		return fmt.Errorf("%d of the entries of %s could not be copied", w.problems.Load(), r.Source.text)
	}
	return err
}

// copyDirectory copies from, which info describes, to name in parent.
func (w *walk) copyDirectory(from directory, parent target, name string, info fs.FileInfo, depth int) error {
	entries, err := from.entries()
	if err != nil {
		return from.label(".").blame(err)
	}
	perm := info.Mode().Perm() &^ w.Umask
	to, err := parent.makeDirectory(name, perm|ownerAll)
	if err != nil {
		return parent.label(name).blame(err)
	}
	defer to.close()
	if depth == 0 {
		if w.top, err = to.Lstat("."); err != nil {
			return to.label(".").blame(err)
		}
		if w.isDest(info) {
			return from.label(".").blame(errIntoItself)
		}
	}
	var running sync.WaitGroup
	for _, entry := range entries {
		if w.ctx.Err() == nil {
			w.start(&running, entry.IsDir(), func() { w.note(w.copyEntry(from, to, entry, depth)) })
		}
	}
	running.Wait()
	if err = to.sync(); err == nil && to.fresh && perm&ownerAll != ownerAll {
		err = to.chmod(perm)
	}
	return to.label(".").blame(err)
}

// isDest compares numbers that mean something only within one server. Clones of a
// server share them, so the time must agree as well.
func (w *walk) isDest(info fs.FileInfo) bool {
	return sameFile(info, w.top) && (w.Source.address == w.Dest.address || !info.ModTime().Before(w.top.ModTime()))
}

// start runs a copy in the background. A directory waits for its children, so it
// never waits for a place: with none free it is copied at once.
func (w *walk) start(running *sync.WaitGroup, isDir bool, work func()) {
	places := w.files
	if isDir {
		places = w.directories
		select {
		case places <- struct{}{}:
		default:
			work()
			return
		}
	} else {
		places <- struct{}{}
	}
	running.Go(func() {
		work()
		<-places
	})
}

func (w *walk) copyEntry(from directory, to target, entry fs.DirEntry, depth int) error {
	name := entry.Name()
	source := from.label(name)
	info, err := entry.Info()
	switch {
	case err != nil:
		return source.blame(err)
	case info.Mode().IsRegular():
		return w.putFile(to, name, info.Mode().Perm(), &meter{ctx: w.ctx, source: from.file(name), observer: w.Observer})
	case info.Mode().Type() == fs.ModeSymlink:
		link, err := from.ReadLink(name)
		if err != nil {
			return source.blame(err)
		}
		return to.label(name).blame(to.putLink(name, link))
	case !info.IsDir():
		return source.blame(errSpecial)
	case w.isDest(info):
		return source.blame(errIntoItself)
	case depth >= maxDepth:
		return source.blame(fmt.Errorf("lies more than %d directories deep, which is the limit", maxDepth))
	}
	dir, err := from.enter(name)
	if err != nil {
		return source.blame(err)
	}
	defer dir.close()
	return w.copyDirectory(dir, to, name, info, depth+1)
}

// note goes on after a failure that concerns one entry, as cp does. Any other, such
// as a full disk, ends the copy.
func (w *walk) note(err error) {
	switch {
	case err == nil:
	case w.ctx.Err() != nil:
		w.reportLeftover(err)
	case errors.As(err, new(skipError)), errors.Is(err, fs.ErrPermission), errors.Is(err, fs.ErrNotExist),
		errors.Is(err, syscall.ESTALE), errors.Is(err, syscall.ENAMETOOLONG), errors.Is(err, syscall.EINVAL):
		w.problems.Add(1)
		w.Observer.Problem(err)
	default:
		w.abort(err)
	}
}
