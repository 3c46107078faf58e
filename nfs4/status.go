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

// The statuses of RFC 8881, section 15.1, that this client can meet.
const (
	StatusPerm               Status = 1
	StatusNoEnt              Status = 2
	StatusIO                 Status = 5
	StatusNXIO               Status = 6
	StatusAccess             Status = 13
	StatusExist              Status = 17
	StatusXDev               Status = 18
	StatusNotDir             Status = 20
	StatusIsDir              Status = 21
	StatusInval              Status = 22
	StatusFBig               Status = 27
	StatusNoSpc              Status = 28
	StatusROFS               Status = 30
	StatusMLink              Status = 31
	StatusNameTooLong        Status = 63
	StatusNotEmpty           Status = 66
	StatusDQuot              Status = 69
	StatusStale              Status = 70
	StatusBadHandle          Status = 10001
	StatusBadCookie          Status = 10003
	StatusNotSupp            Status = 10004
	StatusTooSmall           Status = 10005
	StatusServerFault        Status = 10006
	StatusBadType            Status = 10007
	StatusDelay              Status = 10008
	StatusDenied             Status = 10010
	StatusExpired            Status = 10011
	StatusLocked             Status = 10012
	StatusGrace              Status = 10013
	StatusFHExpired          Status = 10014
	StatusShareDenied        Status = 10015
	StatusWrongSec           Status = 10016
	StatusClientIDInUse      Status = 10017
	StatusResource           Status = 10018
	StatusMoved              Status = 10019
	StatusMinorVersion       Status = 10021
	StatusStaleClientID      Status = 10022
	StatusStaleStateID       Status = 10023
	StatusOldStateID         Status = 10024
	StatusBadStateID         Status = 10025
	StatusNotSame            Status = 10027
	StatusSymlink            Status = 10029
	StatusLeaseMoved         Status = 10031
	StatusAttrNotSupp        Status = 10032
	StatusBadXDR             Status = 10036
	StatusLocksHeld          Status = 10037
	StatusOpenMode           Status = 10038
	StatusBadOwner           Status = 10039
	StatusBadChar            Status = 10040
	StatusBadName            Status = 10041
	StatusOpIllegal          Status = 10044
	StatusFileOpen           Status = 10046
	StatusAdminRevoked       Status = 10047
	StatusCallbackPathDown   Status = 10048
	StatusBadSession         Status = 10052
	StatusBadSlot            Status = 10053
	StatusCompleteAgain      Status = 10054
	StatusConnNotBound       Status = 10055
	StatusBackChannelBusy    Status = 10057
	StatusMisordered         Status = 10063
	StatusSequencePos        Status = 10064
	StatusRequestTooBig      Status = 10065
	StatusReplyTooBig        Status = 10066
	StatusReplyTooBigToCache Status = 10067
	StatusUncachedRetry      Status = 10068
	StatusUnsafeCompound     Status = 10069
	StatusTooManyOps         Status = 10070
	StatusOpNotInSession     Status = 10071
	StatusClientIDBusy       Status = 10074
	StatusFalseRetry         Status = 10076
	StatusBadHighSlot        Status = 10077
	StatusDeadSession        Status = 10078
	StatusWrongCred          Status = 10082
	StatusWrongType          Status = 10083
	StatusDelegRevoked       Status = 10087
)

