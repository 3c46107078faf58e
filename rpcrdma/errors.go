package rpcrdma

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// The failures that are particular to RDMA. Each comes with
// [oncrpc.ErrOutcomeUnknown].
var (
	// ErrChunk is the peer's ERR_CHUNK.
	ErrChunk = errors.New("the peer answered ERR_CHUNK: the reply is larger than MaxResults or its buffer, or the call is beyond the peer's limits")
	// ErrVersion is the peer's ERR_VERS.
	ErrVersion = errors.New("the peer does not speak version 1 of RPC-over-RDMA")
	// ErrProtocol marks a peer that broke the rules of the transport.
	ErrProtocol = errors.New("the peer broke the rules of RPC-over-RDMA")
)

// Why this side ends a connection.
var (
	errRevoking = errors.New("this side ended the connection to take back the buffers of a cancelled call")
	errClogged  = errors.New("this side ended the connection, since unanswered cancelled calls held all its credits or memory")
	errStalled  = errors.New("the peer stalled for longer than StallTimeout")
	errIdle     = errors.New("the peer was idle for longer than IdleTimeout")
)

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// callError is the failure of a call that the peer did not answer.
func (e *endpoint) callError(r *request, cause error) error {
	if r.sends > 0 {
		cause = fmt.Errorf("%w; %w", cause, oncrpc.ErrOutcomeUnknown)
	} else if e.dialErr != nil && !errors.Is(cause, e.dialErr) {
		cause = fmt.Errorf("%w while the connection was down: %w", cause, e.dialErr)
	} else if e.dialErr == nil && e.current == nil && e.closed == nil {
		cause = fmt.Errorf("%w while the connection was down", cause)
	}
	return fmt.Errorf("rpcrdma: call to %s over %s: %w", e.peer, e.device, cause)
}

// contextError matches both the error and the cause of a context that has ended.
func contextError(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if errors.Is(cause, err) {
		return cause
	}
	return fmt.Errorf("%w: %w", err, cause)
}
