package oncrpc

import "context"

// Client makes calls to one server. It is safe for concurrent use.
type Client interface {
	// Call makes one call and waits for its end. It returns call.Err. When ctx
	// ends first, so does the call. On return the call and all of its buffers
	// are the caller's again, and out of the server's reach.
	Call(ctx context.Context, call *Call) error
	// Pipeline returns a new way to keep many calls in flight from one
	// goroutine.
	Pipeline() Pipeline
	// Close ends every call and the connection. A second Close gives [ErrClosed].
	Close() error
}

// Pipeline keeps many calls in flight with no goroutine for each. It has one
// owner; any number of pipelines and blocking calls may share a [Client].
type Pipeline interface {
	// Start hands calls over and does not wait: what cannot be sent yet is
	// queued. Each call comes back exactly once from Wait, also if it is
	// invalid. Passing a slice, as in Start(done[:n]...), allocates nothing
	// and sends the calls as one batch.
	Start(calls ...*Call)
	// Wait waits until a call has ended, stores up to len(done) ended calls in
	// done, and returns their number. Each holds its own outcome in Err. With
	// no call outstanding it returns 0 at once. Its only error is that of ctx,
	// whose end leaves the calls running.
	Wait(ctx context.Context, done []*Call) (int, error)
	// Cancel ends every outstanding call that has no outcome yet with cause,
	// and returns once their buffers are out of the server's reach. Wait still
	// hands the calls back, and the pipeline stays usable. A pipeline with no
	// call outstanding holds nothing and needs no closing.
	Cancel(cause error)
}