var statuses = map[Status]struct {
	name, text string
	errno      error
}{
	StatusPerm:               {"PERM", "operation not permitted by the server", syscall.EPERM},
	StatusNoEnt:              {"NOENT", "no such file or directory on the server", syscall.ENOENT},
	StatusIO:                 {"IO", "input/output error on the server", syscall.EIO},
	StatusNXIO:               {"NXIO", "no such device on the server", syscall.ENXIO},
	StatusAccess:             {"ACCESS", "permission denied by the server", syscall.EACCES},
	StatusExist:              {"EXIST", "file exists", syscall.EEXIST},
	StatusXDev:               {"XDEV", "the names are on different file systems or exports", syscall.EXDEV},
	StatusNotDir:             {"NOTDIR", "not a directory", syscall.ENOTDIR},
	StatusIsDir:              {"ISDIR", "is a directory", syscall.EISDIR},
	StatusInval:              {"INVAL", "invalid argument", syscall.EINVAL},
	StatusFBig:               {"FBIG", "file too large for the server", syscall.EFBIG},
	StatusNoSpc:              {"NOSPC", "no space left on the server's disk", syscall.ENOSPC},
	StatusROFS:               {"ROFS", "the export is read-only", syscall.EROFS},
	StatusMLink:              {"MLINK", "too many links", syscall.EMLINK},
	StatusNameTooLong:        {"NAMETOOLONG", "file name too long", syscall.ENAMETOOLONG},
	StatusNotEmpty:           {"NOTEMPTY", "directory not empty", syscall.ENOTEMPTY},
	StatusDQuot:              {"DQUOT", "disk quota exceeded on the server", syscall.EDQUOT},
	StatusStale:              {"STALE", "the file was removed, or is no longer exported", syscall.ESTALE},
	StatusBadHandle:          {"BADHANDLE", "the server does not know the file's handle", syscall.ESTALE},
	StatusBadCookie:          {"BAD_COOKIE", "the directory changed while it was read; read it again", nil},
	StatusNotSupp:            {"NOTSUPP", "the server does not support the operation", errors.ErrUnsupported},
	StatusServerFault:        {"SERVERFAULT", "the server failed", syscall.EIO},
	StatusDelay:              {"DELAY", "the server stays too busy", syscall.EAGAIN},
	StatusLocked:             {"LOCKED", "another client has locked the file", syscall.EBUSY},
	StatusGrace:              {"GRACE", "the server is in its grace period after a restart", syscall.EAGAIN},
	StatusFHExpired:          {"FHEXPIRED", "the file's handle has expired; open it again", syscall.ESTALE},
	StatusShareDenied:        {"SHARE_DENIED", "another client has the file open and denies access", syscall.EBUSY},
	StatusWrongSec:           {"WRONGSEC", "the export does not accept AUTH_SYS; it needs sec=sys", syscall.EACCES},
	StatusMoved:              {"MOVED", "is a referral to another server; name that one", syscall.EREMOTE},
	StatusMinorVersion:       {"MINOR_VERS_MISMATCH", "the server does not offer NFSv4.1 on this port", errors.ErrUnsupported},
	StatusNotSame:            {"NOT_SAME", "the file or directory changed meanwhile", nil},
	StatusSymlink:            {"SYMLINK", "is a symbolic link", syscall.ELOOP},
	StatusBadChar:            {"BADCHAR", "the server does not accept a character of the name", syscall.EINVAL},
	StatusBadName:            {"BADNAME", "the server does not accept the name", syscall.EINVAL},
	StatusFileOpen:           {"FILE_OPEN", "the file is open elsewhere", syscall.EBUSY},
	StatusAdminRevoked:       {"ADMIN_REVOKED", "the server's administrator has revoked access to the file", syscall.EACCES},
	StatusWrongType:          {"WRONG_TYPE", "not a regular file", syscall.EINVAL},
	StatusTooSmall:           {"TOOSMALL", "the reply does not fit the room given for it", nil},
	StatusBadType:            {"BADTYPE", "the server cannot make that type of file", errors.ErrUnsupported},
	StatusDenied:             {"DENIED", "another client has locked the file", syscall.EBUSY},
	StatusExpired:            {"EXPIRED", "the lease has expired", nil},
	StatusClientIDInUse:      {"CLID_INUSE", "another user has this client's name", nil},
	StatusResource:           {"RESOURCE", "the server has run out of resources", nil},
	StatusStaleClientID:      {"STALE_CLIENTID", "the server has forgotten this client", nil},
	StatusStaleStateID:       {"STALE_STATEID", "the server has restarted since the file was opened", nil},
	StatusOldStateID:         {"OLD_STATEID", "the state of the open file is out of date", nil},
	StatusBadStateID:         {"BAD_STATEID", "the server does not know the open file", nil},
	StatusLeaseMoved:         {"LEASE_MOVED", "the file system has moved to another server", syscall.EREMOTE},
	StatusAttrNotSupp:        {"ATTRNOTSUPP", "the server does not support the attribute", errors.ErrUnsupported},
	StatusBadXDR:             {"BADXDR", "the server could not decode the call", nil},
	StatusLocksHeld:          {"LOCKS_HELD", "the file still has locks", syscall.EBUSY},
	StatusOpenMode:           {"OPENMODE", "the file is not open for that", syscall.EACCES},
	StatusBadOwner:           {"BADOWNER", "the server does not know the owner or group", syscall.EINVAL},
	StatusOpIllegal:          {"OP_ILLEGAL", "the server does not know the operation", errors.ErrUnsupported},
	StatusCallbackPathDown:   {"CB_PATH_DOWN", "the server cannot call this client back", nil},
	StatusBadSession:         {"BADSESSION", "the server has forgotten the session", nil},
	StatusBadSlot:            {"BADSLOT", "the server has taken back the slot of the session", nil},
	StatusConnNotBound:       {"CONN_NOT_BOUND_TO_SESSION", "the server does not let this connection use the session", nil},
	StatusBackChannelBusy:    {"BACK_CHAN_BUSY", "the server still waits for the answer to a callback", nil},
	StatusMisordered:         {"SEQ_MISORDERED", "the server expects another of the session's sequence numbers", nil},
	StatusRequestTooBig:      {"REQ_TOO_BIG", "the call is too large for the server", nil},
	StatusReplyTooBig:        {"REP_TOO_BIG", "the reply is too large for the session", nil},
	StatusReplyTooBigToCache: {"REP_TOO_BIG_TO_CACHE", "the reply is too large for the server to keep", nil},
	StatusUncachedRetry:      {"RETRY_UNCACHED_REP", "the reply was lost with its connection, and the server has no copy", nil},
	StatusUnsafeCompound:     {"UNSAFE_COMPOUND", "the server does not run these operations in one call", nil},
	StatusTooManyOps:         {"TOO_MANY_OPS", "the call has too many operations for the server", nil},
	StatusClientIDBusy:       {"CLIENTID_BUSY", "the server still holds state of this client", syscall.EBUSY},
	StatusFalseRetry:         {"SEQ_FALSE_RETRY", "the server took the call for a copy of another", nil},
	StatusBadHighSlot:        {"BAD_HIGH_SLOT", "the session uses more slots than the server allows", nil},
	StatusDeadSession:        {"DEADSESSION", "the session ended when the server restarted", nil},
	StatusWrongCred:          {"WRONG_CRED", "the session belongs to another user", syscall.EACCES},
	StatusDelegRevoked:       {"DELEG_REVOKED", "the server has revoked a delegation", nil},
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
	return isRefusal(err) && !refused(err, StatusDelay, StatusGrace, StatusUncachedRetry) && !sessionLost(err)
}

func sessionLost(err error) bool {
	return refused(err, StatusBadSession, StatusDeadSession, StatusStaleClientID, StatusExpired, StatusConnNotBound,
		StatusBadSlot, StatusBadHighSlot, StatusMisordered, StatusFalseRetry)
}

func stateLost(err error) bool {
	return refused(err, StatusExpired, StatusStaleStateID, StatusBadStateID)
}
