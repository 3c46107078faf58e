package provider

import "sync/atomic"

// Gate folds every reason to refuse a post or poll (closed, device removed,
// wrong state) into one load. The core chooses the error, and the provider
// returns it as it is. The zero value is open. It is safe for concurrent use.
type Gate struct{ reason atomic.Pointer[error] }

// Shut makes Err return reason.
func (g *Gate) Shut(reason error) { g.reason.Store(&reason) }

// Open makes Err return nil.
func (g *Gate) Open() { g.reason.Store(nil) }

// IsShut tells whether Err would return an error.
func (g *Gate) IsShut() bool { return g.reason.Load() != nil }

// Err returns why the gate is shut, or nil.
func (g *Gate) Err() error {
	if reason := g.reason.Load(); reason != nil {
		return *reason
	}
	return nil
}
