package copier

import (
	"io/fs"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/tempname"
)

// maxIndexed bounds the names whose times are kept, at about 100 bytes each. Any other costs a call.
const maxIndexed = 256 << 10

// entriesWorthSurveying keeps the copy of a few files into a huge directory quick.
func entriesWorthSurveying(size int64) int {
	const least, forStream, bytesPerEntry = 10_000, 100_000, 1 << 10
	if size < 0 {
		return forStream
	}
	return least + int(min(size/bytesPerEntry, 1<<30))
}

// survey looks at up to limit entries of a destination. It removes what dead copies have left,
// and for an update keeps the times that a server lists. A failure only leaves that undone.
func (r *run) survey(to *target, limit int) {
	if to.fresh {
		return
	}
	if r.Update && r.Dest.address != "" {
		to.times = map[string]time.Time{}
	}
	entries := list(to)
	defer entries.close()
	now := sync.OnceValue(to.clock)
	var leftovers []string
	for entry := range entries.all {
		if limit--; limit < 0 || r.ctx.Err() != nil {
			break
		}
		switch {
		case !isCopied(entry.Type()):
		case isLeftover(entry, now):
			leftovers = append(leftovers, entry.Name())
		case to.times != nil && r.indexed.Load() < maxIndexed:
			if info, err := entry.Info(); err == nil {
				before := len(to.times)
				to.times[entry.Name()] = info.ModTime()
				r.indexed.Add(int64(len(to.times) - before))
			}
		}
	}
	for _, name := range leftovers { // only now, since a listing may skip entries after a removal
		if to.Remove(name) == nil {
			r.Observer.Removed(string(to.label(name)))
		}
	}
}

// isCopied tells a file or a link.
func isCopied(mode fs.FileMode) bool { return mode.Type()&^fs.ModeSymlink == 0 }

func isLeftover(entry fs.DirEntry, now func() time.Time) bool {
	if writer := tempname.WriterOf(entry.Name()); writer != tempname.Unknown {
		return writer == tempname.Dead
	}
	info, err := entry.Info()
	if err != nil {
		return false
	}
	changed := inodeOf(info).Changed
	return !changed.IsZero() && time.Since(changed) > tempname.StaleAfter && now().Sub(changed) > tempname.StaleAfter
}

// clock returns the time that the directory's file system gives a new entry, which may be far
// from this machine's. It is zero if that cannot be learned.
func (t target) clock() time.Time {
	name := tempname.New()
	if t.Symlink(".", name) != nil {
		return time.Time{}
	}
	defer func() { _ = t.Remove(name) }() // or a later copy does
	info, err := t.Lstat(name)
	if err != nil {
		return time.Time{}
	}
	return inodeOf(info).Changed
}

// isCurrent finds most of what an update skips, with no call to a server.
func (r *run) isCurrent(to target, entry fs.DirEntry) bool {
	if !r.Update || to.fresh || !isCopied(entry.Type()) {
		return false
	}
	modified, found := to.times[entry.Name()]
	if to.times == nil {
		if old, err := to.Lstat(entry.Name()); err == nil {
			modified, found = old.ModTime(), isCopied(old.Mode())
		}
	}
	if !found {
		return false
	}
	info, err := entry.Info()
	return err == nil && r.isAsNew(modified, info.ModTime())
}

// isAsNew allows for a destination that has cut off the digits of a time that it was given.
func (r *run) isAsNew(dest, source time.Time) bool {
	step := time.Nanosecond
	for r.Preserve && step < time.Second && time.Duration(dest.Nanosecond())%(10*step) == 0 {
		step *= 10
	}
	return !dest.Before(source.Truncate(step))
}
