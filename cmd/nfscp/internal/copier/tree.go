package copier

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"sync"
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

var errTooDeep = fmt.Errorf("lies more than %d directories deep, which is the limit", maxDepth)

// walk is the copying of one tree.
type walk struct {
	*run
	source *source
	deep   sync.Mutex  // held by the walk below sharedDepth
	top    fs.FileInfo // of the destination; nil if a dry run only pretends to have made it
}

func (r *run) copyTree(s *source, parent target, name string) error {
	from, err := s.volume.directory(s.path)
	if err != nil {
		return s.label.blame(err)
	}
	defer from.close()
	w := &walk{run: r, source: s}
	return cmp.Or(w.copyDirectory(from, parent, name, s.info, 0), r.ctx.Err())
}

// copyDirectory copies from, which info describes, to name in parent.
func (w *walk) copyDirectory(from directory, parent target, name string, info fs.FileInfo, depth int) error {
	if depth == sharedDepth {
		w.deep.Lock()
		defer w.deep.Unlock()
	}
	entries := list(from)
	defer entries.close()
	if entries.err != nil && !errors.Is(entries.err, fs.ErrPermission) {
		return from.label(".").blame(entries.err)
	}
	to, err := w.makeDirectory(parent, name, info)
	if err != nil {
		return parent.label(name).blame(err)
	}
	defer to.close()
	if depth == 0 {
		err = w.findTop(from, to, info)
	}
	if err == nil {
		w.copyEntries(from, to, entries, depth)
	}
	return cmp.Or(from.label(".").blame(entries.err), err, to.label(".").blame(to.finish()))
}

func (w *walk) findTop(from directory, to target, info fs.FileInfo) (err error) {
	if w.DryRun && to.fresh {
		return nil
	}
	if w.top, err = to.Lstat("."); err != nil {
		return to.label(".").blame(err)
	}
	if w.isDest(info) {
		return from.label(".").blame(errIntoItself)
	}
	return nil
}

func (w *walk) copyEntries(from directory, to target, entries *listing, depth int) {
	w.survey(&to, math.MaxInt)
	defer w.indexed.Add(-int64(len(to.times)))
	var running sync.WaitGroup
	recent := map[string]bool{} // a name that is replaced during a listing can come twice
	for entry := range entries.all {
		if w.ctx.Err() != nil {
			break
		}
		if w.isCurrent(to, entry) {
			w.Observer.Skipped()
			continue
		}
		if recent[entry.Name()] {
			continue
		} else if len(recent) == batchSize {
			clear(recent)
		}
		recent[entry.Name()] = true
		work := func() { w.note(w.copyEntry(from, to, entry, depth)) }
		if entry.IsDir() && depth >= sharedDepth {
			work()
		} else {
			w.start(&running, entry.IsDir(), work)
		}
	}
	running.Wait()
}

// isDest compares numbers that mean something only within one server. Clones of a
// server share them, so the time must agree as well.
func (w *walk) isDest(info fs.FileInfo) bool {
	return w.top != nil && sameFile(info, w.top) && (w.source.address == w.Dest.address || !info.ModTime().Before(w.top.ModTime()))
}

// start runs a copy in the background. A directory waits for its children, so it
// never waits for a place: with none free it is copied at once.
func (r *run) start(running *sync.WaitGroup, isDir bool, work func()) {
	places := r.files
	if isDir {
		places = r.directories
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
		return w.putFile(to, name, w.newMeter(from.file(name), info))
	case info.Mode().Type() == fs.ModeSymlink:
		link, err := from.ReadLink(name)
		if err != nil {
			return source.blame(err)
		}
		return w.putLink(to, name, link, info)
	case !info.IsDir():
		return source.blame(errSpecial)
	case w.isDest(info):
		return source.blame(errIntoItself)
	case depth >= maxDepth:
		return source.blame(errTooDeep)
	}
	dir, err := from.enter(name)
	if err != nil {
		return source.blame(err)
	}
	defer dir.close()
	return w.copyDirectory(dir, to, name, info, depth+1)
}
