package copier

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/nfs4"
)

const posixACL = "system.posix_acl_access"

// accessAttributes are the extended attributes that decide who may use a file.
var accessAttributes = []string{posixACL, "system.nfs4_acl", "security.selinux"}

// grant gives a new file the access of the one that it will replace. The owner and
// the group come first, so that the rights never apply to others.
func grant(file, old *os.File) error {
	var have, want unix.Stat_t
	fd, oldFD := int(file.Fd()), int(old.Fd())
	if err := errors.Join(unix.Fstat(fd, &have), unix.Fstat(oldFD, &want)); err != nil {
		return err
	}
	if have.Uid != want.Uid && unix.Fchown(fd, int(want.Uid), -1) != nil {
		return fmt.Errorf("%w: it belongs to user %d", nfs4.ErrAccessNotKept, want.Uid)
	}
	if have.Gid != want.Gid && unix.Fchown(fd, -1, int(want.Gid)) != nil {
		if acl, err := attribute(oldFD, posixACL); err != nil || acl != nil || want.Mode>>3&7 != want.Mode&7 {
			return fmt.Errorf("%w: its group is %d", nfs4.ErrAccessNotKept, want.Gid)
		}
	}
	// The list comes before the mode, which would bring an inherited one into force.
	for _, name := range accessAttributes {
		if err := copyAttribute(fd, oldFD, name); err != nil {
			return fmt.Errorf("%w: %s: %v", nfs4.ErrAccessNotKept, name, err)
		}
	}
	perm := want.Mode & uint32(fs.ModePerm)
	if unix.Fstat(fd, &have) == nil && have.Mode&^unix.S_IFMT == perm {
		return nil
	}
	if err := unix.Fchmod(fd, perm); err != nil {
		return fmt.Errorf("%w: its mode: %v", nfs4.ErrAccessNotKept, err)
	}
	return nil
}

// attribute returns an extended attribute, or nil if the file has none of that name.
func attribute(fd int, name string) ([]byte, error) {
	size, err := unix.Fgetxattr(fd, name, nil)
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	value := make([]byte, size)
	size, err = unix.Fgetxattr(fd, name, value)
	return value[:min(max(size, 0), len(value))], err
}

func copyAttribute(to, from int, name string) error {
	want, err := attribute(from, name)
	have, haveErr := attribute(to, name)
	switch {
	case err != nil || haveErr != nil || bytes.Equal(have, want):
		return errors.Join(err, haveErr)
	case want == nil:
		return unix.Fremovexattr(to, name)
	}
	return unix.Fsetxattr(to, name, want, 0)
}

// sameChangeTime also sees a write after which the file's time was set back. The loss
// of a name changes that time too, and no data.
func sameChangeTime(before, after fs.FileInfo) bool {
	a, _ := before.Sys().(*syscall.Stat_t)
	b, _ := after.Sys().(*syscall.Stat_t)
	return a.Ctim == b.Ctim || a.Nlink != b.Nlink
}
