package copier

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"regexp"
	"strings"

	"github.com/verbena-rdma/verbena/nfs4"
)

var escapeForm = regexp.MustCompile(`%[0-9A-Fa-f]{2}`)

// remote is a directory on a server. Its root is also the volume.
type remote struct {
	*nfs4.FS
	name label
}

func (r remote) label(name string) label { return r.name.child(name) }

func (r remote) stat(name string) (fs.FileInfo, error) { return r.Stat(name) }

func (r remote) whyMissing(name string) string {
	if escapeForm.MatchString(name) {
		return "write the path as it is, with no %-escapes"
	}
	// An export with fsid=0 is "/", whatever its path on the server.
	if first, _, deeper := strings.Cut(name, "/"); deeper {
		if _, err := r.Lstat(first); errors.Is(err, fs.ErrNotExist) {
			return fmt.Sprintf("the path starts at the server's NFSv4 root, which has no %q", first)
		}
	}
	return ""
}

func (r remote) split(name string) (dir, base string, err error) {
	// Most names are no links, and resolving takes a call for each element.
	if info, err := r.Lstat(name); err == nil && info.Mode().Type() == fs.ModeSymlink {
		if name, err = r.EvalSymlinks(name); err != nil {
			return "", "", err
		}
	}
	return path.Dir(name), path.Base(name), nil
}

func (r remote) directory(name string) (directory, error) { return r.enter(name) }

func (r remote) enter(name string) (directory, error) {
	dir, err := r.Dir(name)
	return remote{dir, r.label(name)}, err
}

func (r remote) entries() ([]fs.DirEntry, error) { return r.ReadDir(".") }

func (r remote) file(name string) content {
	return content{
		label:   r.label(name),
		open:    func() (io.ReadCloser, error) { return r.Open(name) },
		writeTo: func(w io.Writer) error { return r.Get(name, w) },
	}
}

func (r remote) put(name string, perm fs.FileMode, source *meter) error {
	return source.read(func(reader io.Reader) error { return r.Put(name, reader, perm) })
}

func (r remote) chmod(perm fs.FileMode) error { return r.Chmod(".", perm) }

// sync has nothing to do: a server commits a name before it answers.
func (remote) sync() error { return nil }

func (remote) close() {}
