package nfs4

import (
	"errors"
	"fmt"
	"syscall"
)

// Status is a server's refusal: an nfsstat4. Where it has a counterpart among the
// system's errors it matches that in [errors.Is], such as [io/fs.ErrNotExist] or
// [syscall.ENOSPC].
type Status uint32

const (
	statusPerm            Status = 1
	statusNoEnt           Status = 2
	statusAccess          Status = 13
	statusNotDir          Status = 20
	statusIsDir           Status = 21
	statusBadHandle       Status = 10001
	statusNotSupp         Status = 10004
	statusDelay           Status = 10008
	statusExpired         Status = 10011
	statusGrace           Status = 10013
	statusMinorVersion    Status = 10021
	statusStaleClientID   Status = 10022
	statusStaleStateID    Status = 10023
	statusBadStateID      Status = 10025
	statusNotSame         Status = 10027
	statusSymlink         Status = 10029
	statusOpIllegal       Status = 10044
	statusBadSession      Status = 10052
	statusBadSlot         Status = 10053
	statusCompleteAgain   Status = 10054
	statusConnNotBound    Status = 10055
	statusBackChannelBusy Status = 10057
	statusMisordered      Status = 10063
	statusSequencePos     Status = 10064
	statusRequestTooBig   Status = 10065
	statusUncachedRetry   Status = 10068
	statusTooManyOps      Status = 10070
	statusOpNotInSession  Status = 10071
	statusFalseRetry      Status = 10076
	statusBadHighSlot     Status = 10077
	statusDeadSession     Status = 10078
	statusWrongType       Status = 10083
)

var statuses = map[Status]struct {
	name, text string
	errno      error
}{
	statusPerm:            {"PERM", "operation not permitted by the server", syscall.EPERM},
	statusNoEnt:           {"NOENT", "no such file or directory on the server", syscall.ENOENT},
	5:                     {"IO", "input/output error on the server", syscall.EIO},
	6:                     {"NXIO", "no such device on the server", syscall.ENXIO},
	statusAccess:          {"ACCESS", "permission denied by the server", syscall.EACCES},
	17:                    {"EXIST", "file exists", syscall.EEXIST},
	18:                    {"XDEV", "the names are on different file systems or exports", syscall.EXDEV},
	statusNotDir:          {"NOTDIR", "not a directory", syscall.ENOTDIR},
	statusIsDir:           {"ISDIR", "is a directory", syscall.EISDIR},
	22:                    {"INVAL", "invalid argument", syscall.EINVAL},
	27:                    {"FBIG", "file too large for the server", syscall.EFBIG},
	28:                    {"NOSPC", "no space left on the server's disk", syscall.ENOSPC},
	30:                    {"ROFS", "the export is read-only", syscall.EROFS},
	31:                    {"MLINK", "too many links", syscall.EMLINK},
	63:                    {"NAMETOOLONG", "file name too long", syscall.ENAMETOOLONG},
	66:                    {"NOTEMPTY", "directory not empty", syscall.ENOTEMPTY},
	69:                    {"DQUOT", "disk quota exceeded on the server", syscall.EDQUOT},
	70:                    {"STALE", "the file was removed, or is no longer exported", syscall.ESTALE},
	statusBadHandle:       {"BADHANDLE", "the server does not know the file's handle", syscall.ESTALE},
	10003:                 {"BAD_COOKIE", "the directory changed while it was read; read it again", nil},
	statusNotSupp:         {"NOTSUPP", "the server does not support the operation", errors.ErrUnsupported},
	10006:                 {"SERVERFAULT", "the server failed", syscall.EIO},
	statusDelay:           {"DELAY", "the server stays too busy", syscall.EAGAIN},
	10012:                 {"LOCKED", "another client has locked the file", syscall.EBUSY},
	statusGrace:           {"GRACE", "the server is in its grace period after a restart", syscall.EAGAIN},
	10014:                 {"FHEXPIRED", "the file's handle has expired; open it again", syscall.ESTALE},
	10015:                 {"SHARE_DENIED", "another client has the file open and denies access", syscall.EBUSY},
	10016:                 {"WRONGSEC", "the export does not accept AUTH_SYS; it needs sec=sys", syscall.EACCES},
	10019:                 {"MOVED", "is a referral to another server; name that one", syscall.EREMOTE},
	statusMinorVersion:    {"MINOR_VERS_MISMATCH", "the server does not offer NFSv4.1 on this port", errors.ErrUnsupported},
	statusNotSame:         {"NOT_SAME", "the file or directory changed meanwhile", nil},
	statusSymlink:         {"SYMLINK", "is a symbolic link", syscall.ELOOP},
	10040:                 {"BADCHAR", "the server does not accept a character of the name", syscall.EINVAL},
	10041:                 {"BADNAME", "the server does not accept the name", syscall.EINVAL},
	10046:                 {"FILE_OPEN", "the file is open elsewhere", syscall.EBUSY},
	10047:                 {"ADMIN_REVOKED", "the server's administrator has revoked access to the file", syscall.EACCES},
	statusWrongType:       {"WRONG_TYPE", "not a regular file", syscall.EINVAL},
	10005:                 {"TOOSMALL", "the reply does not fit the room given for it", nil},
	10007:                 {"BADTYPE", "the server cannot make that type of file", errors.ErrUnsupported},
	10010:                 {"DENIED", "another client has locked the file", syscall.EBUSY},
	statusExpired:         {"EXPIRED", "the lease has expired", nil},
	10017:                 {"CLID_INUSE", "another user has this client's name", nil},
	10018:                 {"RESOURCE", "the server has run out of resources", nil},
	statusStaleClientID:   {"STALE_CLIENTID", "the server has forgotten this client", nil},
	statusStaleStateID:    {"STALE_STATEID", "the server has restarted since the file was opened", nil},
	10024:                 {"OLD_STATEID", "the state of the open file is out of date", nil},
	statusBadStateID:      {"BAD_STATEID", "the server does not know the open file", nil},
	10031:                 {"LEASE_MOVED", "the file system has moved to another server", syscall.EREMOTE},
	10032:                 {"ATTRNOTSUPP", "the server does not support the attribute", errors.ErrUnsupported},
	10036:                 {"BADXDR", "the server could not decode the call", nil},
	10037:                 {"LOCKS_HELD", "the file still has locks", syscall.EBUSY},
	10038:                 {"OPENMODE", "the file is not open for that", syscall.EACCES},
	10039:                 {"BADOWNER", "the server does not know the owner or group", syscall.EINVAL},
	statusOpIllegal:       {"OP_ILLEGAL", "the server does not know the operation", errors.ErrUnsupported},
	10048:                 {"CB_PATH_DOWN", "the server cannot call this client back", nil},
	statusBadSession:      {"BADSESSION", "the server has forgotten the session", nil},
	statusBadSlot:         {"BADSLOT", "the server has taken back the slot of the session", nil},
	statusConnNotBound:    {"CONN_NOT_BOUND_TO_SESSION", "the server does not let this connection use the session", nil},
	statusBackChannelBusy: {"BACK_CHAN_BUSY", "the server still waits for the answer to a callback", nil},
	statusMisordered:      {"SEQ_MISORDERED", "the server expects another of the session's sequence numbers", nil},
	statusRequestTooBig:   {"REQ_TOO_BIG", "the call is too large for the server", nil},
	10066:                 {"REP_TOO_BIG", "the reply is too large for the session", nil},
	10067:                 {"REP_TOO_BIG_TO_CACHE", "the reply is too large for the server to keep", nil},
	statusUncachedRetry:   {"RETRY_UNCACHED_REP", "the reply was lost with its connection, and the server has no copy", nil},
	10069:                 {"UNSAFE_COMPOUND", "the server does not run these operations in one call", nil},
	statusTooManyOps:      {"TOO_MANY_OPS", "the call has too many operations for the server", nil},
	10074:                 {"CLIENTID_BUSY", "the server still holds state of this client", syscall.EBUSY},
	statusFalseRetry:      {"SEQ_FALSE_RETRY", "the server took the call for a copy of another", nil},
	statusBadHighSlot:     {"BAD_HIGH_SLOT", "the session uses more slots than the server allows", nil},
	statusDeadSession:     {"DEADSESSION", "the session ended when the server restarted", nil},
	10082:                 {"WRONG_CRED", "the session belongs to another user", syscall.EACCES},
	10087:                 {"DELEG_REVOKED", "the server has revoked a delegation", nil},
}

