package oncrpc

import (
	"errors"
	"fmt"
)

// A server's refusals. A [Handler] returns one to send it, and the client's
// call fails with it.
var (
	ErrProgramUnavailable   = errors.New("the server does not offer this program")
	ErrProcedureUnavailable = errors.New("the server does not offer this procedure")
	ErrGarbageArgs          = errors.New("the server could not decode the arguments")
	ErrSystem               = errors.New("the server failed while it ran the call")
	ErrRPCVersion           = errors.New("the peers speak different versions of ONC RPC")
)

// ErrNotRun is what a [Handler] returns for a call that had no effect, such as one
// whose connection ended while it was only queued. The client sees [ErrSystem], and
// [CacheReplies] lets a duplicate run.
var ErrNotRun = errors.New("the call was not run")

// Failures on this side, or of the transport.
var (
	// ErrOutcomeUnknown marks a call that was sent and got no usable answer:
	// the server may or may not have run it. A failure that is neither this
	// nor one of the server's refusals means that the call was never sent.
	ErrOutcomeUnknown = errors.New("the outcome is unknown, since the server may have run the call")
	// ErrBadXDR marks bytes that do not decode.
	ErrBadXDR = errors.New("malformed XDR")
	// ErrTooLarge marks a call or reply beyond a stated limit.
	ErrTooLarge = errors.New("message too large")
	// ErrClosed marks the use of a closed client or pipeline.
	ErrClosed = errors.New("the client is closed")
	// ErrServerClosed is what Serve returns after Shutdown or Close.
	ErrServerClosed = errors.New("the server is closed")
)

// VersionError is the refusal of a program's version.
type VersionError struct {
	// Low and High are the versions that the server offers.
	Low, High uint32
}

func (e *VersionError) Error() string {
	return fmt.Sprintf("the server offers only versions %d to %d of this program", e.Low, e.High)
}

// AuthError is the refusal of a call's credentials: RFC 5531's auth_stat.
type AuthError uint32

// The refusals of credentials that do not belong to one flavor.
const (
	AuthBadCredential      AuthError = 1
	AuthRejectedCredential AuthError = 2
	AuthBadVerifier        AuthError = 3
	AuthRejectedVerifier   AuthError = 4
	AuthTooWeak            AuthError = 5
)

func (e AuthError) Error() string {
	const refused = "the server refused the credentials: "
	switch e {
	case AuthBadCredential:
		return refused + "they are malformed or not allowed"
	case AuthRejectedCredential:
		return refused + "a new session must begin"
	case AuthBadVerifier:
		return refused + "the verifier is malformed"
	case AuthRejectedVerifier:
		return refused + "the verifier has expired or was replayed"
	case AuthTooWeak:
		return refused + "it wants a stronger flavor"
	}
	return fmt.Sprintf(refused+"auth_stat %d", uint32(e))
}
