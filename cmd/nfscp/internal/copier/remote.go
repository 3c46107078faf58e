package copier

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/nfs4"
)

var escapeForm = regexp.MustCompile(`%[0-9A-Fa-f]{2}`)

// cleanupTimeout bounds the tidying up of a directory after an interruption.
const cleanupTimeout = 3 * time.Second

// remote is a directory on a server. Its root is also the volume.
type remote struct {
	*nfs4.FS
	ctx   context.Context // of FS
	umask fs.FileMode
	name  label
	// inherits asks once whether the directory has a default ACL.
	inherits func() bool
}

func newRemote(ctx context.Context, dir *nfs4.FS, umask fs.FileMode, name label) remote {
	return remote{dir.WithContext(ctx), ctx, umask, name, sync.OnceValue(func() bool {
		inherits, _ := dir.HasDefaultACL(".") // after a failure the umask applies, which is safe
		return inherits
	})}
}

// masked does what the kernel does on a local disk, since NFSv4.1 has no umask.
func (r remote) masked(perm fs.FileMode) fs.FileMode {
	if perm&r.umask == 0 || r.inherits() {
		return perm
	}
	return perm &^ r.umask
}

func (r remote) label(name string) label { return r.name.child(name) }

func (r remote) mkdirAll(name string) error {
	return r.MkdirAll(name, fs.ModePerm&^r.umask|ownerWrite|ownerSearch)
}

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
	if err != nil {
		return nil, err
	}
	return newRemote(r.ctx, dir, r.umask, r.label(name)), nil
}

func (r remote) open() (dirReader, error) { return r.OpenFile(".", os.O_RDONLY, 0) }

func (r remote) file(name string) content {
	return content{label: r.label(name), writeTo: func(w io.Writer) error { return r.Get(name, w) }}
}

func (r remote) mkdir(name string, perm fs.FileMode) error { return r.Mkdir(name, r.masked(perm)) }

func (r remote) put(name string, options nfs4.PutOptions, source *meter) error {
	if options.New && options.Attributes == nil {
		options.Perm = r.masked(options.Perm)
	}
	return source.read(func(reader io.Reader) error { return r.PutWith(name, reader, options) })
}

func (r remote) afterwards() (directory, func()) {
	if r.ctx.Err() == nil {
		return r, func() {}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.ctx), cleanupTimeout)
	return newRemote(ctx, r.FS, r.umask, r.name), cancel
}

// sync has nothing to do: a server commits a name before it answers.
func (remote) sync() error { return nil }

func (remote) close() {}
