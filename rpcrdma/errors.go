package rpcrdma

import "github.com/verbena-rdma/verbena/rpcrdma/internal/requester"

// The failures that are particular to RDMA. Each comes with
// [oncrpc.ErrOutcomeUnknown].
var (
	// ErrChunk is the peer's ERR_CHUNK. Most often the reply is larger than the call's
	// MaxResults or its buffer.
	ErrChunk = requester.ErrChunk
	// ErrVersion is the peer's ERR_VERS.
	ErrVersion = requester.ErrVersion
	// ErrProtocol marks a peer that broke the rules of the transport.
	ErrProtocol = requester.ErrProtocol
)
