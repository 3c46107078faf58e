package copier

import (
	"cmp"
	"errors"
	"io/fs"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/nfs4"
)

// target is a directory that takes copies.
type target struct {
	directory
	// fresh says that the job made it, so that there is nothing in it to look at.
	fresh bool
	// borrowed is the owner's rights that the job has added, and takes away at the end.
	borrowed fs.FileMode
	// withheld is the rights of others that it gets only at the end.
	withheld fs.FileMode
	// final, if set, takes the place of those two.
	final *nfs4.Attributes
	// times are those of its files and links, as far as a server's listing gave them.
	times map[string]time.Time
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
	if t.final != nil {
		return cmp.Or(err, giveAttributes(dir, *t.final))
	}
	if t.borrowed|t.withheld == 0 {
		return err
	}
	return errors.Join(err, adjustMode(dir, t.withheld, t.borrowed))
}

// giveAttributes leaves a directory alone that has them, so that an update of nothing writes nothing.
func giveAttributes(dir directory, wanted nfs4.Attributes) error {
	if info, err := dir.Lstat("."); err == nil {
		if a := attributesOf(info); a.Mode == wanted.Mode && a.Owner == wanted.Owner && a.Group == wanted.Group && a.Modified.Equal(wanted.Modified) {
			return nil
		}
	}
	return dir.CopyAttributes(".", wanted)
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

// makeDirectory enters name, after making it if need be. It never follows a link.
// The result needs finish and close.
func (r *run) makeDirectory(parent target, name string, source fs.FileInfo) (to target, err error) {
	mode := source.Mode()
	if r.Preserve { // until it has its owner, it is private
		mode, to.final = ownerAll, attributesOf(source)
	}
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
	case old == nil && r.DryRun:
		to.fresh = true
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
