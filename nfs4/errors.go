package nfs4

import (
	"errors"
	"fmt"
	"syscall"
)

var (
	// ErrWriteLost means that the server restarted, or its disk failed, before it
	// had committed what was written to a [File]. Write the data again, through a
	// newly opened File.
	ErrWriteLost = errors.New("the server restarted, or its disk failed, before it had committed the data; write it again")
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

// Status is a server's refusal: an nfsstat4. Where it has a counterpart among the
// system's errors it matches that in [errors.Is], such as [io/fs.ErrNotExist] or
// [syscall.ENOSPC].
type Status uint32

const (
	statusPerm           Status = 1
	statusNoEnt          Status = 2
	statusNotDir         Status = 20
	statusIsDir          Status = 21
	statusBadHandle      Status = 10001
	statusNotSupp        Status = 10004
	statusDelay          Status = 10008
	statusExpired        Status = 10011
	statusGrace          Status = 10013
	statusMinorVersion   Status = 10021
	statusStaleClientID  Status = 10022
	statusStaleStateID   Status = 10023
	statusBadStateID     Status = 10025
	statusNotSame        Status = 10027
	statusSymlink        Status = 10029
	statusOpIllegal      Status = 10044
	statusBadSession     Status = 10052
	statusBadSlot        Status = 10053
	statusCompleteAgain  Status = 10054
	statusConnNotBound   Status = 10055
	statusMisordered     Status = 10063
	statusSequencePos    Status = 10064
	statusRequestTooBig  Status = 10065
	statusUncachedRetry  Status = 10068
	statusTooManyOps     Status = 10070
	statusOpNotInSession Status = 10071
	statusFalseRetry     Status = 10076
	statusBadHighSlot    Status = 10077
	statusDeadSession    Status = 10078
	statusWrongType      Status = 10083
)

var statuses = map[Status]struct {
	name, text string
	errno      error
}{
	statusPerm:         {"PERM", "operation not permitted by the server", syscall.EPERM},
	statusNoEnt:        {"NOENT", "no such file or directory on the server", syscall.ENOENT},
	5:                  {"IO", "input/output error on the server", syscall.EIO},
	6:                  {"NXIO", "no such device on the server", syscall.ENXIO},
	13:                 {"ACCESS", "permission denied by the server", syscall.EACCES},
	17:                 {"EXIST", "file exists", syscall.EEXIST},
	18:                 {"XDEV", "the names are on different file systems or exports", syscall.EXDEV},
	statusNotDir:       {"NOTDIR", "not a directory", syscall.ENOTDIR},
	statusIsDir:        {"ISDIR", "is a directory", syscall.EISDIR},
	22:                 {"INVAL", "invalid argument", syscall.EINVAL},
	27:                 {"FBIG", "file too large for the server", syscall.EFBIG},
	28:                 {"NOSPC", "no space left on the server's disk", syscall.ENOSPC},
	30:                 {"ROFS", "the export is read-only", syscall.EROFS},
	31:                 {"MLINK", "too many links", syscall.EMLINK},
	63:                 {"NAMETOOLONG", "file name too long", syscall.ENAMETOOLONG},
	66:                 {"NOTEMPTY", "directory not empty", syscall.ENOTEMPTY},
	69:                 {"DQUOT", "disk quota exceeded on the server", syscall.EDQUOT},
	70:                 {"STALE", "the file was removed, or is no longer exported", syscall.ESTALE},
	statusBadHandle:    {"BADHANDLE", "the server does not know the file's handle", syscall.ESTALE},
	10003:              {"BAD_COOKIE", "the directory changed while it was read; read it again", nil},
	statusNotSupp:      {"NOTSUPP", "the server does not support the operation", errors.ErrUnsupported},
	10006:              {"SERVERFAULT", "the server failed", syscall.EIO},
	statusDelay:        {"DELAY", "the server stays too busy", syscall.EAGAIN},
	10012:              {"LOCKED", "another client has locked the file", syscall.EBUSY},
	statusGrace:        {"GRACE", "the server is in its grace period after a restart", syscall.EAGAIN},
	10014:              {"FHEXPIRED", "the file's handle has expired; open it again", syscall.ESTALE},
	10015:              {"SHARE_DENIED", "another client has the file open and denies access", syscall.EBUSY},
	10016:              {"WRONGSEC", "the export does not accept AUTH_SYS; it needs sec=sys", syscall.EACCES},
	10019:              {"MOVED", "the file system is on another server; name that one", nil},
	statusMinorVersion: {"MINOR_VERS_MISMATCH", "the server does not offer NFSv4.1; enable it there", errors.ErrUnsupported},
	statusNotSame:      {"NOT_SAME", "the file or directory changed meanwhile", nil},
	statusSymlink:      {"SYMLINK", "is a symbolic link", syscall.ELOOP},
	10040:              {"BADCHAR", "the server does not accept a character of the name", syscall.EINVAL},
	10041:              {"BADNAME", "the server does not accept the name", syscall.EINVAL},
	10046:              {"FILE_OPEN", "the file is open elsewhere", syscall.EBUSY},
	10047:              {"ADMIN_REVOKED", "the server's administrator has revoked access to the file", syscall.EACCES},
	statusWrongType:    {"WRONG_TYPE", "not a regular file", syscall.EINVAL},
}

func (s Status) Error() string {
	if known, ok := statuses[s]; ok {
		return known.text + " (NFS4ERR_" + known.name + ")"
	}
	return fmt.Sprintf("the server refused with NFSv4 status %d", uint32(s))
}

// Unwrap returns the counterpart among the system's errors, or nil.
func (s Status) Unwrap() error { return statuses[s].errno }

// refused tells whether err is one of these refusals.
func refused(err error, among ...Status) bool {
	status, ok := errors.AsType[Status](err)
	for _, s := range among {
		if ok && status == s {
			return true
		}
	}
	return false
}

func sessionLost(err error) bool {
	return refused(err, statusBadSession, statusDeadSession, statusStaleClientID, statusExpired, statusConnNotBound,
		statusBadSlot, statusBadHighSlot, statusMisordered, statusFalseRetry)
}

func stateLost(err error) bool {
	return refused(err, statusExpired, statusStaleStateID, statusBadStateID)
}
