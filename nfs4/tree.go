package nfs4

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"sync"
	"syscall"
)

// maxTreeDepth is as deep as a path of Linux can lead. It ends a tree that a server never ends.
const maxTreeDepth = maxLinkTarget / 2

// MkdirAll makes a directory and those above it, as far as they are missing.
func (f *FS) MkdirAll(name string, perm fs.FileMode) error {
	info, err := f.Stat(name)
	switch {
	case err == nil && info.IsDir():
		return nil
	case err == nil:
		return pathError("mkdir", name, syscall.ENOTDIR)
	case !errors.Is(err, fs.ErrNotExist) || name == ".":
		return err
	}
	if err := f.MkdirAll(path.Dir(name), perm); err != nil {
		return err
	}
	if err = f.Mkdir(name, perm); err != nil { // another may have come first
		if info, statErr := f.Stat(name); statErr == nil && info.IsDir() {
			return nil
		}
	}
	return err
}

// RemoveAll removes a file, or a directory with all that is in it. It follows no link there, and
// a name that does not exist is no error. It removes what it can, and returns the first error.
func (f *FS) RemoveAll(name string) error {
	var inside error // it must not be taken for a reason to try another path
	err := f.at(name, noFollow, func(dir place, base string) (err error) {
		if base == "" {
			return errIsRoot
		}
		if dir, err = f.pin(dir); err == nil {
			inside = f.removeTree(dir, base, name, 0)
		}
		return err
	})
	if err == nil || refused(err, StatusNoEnt) {
		return inside
	}
	return pathError("remove", name, err)
}

// removeTree's errors have the name, which is that of base in the FS.
func (f *FS) removeTree(dir place, base, name string, depth int) error {
	// A listing may skip entries while others are removed, so it can take several.
	for progress := true; ; {
		err := f.remove(once, dir, base)
		if err == nil || refused(err, StatusNoEnt) {
			return nil
		}
		h, info, lookupErr := f.lookup(dir.child(base))
		switch {
		case lookupErr != nil || !info.IsDir() || !finalRefusal(err) || !progress:
			return pathError("remove", name, err)
		case depth == maxTreeDepth:
			return pathError("remove", name, fmt.Errorf("it lies more than %d directories deep", maxTreeDepth))
		}
		if progress, err = f.removeEntries(place{from: h}, name, depth); err != nil {
			return err
		}
	}
}

// removeEntries goes once through a directory, and tells whether it had any.
func (f *FS) removeEntries(dir place, name string, depth int) (found bool, first error) {
	var (
		l       listing
		running sync.WaitGroup
		mu      sync.Mutex
		places  = make(chan struct{}, f.client.config.Depth)
	)
	note := func(err error) {
		mu.Lock()
		defer mu.Unlock()
		first = cmp.Or(first, err)
	}
	for !l.ended {
		l.entries = nil
		if _, err := f.list(dir, &l); err != nil {
			if !found || !refused(err, StatusBadCookie, StatusNotSame) {
				note(pathError("readdir", name, err))
			}
			break
		}
		for _, entry := range l.entries {
			found = true
			remove := func() { note(f.removeTree(dir, entry.Name(), name+"/"+entry.Name(), depth+1)) }
			if entry.IsDir() {
				remove()
				continue
			}
			places <- struct{}{}
			running.Go(func() {
				remove()
				<-places
			})
		}
	}
	running.Wait()
	return found, first
}
