package copier

import (
	"context"
	"io/fs"
	"slices"
	"strings"
)

// Entry is a line of a listing.
type Entry struct {
	// Path is the argument for a file. In a directory it begins there, if that is the only
	// argument, and else with the argument.
	Path         string
	Info         fs.FileInfo
	Owner, Group string
	Target       string // of a symbolic link
}

// List shows each source or, for a directory, its entries in the order of their names.
func (j *Job) List(ctx context.Context, show func(Entry) error) error {
	return j.do(ctx, "listed", func(r *run) error {
		for _, l := range r.Sources {
			err := lister{r, show}.listSource(l)
			if len(r.Sources) == 1 && err != nil {
				return err
			}
			r.note(err)
		}
		return r.ctx.Err()
	})
}

type lister struct {
	*run
	show func(Entry) error
}

func (l lister) listSource(at Location) error {
	s, err := l.look(at)
	if err != nil {
		return err
	}
	if !s.isDir() {
		return l.showEntry(at.text, s.info, "")
	}
	dir, err := s.volume.directory(at.path)
	if err != nil {
		return s.label.blame(err)
	}
	defer dir.close()
	if len(l.Sources) == 1 {
		return l.listDirectory(dir, "", 0)
	}
	return l.listDirectory(dir, strings.TrimSuffix(at.text, "/")+"/", 0)
}

func (l lister) showEntry(name string, info fs.FileInfo, target string) error {
	inode := inodeOf(info)
	if err := l.show(Entry{name, info, inode.Owner, inode.Group, target}); err != nil {
		l.abort(err)
	}
	return l.ctx.Err()
}

func (l lister) listDirectory(dir directory, prefix string, depth int) error {
	entries := list(dir)
	for _, entry := range slices.SortedFunc(entries.all, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) }) {
		if l.ctx.Err() == nil {
			l.note(dir.label(entry.Name()).blame(l.listEntry(dir, entry, prefix+entry.Name(), depth)))
		}
	}
	return dir.label(".").blame(entries.err)
}

func (l lister) listEntry(dir directory, entry fs.DirEntry, name string, depth int) error {
	var target string
	info, err := entry.Info()
	if err == nil && info.Mode().Type() == fs.ModeSymlink {
		target, err = dir.ReadLink(entry.Name())
	}
	if err == nil {
		err = l.showEntry(name, info, target)
	}
	switch {
	case err != nil || !info.IsDir() || !l.Recursive:
		return err
	case depth >= maxDepth:
		return errTooDeep
	}
	inner, err := dir.enter(entry.Name())
	if err != nil {
		return err
	}
	defer inner.close()
	return l.listDirectory(inner, name+"/", depth+1)
}
