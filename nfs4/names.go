package nfs4

import (
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
)

var errIsRoot = fmt.Errorf("%w: it is the root of the file system", fs.ErrInvalid)

// Mkdir makes a directory.
func (f *FS) Mkdir(name string, perm fs.FileMode) error {
	return pathError("mkdir", name, f.create(name, perm, ""))
}

// Symlink makes name a symbolic link to target.
func (f *FS) Symlink(target, name string) error {
	if target == "" || len(target) >= maxLinkTarget || strings.Contains(target, "\x00") {
		return pathError("symlink", name, fmt.Errorf("%w: the target must have 1 to %d bytes, none of them zero", fs.ErrInvalid, maxLinkTarget-1))
	}
	return pathError("symlink", name, f.create(name, fs.ModePerm, target))
}

func (f *FS) create(name string, perm fs.FileMode, target string) error {
	return f.at(name, noFollow, func(dir place, base string) error {
		if base == "" {
			return syscall.EEXIST
		}
		return f.alter(once, dir, opCreate, func(q *compound) { q.create(base, perm, target) })
	})
}

// Remove removes a file, a symbolic link or an empty directory.
func (f *FS) Remove(name string) error {
	return pathError("remove", name, f.at(name, noFollow, func(dir place, base string) error {
		if base == "" {
			return errIsRoot
		}
		return f.remove(once, dir, base)
	}))
}

func (f *FS) remove(k kind, dir place, name string) error {
	return f.alter(k, dir, opRemove, func(q *compound) { q.remove(name) })
}

// alter runs one operation at p, of whose result only the status matters.
func (f *FS) alter(k kind, p place, code opcode, encode func(*compound)) error {
	return f.client.do(f.ctx, k, func(q *compound) {
		q.walk(p)
		encode(q)
	}, func(q *compound) {
		q.walkResult(p)
		q.result(code)
	})
}

// Rename moves a file or directory in one step, and replaces any file of the new
// name.
func (f *FS) Rename(oldName, newName string) error {
	return linkError("rename", oldName, newName, f.at(oldName, noFollow, func(fromDir place, from string) error {
		// Two paths might not fit into one call.
		fromDir, err := f.pin(fromDir)
		if err != nil {
			return err
		}
		return f.at(newName, noFollow, func(toDir place, to string) error {
			if from == "" || to == "" {
				return errIsRoot
			}
			return f.rename(once, fromDir, from, toDir, to)
		})
	}))
}

// Link gives a file, or a symbolic link itself, another name.
func (f *FS) Link(oldName, newName string) error {
	file, _, err := f.find(oldName, noFollow, lookupMask)
	if err == nil {
		err = f.at(newName, noFollow, func(dir place, base string) error {
			if base == "" {
				return syscall.EEXIST
			}
			return f.alterTwo(once, place{from: file}, dir, opLink, func(q *compound) { q.link(base) })
		})
	}
	return linkError("link", oldName, newName, err)
}

func linkError(op, oldName, newName string, err error) error {
	if err == nil {
		return nil
	}
	return &os.LinkError{Op: op, Old: oldName, New: newName, Err: err}
}

// pin turns the way to a directory into its handle.
func (f *FS) pin(dir place) (place, error) {
	if len(dir.via) == 0 {
		return dir, nil
	}
	h, info, err := f.lookup(dir)
	if err == nil && !info.IsDir() {
		err = StatusNotDir
	}
	return place{from: h}, err
}

func (f *FS) rename(k kind, fromDir place, from string, toDir place, to string) error {
	return f.alterTwo(k, fromDir, toDir, opRename, func(q *compound) { q.rename(from, to) })
}

// alterTwo is alter for an operation that also takes a saved file.
func (f *FS) alterTwo(k kind, saved, p place, code opcode, encode func(*compound)) error {
	return f.client.do(f.ctx, k, func(q *compound) {
		q.walk(saved)
		q.op(opSaveFH)
		q.walk(p)
		encode(q)
	}, func(q *compound) {
		q.walkResult(saved)
		q.result(opSaveFH)
		q.walkResult(p)
		q.result(code)
	})
}