// unexpected names the statuses that concern only what this client never asks for,
// such as locks and layouts, or a call that it never makes.
var unexpected = map[Status]string{
	10009: "SAME", 10020: "NOFILEHANDLE", 10026: "BAD_SEQID", 10028: "LOCK_RANGE", 10030: "RESTOREFH", 10033: "NO_GRACE",
	10034: "RECLAIM_BAD", 10035: "RECLAIM_CONFLICT", 10042: "BAD_RANGE", 10043: "LOCK_NOTSUPP", 10045: "DEADLOCK",
	10049: "BADIOMODE", 10050: "BADLAYOUT", 10051: "BAD_SESSION_DIGEST", 10054: "COMPLETE_ALREADY", 10056: "DELEG_ALREADY_WANTED",
	10058: "LAYOUTTRYLATER", 10059: "LAYOUTUNAVAILABLE", 10060: "NOMATCHING_LAYOUT", 10061: "RECALLCONFLICT",
	10062: "UNKNOWN_LAYOUTTYPE", 10064: "SEQUENCE_POS", 10071: "OP_NOT_IN_SESSION", 10072: "HASH_ALG_UNSUPP", 10075: "PNFS_IO_HOLE",
	10079: "ENCR_ALG_UNSUPP", 10080: "PNFS_NO_LAYOUT", 10081: "NOT_ONLY_OP", 10084: "DIRDELEG_UNAVAIL", 10085: "REJECT_DELEG",
	10086: "RETURNCONFLICT",
}

func (s Status) Error() string {
	if known, ok := statuses[s]; ok {
		return known.text + " (NFS4ERR_" + known.name + ")"
	}
	if name, ok := unexpected[s]; ok {
		return "the server gave a refusal that does not fit the call (NFS4ERR_" + name + ")"
	}
	return fmt.Sprintf("the server refused with status %d, which NFSv4.1 does not have", uint32(s))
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

func isRefusal(err error) bool {
	_, ok := errors.AsType[Status](err)
	return ok
}

// finalRefusal tells whether the server has judged a call, and not just put it off
// until the client gave up.
func finalRefusal(err error) bool {
	return isRefusal(err) && !refused(err, statusDelay, statusGrace, statusUncachedRetry) && !sessionLost(err)
}

func sessionLost(err error) bool {
	return refused(err, statusBadSession, statusDeadSession, statusStaleClientID, statusExpired, statusConnNotBound,
		statusBadSlot, statusBadHighSlot, statusMisordered, statusFalseRetry)
}

func stateLost(err error) bool {
	return refused(err, statusExpired, statusStaleStateID, statusBadStateID)
}
