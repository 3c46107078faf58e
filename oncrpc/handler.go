package oncrpc

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime/debug"
	"slices"
)

// Handler answers calls. Many calls run at once, also from one connection.
type Handler interface {
	// ServeRPC reads request.Args and writes the results to reply. Neither they
	// nor the slices that they hand out may be used after it returns. ctx ends
	// with the connection and, between two Verbena peers over RDMA, with the caller's.
	// [CacheReplies] prolongs it. After the return it can end at any time.
	//
	// An error takes the place of the results. [ErrProgramUnavailable],
	// [ErrProcedureUnavailable], [ErrGarbageArgs], a [*VersionError] and an
	// [AuthError] reach the client as they are. Arguments that did not decode
	// reach it as ErrGarbageArgs, and any other error or a panic as [ErrSystem].
	// Those two are logged through [log/slog].
	ServeRPC(ctx context.Context, request *Request, reply *Reply) error
}

// HandlerFunc makes a function a [Handler].
type HandlerFunc func(ctx context.Context, request *Request, reply *Reply) error

// ServeRPC calls f.
func (f HandlerFunc) ServeRPC(ctx context.Context, request *Request, reply *Reply) error {
	return f(ctx, request, reply)
}

// Peer is the connection that a call came on. It is comparable, safe for
// concurrent use, and may be kept after the handler returns.
type Peer interface {
	// RemoteAddr is the address of the other side.
	RemoteAddr() netip.AddrPort
	// Call makes a call to the other side on this connection, as [Client.Call]
	// does. Make one only if the program has agreed on callbacks, as NFSv4.1
	// does in CREATE_SESSION.
	Call(ctx context.Context, call *Call) error
}

// Request is a call as its [Handler] sees it.
type Request struct {
	XID                         uint32
	Program, Version, Procedure uint32
	Credential, Verifier        Auth
	// Args reads the arguments. Bulk items are in place, as they are over TCP.
	Args Decoder
	Peer Peer

	refusal error // of a header that no handler should see
}

// Parse fills r, except for Peer, from a message that [Peek] found to be a
// call. r then shares the message's memory. [Serve] answers a header that is
// malformed. It is for transports.
func (r *Request) Parse(message []byte) {
	// A well-formed header with AUTH_NONE twice, which is four zero words.
	if len(message) < plainCallHeader || binary.BigEndian.Uint32(message[2*unit:]) != rpcVersion ||
		binary.BigEndian.Uint64(message[fixedCallHeader:])|binary.BigEndian.Uint64(message[fixedCallHeader+2*unit:]) != 0 {
		r.parseAny(message)
		return
	}
	r.setNumbers((*[fixedCallHeader]byte)(message))
	r.Credential, r.Verifier, r.refusal = Auth{}, Auth{}, nil
	r.Args.Reset(message[plainCallHeader:])
}

func (r *Request) setNumbers(fixed *[fixedCallHeader]byte) {
	r.XID, r.Program = binary.BigEndian.Uint32(fixed[:]), binary.BigEndian.Uint32(fixed[3*unit:])
	r.Version, r.Procedure = binary.BigEndian.Uint32(fixed[4*unit:]), binary.BigEndian.Uint32(fixed[5*unit:])
}

func (r *Request) parseAny(message []byte) {
	var fixed [fixedCallHeader]byte
	r.refusal = nil
	if len(message) >= len(fixed) {
		fixed, message = [len(fixed)]byte(message), message[len(fixed):]
	} else {
		copy(fixed[:], message)
		message, r.refusal = nil, ErrGarbageArgs
	}
	r.setNumbers(&fixed)
	if binary.BigEndian.Uint32(fixed[2*unit:]) != rpcVersion {
		r.refusal = ErrRPCVersion
	}
	d := &r.Args
	d.Reset(message)
	r.Credential.decode(d)
	if d.err != nil && r.refusal == nil {
		r.refusal = AuthBadCredential
	}
	r.Verifier.decode(d)
	if d.err != nil && r.refusal == nil {
		r.refusal = AuthBadVerifier
	}
}

// Serve runs handler for one request and leaves the outcome in reply, which it
// resets first. A panic or an unexpected error is logged and becomes [ErrSystem]. It is for transports.
func Serve(ctx context.Context, handler Handler, request *Request, reply *Reply) {
	reply.Reset()
	if request.refusal != nil {
		reply.fail(request.refusal)
		return
	}
	returned := false
	defer func() {
		if !returned {
			logFailure(request, fmt.Errorf("panic: %v\n%s", recover(), debug.Stack()))
			reply.fail(errFailed)
		}
	}()
	err := outcome(request, handler.ServeRPC(ctx, request, reply))
	returned = true
	switch {
	case err != nil && !expected(ctx, err):
		logFailure(request, err)
		reply.fail(errFailed)
	case err != nil:
		reply.fail(err)
	case !reply.aligned() || len(reply.Verifier.Body) > maxAuthBody:
		logFailure(request, errors.New("the results are not whole 4-byte words, or the verifier is too long"))
		reply.fail(errFailed)
	}
}

// expected tells whether a handler's error is an answer, or follows from the end of its
// context.
func expected(ctx context.Context, err error) bool {
	if ctx.Err() != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, context.Cause(ctx))) {
		return true
	}
	return errors.As(err, new(AuthError)) || errors.As(err, new(*VersionError)) || slices.ContainsFunc(
		[]error{ErrProgramUnavailable, ErrProcedureUnavailable, ErrGarbageArgs, ErrSystem, ErrRPCVersion, ErrNotRun},
		func(answer error) bool { return errors.Is(err, answer) })
}

// outcome is a handler's error, unless the arguments did not decode.
func outcome(request *Request, err error) error {
	if request.Args.err != nil && (err == nil || errors.Is(err, ErrBadXDR)) {
		return ErrGarbageArgs
	}
	return err
}

func logFailure(request *Request, err error) {
	slog.Error("RPC handler failed", "program", request.Program, "version", request.Version,
		"procedure", request.Procedure, "error", err)
}
