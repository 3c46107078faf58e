// Package redial is the policy that the clients of TCP and RDMA share: when to
// connect again, when to give up, and which calls to send again.
package redial

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/backoff"
)

const (
	DefaultTimeout = time.Minute
	// MaxLosses ends a call that breaks every connection that it is sent on.
	MaxLosses = 16
	// A connection that lasts this long has reached its server, even with no reply: its
	// only call may be a long poll.
	healthyAfter = 5 * time.Second
)

// MayResend tells whether a call is sent again after so many lost connections.
func MayResend(idempotent bool, losses int) bool { return idempotent && losses < MaxLosses }

// Outage lasts from a lost connection to the next reply, so a server that accepts
// connections and drops them does not end it. It has one owner.
type Outage struct {
	Timeout time.Duration

	pauses   backoff.Backoff
	deadline time.Time // zero while no call waits
	cause    error
}

// End notes that the server has answered.
func (o *Outage) End() { *o = Outage{Timeout: o.Timeout} }

// Lost notes the end of a connection that was made at since.
func (o *Outage) Lost(since time.Time, cause error) {
	if time.Since(since) >= min(healthyAfter, o.Timeout) {
		o.End()
	}
	o.cause = cause
}

// Failed notes an attempt that failed. One that the deadline cut short tells less
// than the one before it.
func (o *Outage) Failed(cause error) {
	if o.cause == nil || time.Now().Before(o.deadline) {
		o.cause = cause
	}
}

// Cause returns the latest failure, or nil.
func (o *Outage) Cause() error { return o.cause }

// Rest notes that no call waits. The next one gets the whole timeout.
func (o *Outage) Rest() { o.deadline = time.Time{} }

// Next returns the pause before an attempt, and its deadline. Its error is for the
// calls that wait, once the time is up; later calls start afresh.
func (o *Outage) Next() (pause time.Duration, deadline time.Time, err error) {
	switch now := time.Now(); {
	case o.deadline.IsZero():
		o.deadline = now.Add(o.Timeout)
	case !now.Before(o.deadline):
		*o = Outage{Timeout: o.Timeout, cause: o.cause}
		return 0, now, fmt.Errorf("no new connection within %v: %w", o.Timeout, o.cause)
	}
	return o.pauses.Next(), o.deadline, nil
}

// ContextError matches both the error and the cause of a context that has ended.
func ContextError(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if errors.Is(cause, err) {
		return cause
	}
	return fmt.Errorf("%w: %w", err, cause)
}
