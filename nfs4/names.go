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

// Chmod sets a file's permissions, and its setuid, setgid and sticky bits.
func (f *FS) Chmod(name string, mode fs.FileMode) error {
	h, _, err := f.find(name, follow)
	if err == nil {
		err = f.alter(repeatable, place{from: h}, opSetAttr, func(q *compound) { q.setAttr(stateID{}, settable{mask: attrMode, mode: mode}) })
	}
	return pathError("chmod", name, err)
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
	err := f.at(oldName, noFollow, func(fromDir place, from string) error {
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
	})
	if err != nil {
		return &os.LinkError{Op: "rename", Old: oldName, New: newName, Err: err}
	}
	return nil
}

// pin turns the way to a directory into its handle.
func (f *FS) pin(dir place) (place, error) {
	if len(dir.via) == 0 {
		return dir, nil
	}
	h, info, err := f.lookup(dir)
	if err == nil && !info.IsDir() {
		err = statusNotDir
	}
	return place{from: h}, err
}

func (f *FS) rename(k kind, fromDir place, from string, toDir place, to string) error {
	return f.client.do(f.ctx, k, func(q *compound) {
		q.walk(fromDir)
		q.op(opSaveFH)
		q.walk(toDir)
		q.rename(from, to)
	}, func(q *compound) {
		q.walkResult(fromDir)
		q.result(opSaveFH)
		q.walkResult(toDir)
		q.result(opRename)
	})
}
