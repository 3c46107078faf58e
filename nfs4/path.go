package nfs4

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"syscall"
)

const (
	// maxLinks is how many symbolic links one name may pass, as on Linux.
	maxLinks = 40
	// reservedOps is the most operations that a call needs beside its LOOKUPs.
	reservedOps = 10
)

var errEscapes = errors.New("a symbolic link leads outside the file system")

// validName tells whether name can be one element of a path.
func validName(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.ContainsAny(name, "/\x00")
}

// split is as strict as [fs.ValidPath], but lets names through that are not
// UTF-8: servers have such files.
func split(name string) ([]string, error) {
	if name == "." {
		return nil, nil
	}
	path := strings.Split(name, "/")
	for _, element := range path {
		if !validName(element) {
			return nil, fmt.Errorf(`%w: write a relative path such as "a/b" or ".", with no "." or ".." in it`, fs.ErrInvalid)
		}
	}
	return path, nil
}

func pathError(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}

// linkRule says whether a name's last element is followed if it is a link.
type linkRule bool

const (
	follow   linkRule = true
	noFollow linkRule = false
)

// at runs act on the directory of name and its last element, which is empty for
// the root. It first assumes that the path has no symbolic links, so that finding
// the file takes no call of its own, and resolves them only if act meets one.
func (f *FS) at(name string, rule linkRule, act func(dir place, base string) error) error {
	path, err := split(name)
	if err != nil {
		return err
	}
	try := func(path []string) error {
		if len(path) == 0 {
			return act(place{from: f.root}, "")
		}
		dir, err := f.approach(path[:len(path)-1])
		if err != nil {
			return err
		}
		return act(dir, path[len(path)-1])
	}
	if err = try(path); !refused(err, StatusSymlink, StatusNotDir) {
		return err
	}
	resolved, failure := f.resolve(path, rule)
	switch {
	case failure != nil:
		return failure
	case slices.Equal(resolved, path):
		return err
	}
	return try(resolved)
}

// approach returns a place for path that fits into one call.
func (f *FS) approach(path []string) (place, error) {
	p, ops := place{from: f.root, via: path}, int(f.client.session.Load().fore.maxOps)
	for len(p.via) > max(ops-reservedOps, 0) {
		const framing = 4 // SEQUENCE, PUTFH, GETFH and GETATTR
		n := min(len(p.via), ops-framing)
		dir, err := f.pin(place{from: p.from, via: p.via[:n]})
		if err != nil {
			return place{}, err
		}
		p = place{from: dir.from, via: p.via[n:]}
	}
	return p, nil
}

// resolve replaces the symbolic links of a path. Its last element need not exist.
func (f *FS) resolve(rest []string, rule linkRule) (path []string, err error) {
	dirs := []handle{f.root} // dirs[i] holds path[i]
	for links := 0; len(rest) > 0; {
		name, last := rest[0], len(rest) == 1
		rest = rest[1:]
		switch {
		case name == "" || name == ".":
			continue
		case name == ".." && len(path) == 0:
			return nil, errEscapes
		case name == "..":
			path, dirs = path[:len(path)-1], dirs[:len(dirs)-1]
			continue
		}
		h, info, err := f.lookup(place{from: dirs[len(dirs)-1], via: []string{name}})
		switch {
		case last && (rule == noFollow || refused(err, StatusNoEnt)):
			return append(path, name), nil
		case err != nil:
			return nil, err
		case info.Type() != fs.ModeSymlink && !info.IsDir() && !last:
			return nil, StatusNotDir
		case info.Type() != fs.ModeSymlink:
			path, dirs = append(path, name), append(dirs, h)
			continue
		}
		if links++; links > maxLinks {
			return nil, syscall.ELOOP
		}
		target, err := f.readLink(place{from: h})
		if err != nil {
			return nil, err
		}
		if strings.HasPrefix(target, "/") { // that is a path on the machine that made the link
			return nil, fmt.Errorf("%w, to %q", errEscapes, target)
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return path, nil
}

// EvalSymlinks returns name with its symbolic links resolved. Its last element
// need not exist.
func (f *FS) EvalSymlinks(name string) (string, error) {
	path, err := split(name)
	if err == nil {
		path, err = f.resolve(path, follow)
	}
	if err == nil && len(path) == 0 {
		return ".", nil
	}
	return strings.Join(path, "/"), pathError("evalsymlinks", name, err)
}
