package copier

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/verbena-rdma/verbena/nfs4"
)

// volume is this machine or a server. It takes the paths that the user typed, and
// follows their symbolic links.
type volume interface {
	Stat(path string) (fs.FileInfo, error)
	Lstat(path string) (fs.FileInfo, error)
	ReadLink(path string) (string, error)
	mkdirAll(path string) error
	file(path string) content
	directory(path string) (directory, error)
	// split returns the directory and name of what path leads to, which need not exist.
	split(path string) (dir, name string, err error)
	// whyMissing gives a likely reason that a path does not exist, if it knows one.
	whyMissing(path string) string
	label(path string) label
}

// withCure adds advice, if there is any, to an error.
func withCure(err error, cure string) error {
	if cure == "" {
		return err
	}
	return fmt.Errorf("%w; %s", bare(err), cure)
}

// directory takes single names, which may come from a server, and never leaves
// itself through them.
type directory interface {
	Lstat(name string) (fs.FileInfo, error)
	ReadLink(name string) (string, error)
	Chmod(name string, mode fs.FileMode) error
	// CopyAttributes is for "." and for symbolic links.
	CopyAttributes(name string, a nfs4.Attributes) error
	Symlink(target, name string) error
	Rename(from, to string) error
	Remove(name string) error

	open() (dirReader, error)
	enter(name string) (directory, error)
	file(name string) content
	// mkdir applies the umask, and so does put to the Perm of a New file. A file appears whole and committed, or not at all.
	mkdir(name string, perm fs.FileMode) error
	put(name string, options nfs4.PutOptions, source *meter) error
	// afterwards returns the directory for tidying up, which an interruption allows.
	afterwards() (dir directory, stop func())
	// sync commits the directory's names.
	sync() error
	close()
	label(name string) label
}

// label is a file's name as the user would write it.
type label string

func (l label) child(name string) label {
	if name == "." {
		return l
	}
	return label(strings.TrimSuffix(string(l), "/") + "/" + name)
}

// fileError is a failure with the full name of its file.
type fileError struct {
	label label
	err   error
}

func (e *fileError) Error() string { return string(e.label) + ": " + e.err.Error() }
func (e *fileError) Unwrap() error { return e.err }

// FileOf returns the name of the file that an error concerns.
func FileOf(err error) (name string, known bool) {
	if e, ok := errors.AsType[*fileError](err); ok {
		return string(e.label), true
	}
	return "", false
}

// blame puts the label on err, in place of a partial or temporary name, unless the
// other side of the copy has taken the blame.
func (l label) blame(err error) error {
	if err == nil || errors.As(err, new(*fileError)) {
		return err
	}
	return &fileError{l, bare(err)}
}

func bare(err error) error {
	switch e := err.(type) { //nolint:errorlint // it peels off only the outer layers
	case *fs.PathError:
		return bare(e.Err)
	case *os.LinkError:
		return bare(e.Err)
	case *nfs4.LeftoverError:
		return &nfs4.LeftoverError{Name: e.Name, Err: bare(e.Err)}
	}
	return err
}

// localInode is the Sys of a local file, where that tells as much as a server does.
type localInode nfs4.Inode

func inodeOf(info fs.FileInfo) nfs4.Inode {
	switch inode := info.Sys().(type) {
	case nfs4.Inode:
		return inode
	case localInode:
		return nfs4.Inode(inode)
	}
	return nfs4.Inode{Used: -1}
}

func attributesOf(info fs.FileInfo) *nfs4.Attributes {
	inode := inodeOf(info)
	return &nfs4.Attributes{Mode: info.Mode() &^ fs.ModeType, Owner: inode.Owner, Group: inode.Group, Accessed: inode.Accessed, Modified: info.ModTime()}
}

func sameFile(a, b fs.FileInfo) bool {
	_, aIsRemote := a.Sys().(nfs4.Inode)
	_, bIsRemote := b.Sys().(nfs4.Inode)
	first, second := inodeOf(a), inodeOf(b)
	return aIsRemote == bIsRemote && first.Number != 0 && first.Number == second.Number && first.FileSystem == second.FileSystem || os.SameFile(a, b)
}
