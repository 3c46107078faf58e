// Package testhook holds switches that only tests set.
package testhook

import "sync/atomic"

// NoControl makes every rpcrdma server of the process accept connections as one that
// is not Verbena does: without control messages.
var NoControl atomic.Bool
