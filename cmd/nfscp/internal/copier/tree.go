package copier

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/nfs4"
)

const (
	// Small files take a round trip and a commit each, so only many at once fill the
	// time. Each large one adds a block to the memory in use.
	filesAtOnce       = 16
	directoriesAtOnce = 8
	// maxDepth ends a tree that a server never ends.
	maxDepth = 256
	// Each level of a walk holds a descriptor on each local side. Below sharedDepth
	// there is only one walk, so that all fit into the usual 1,024.
	sharedDepth = 12
)

// walk is the copying of a tree.
type walk struct {
	*run
	files, directories chan struct{} // count those in progress
	deep               sync.Mutex    // held by the walk below sharedDepth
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
	err = r.inDest(existing, func(dir *target, name string) error {
		r.Observer.Begin(-1)
		return w.copyDirectory(from, *dir, name, info, 0)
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
	if depth == sharedDepth {
		w.deep.Lock()
		defer w.deep.Unlock()
	}
	entries, listErr := from.entries()
	if listErr != nil && !errors.Is(listErr, fs.ErrPermission) {
		return from.label(".").blame(listErr)
	}
	to, err := w.makeDirectory(parent, name, info.Mode())
	if err != nil {
		return parent.label(name).blame(err)
	}
	defer to.close()
	err = w.copyEntries(from, to, entries, info, depth)
	return cmp.Or(from.label(".").blame(listErr), err, to.label(".").blame(to.finish()))
}

func (w *walk) copyEntries(from directory, to target, entries []fs.DirEntry, info fs.FileInfo, depth int) (err error) {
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
		work := func() { w.note(w.copyEntry(from, to, entry, depth)) }
		switch {
		case w.ctx.Err() != nil:
		case entry.IsDir() && depth >= sharedDepth:
			work()
		default:
			w.start(&running, entry.IsDir(), work)
		}
	}
	running.Wait()
	return nil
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
		return w.copied(to.label(name), to.putLink(name, link))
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

// entryErrors concern one entry. EREMOTE is a referral to another server.
var entryErrors = []error{
	fs.ErrPermission, fs.ErrNotExist, fs.ErrExist, nfs4.ErrChanged, syscall.ESTALE, syscall.ENAMETOOLONG, syscall.EINVAL,
	syscall.EREMOTE, syscall.ENOTDIR, syscall.EISDIR, syscall.ELOOP, syscall.EBUSY, syscall.EFBIG,
}

// note goes on after a failure that concerns one entry, as cp does. Any other, such
// as a full disk, ends the copy.
func (w *walk) note(err error) {
	switch {
	case err == nil:
	case w.ctx.Err() != nil:
		w.reportLeftover(err)
	case errors.As(err, new(skipError)), slices.ContainsFunc(entryErrors, func(target error) bool { return errors.Is(err, target) }):
		w.problems.Add(1)
		w.Observer.Problem(err)
	default:
		w.abort(err)
	}
}
