package nfs4

import (
	"errors"
	"fmt"
	"io/fs"
)

var (
	// ErrWriteLost means that the server took data for a [File] and then refused to
	// commit it, as when its disk fails. It comes with the server's [Status]. Write
	// the data again, through a newly opened File.
	ErrWriteLost = errors.New("data that was written could not be committed; write it again")
	// ErrChanged means that a file changed while [FS.Get] read it, so the data may
	// mix old and new.
	ErrChanged = errors.New("the file changed while it was read")
	// ErrAccessNotKept means that [FS.Put] has left a file alone, since a new one could
	// not get its owner, group and rights. It matches [fs.ErrPermission].
	ErrAccessNotKept error = permissionError("replacing the file would change who can use it")
	// ErrBadReply marks an answer that breaks the protocol.
	ErrBadReply = errors.New("the server sent a bad NFS reply")
	// ErrClosed marks the use of a closed [Client].
	ErrClosed = errors.New("the NFS client is closed")
)

// LeftoverError is the failure of an [FS.Put] that could not remove its temporary
// file either.
type LeftoverError struct {
	// Name is the temporary file's, in the directory of the file that was put.
	Name string
	Err  error
}

func (e *LeftoverError) Error() string {
	return fmt.Sprintf("%v; the temporary file %s may be left on the server", e.Err, e.Name)
}

// Unwrap returns Err.
func (e *LeftoverError) Unwrap() error { return e.Err }

type permissionError string

func (e permissionError) Error() string { return string(e) }
func (permissionError) Unwrap() error   { return fs.ErrPermission }
