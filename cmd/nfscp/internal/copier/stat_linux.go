package copier

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/filemode"
	"github.com/verbena-rdma/verbena/nfs4"
)

// localInfo takes one system call. Package os needs four for a name in a directory that may
// not be readable, and an update is mostly those.
type localInfo struct {
	name string
	stat unix.Stat_t
}

func statAt(dir int, name string, flags int) (fs.FileInfo, error) {
	info := &localInfo{name: name}
	if err := unix.Fstatat(dir, name, &info.stat, flags); err != nil {
		return nil, err
	}
	return info, nil
}

func (machine) Stat(path string) (fs.FileInfo, error)  { return statAt(unix.AT_FDCWD, path, 0) }
func (machine) Lstat(path string) (fs.FileInfo, error) { return folder{unix.AT_FDCWD}.Lstat(path) }

func (f folder) Lstat(name string) (fs.FileInfo, error) {
	return statAt(f.fd, name, unix.AT_SYMLINK_NOFOLLOW)
}

// statOpen leaves a pipe or terminal as it is, which File.Fd would not.
func statOpen(file *os.File) (info fs.FileInfo, err error) {
	if info, err = file.Stat(); err != nil || !info.Mode().IsRegular() {
		return info, err
	}
	return statAt(int(file.Fd()), "", unix.AT_EMPTY_PATH)
}

var fileTypes = [...]fs.FileMode{
	unix.S_IFDIR >> 12: fs.ModeDir, unix.S_IFLNK >> 12: fs.ModeSymlink, unix.S_IFIFO >> 12: fs.ModeNamedPipe, unix.S_IFSOCK >> 12: fs.ModeSocket,
	unix.S_IFBLK >> 12: fs.ModeDevice, unix.S_IFCHR >> 12: fs.ModeDevice | fs.ModeCharDevice, unix.S_IFMT >> 12: 0,
}

func (i *localInfo) Mode() fs.FileMode {
	return fileTypes[i.stat.Mode&unix.S_IFMT>>12] | filemode.FromBits(i.stat.Mode)
}

func (i *localInfo) Name() string       { return path.Base(i.name) }
func (i *localInfo) Size() int64        { return i.stat.Size }
func (i *localInfo) ModTime() time.Time { return time.Unix(i.stat.Mtim.Unix()) }
func (i *localInfo) IsDir() bool        { return i.Mode().IsDir() }

func (i *localInfo) Sys() any {
	const blockSize = 512
	s := &i.stat
	return localInode{
		FileSystem: [2]uint64{uint64(s.Dev)}, Number: s.Ino, Used: s.Blocks * blockSize, //nolint:unconvert // it has 32 bits on some processors
		Owner: strconv.FormatUint(uint64(s.Uid), 10), Group: strconv.FormatUint(uint64(s.Gid), 10),
		Accessed: time.Unix(s.Atim.Unix()), Changed: time.Unix(s.Ctim.Unix()),
	}
}

// CopyAttributes takes "." or the name of a symbolic link.
func (f folder) CopyAttributes(name string, a nfs4.Attributes) error {
	mode, err := setOwnerAndTimes(f.fd, name, a)
	if err != nil || name != "." {
		return err
	}
	return f.Chmod(name, mode)
}

// copyAttributes goes by the descriptor, since another user may be able to change the name.
func copyAttributes(file *os.File, a nfs4.Attributes) error {
	mode, err := setOwnerAndTimes(int(file.Fd()), "", a)
	if err != nil {
		return err
	}
	return file.Chmod(mode)
}

// setOwnerAndTimes returns the mode to set, as [nfs4.FS.CopyAttributes] has it.
func setOwnerAndTimes(dir int, name string, a nfs4.Attributes) (fs.FileMode, error) {
	const flags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_EMPTY_PATH
	uid, gid := userID(a.Owner), groupID(a.Group)
	err := unix.Fchownat(dir, name, uid, gid, flags)
	if err != nil || uid == unknownID || gid == unknownID {
		a.Mode &^= fs.ModeSetuid | fs.ModeSetgid
	}
	if err != nil {
		err = unix.Fchownat(dir, name, unknownID, gid, flags)
	}
	if err != nil && err != unix.EPERM && err != unix.EINVAL {
		return 0, err
	}
	return a.Mode, unix.UtimesNanoAt(dir, name, []unix.Timespec{timespec(a.Accessed), timespec(a.Modified)}, flags)
}

func timespec(t time.Time) unix.Timespec {
	spec, err := unix.TimeToTimespec(t)
	if err != nil || t.IsZero() {
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	}
	return spec
}

func touch(file *os.File) {
	_ = unix.UtimesNanoAt(int(file.Fd()), "", []unix.Timespec{{Nsec: unix.UTIME_NOW}, {Nsec: unix.UTIME_OMIT}}, unix.AT_EMPTY_PATH)
}

// SkipHole implements [sparse.Skipper]. A file system that cannot find holes is read whole.
func (w watchedFile) SkipHole() (int64, error) {
	at, err := w.file.Seek(0, io.SeekCurrent)
	if err != nil {
		return 0, err
	}
	next, err := w.file.Seek(at, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		next, err = w.file.Seek(max(at, w.before.Size()), io.SeekStart)
	}
	if err != nil {
		return 0, nil //nolint:nilerr // the position is as it was
	}
	return next - at, nil
}
