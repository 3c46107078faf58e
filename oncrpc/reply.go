package oncrpc

import (
	"encoding/binary"
	"errors"
)

// Reply takes the results of a call. It has one owner.
type Reply struct {
	Encoder
	// Verifier is AUTH_NONE unless the handler sets it.
	Verifier Auth
	// Allocate, if a transport sets it, serves [Reply.Buffer]. The memory need
	// not be zeroed.
	Allocate func(n int) []byte

	err      error
	deferred []func()
}

// Buffer returns n zero bytes that last until the reply has been sent. Data
// that is produced here and passed to [Encoder.Bulk] goes out without a copy,
// as does a part of the request's arguments. It waits while the server's replies
// hold all the memory that they may.
func (r *Reply) Buffer(n int) []byte {
	if r.Allocate == nil {
		return make([]byte, n)
	}
	buffer := r.Allocate(n)[:n:n]
	clear(buffer)
	return buffer
}

// Defer has f called exactly once, when the transport has finished with the data given
// to [Encoder.Bulk]: after the reply has left, or has been lost, refused or cancelled.
// That data can then be reused or unmapped. f must be brief, and must not use the server.
func (r *Reply) Defer(f func()) { r.deferred = append(r.deferred, f) }

// Finish calls the functions given to [Reply.Defer]. It is for transports.
func (r *Reply) Finish() {
	if len(r.deferred) > 0 {
		r.runDeferred()
	}
}

func (r *Reply) runDeferred() {
	for i, f := range r.deferred {
		r.deferred[i] = nil
		f()
	}
	r.deferred = r.deferred[:0]
}

// Refused tells whether the outcome is anything but results. It is for transports.
func (r *Reply) Refused() bool { return r.err != nil }

// Failed tells whether the handler panicked or returned an unexpected error. It is for
// transports.
func (r *Reply) Failed() bool { return r.err == errFailed }

// errFailed reaches the client as [ErrSystem].
var errFailed = errors.New("the handler failed")

// Reset drops the results and the verifier.
func (r *Reply) Reset() {
	r.Encoder.Reset()
	if r.err != nil || r.Verifier.Flavor != FlavorNone || r.Verifier.Body != nil {
		r.Verifier, r.err = Auth{}, nil
	}
}

// Refuse makes the outcome a refusal, as a handler's error does. It is for transports.
func (r *Reply) Refuse(err error) { r.fail(err) }

func (r *Reply) fail(err error) {
	r.Reset()
	r.err = err
}

// AppendHeader appends the RPC header for the outcome of [Serve], which the
// results follow. It is for transports.
func (r *Reply) AppendHeader(dst []byte, xid uint32) []byte {
	if r.err != nil || r.Verifier.Flavor != FlavorNone || len(r.Verifier.Body) > 0 || cap(dst)-len(dst) < plainReplyHeader {
		return r.appendAnyHeader(dst, xid)
	}
	// A success with AUTH_NONE ends in four zero words.
	dst = dst[:len(dst)+plainReplyHeader]
	b := (*[plainReplyHeader]byte)(dst[len(dst)-plainReplyHeader:])
	putWords(b[:], xid, directionReply)
	clear(b[2*unit:])
	return dst
}

func (r *Reply) appendAnyHeader(dst []byte, xid uint32) []byte {
	dst = appendWords(dst, xid, directionReply)
	if r.err == nil {
		return r.appendAccepted(dst, acceptSuccess)
	}
	if refusal, ok := errors.AsType[AuthError](r.err); ok {
		return binary.BigEndian.AppendUint32(appendWords(dst, replyDenied, deniedAuthError), uint32(refusal))
	}
	if versions, ok := errors.AsType[*VersionError](r.err); ok {
		return appendWords(r.appendAccepted(dst, acceptProgramMismatch), versions.Low, versions.High)
	}
	switch {
	case errors.Is(r.err, ErrRPCVersion):
		return appendWords(appendWords(dst, replyDenied, deniedRPCMismatch), rpcVersion, rpcVersion)
	case errors.Is(r.err, ErrProgramUnavailable):
		return r.appendAccepted(dst, acceptProgramUnavailable)
	case errors.Is(r.err, ErrProcedureUnavailable):
		return r.appendAccepted(dst, acceptProcedureUnavailable)
	case errors.Is(r.err, ErrGarbageArgs):
		return r.appendAccepted(dst, acceptGarbageArgs)
	}
	return r.appendAccepted(dst, acceptSystemError)
}

func (r *Reply) appendAccepted(dst []byte, status uint32) []byte {
	dst = r.Verifier.appendTo(binary.BigEndian.AppendUint32(dst, replyAccepted))
	return binary.BigEndian.AppendUint32(dst, status)
}
