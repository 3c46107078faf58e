package main

// bug replaces one piece of a file.
type bug struct{ name, file, right, wrong string }

var bugs = []bug{
	// A call that may have run is sent again, although nobody marked it safe.
	{"resend-unmarked", "rpcrdma/requester.go", "case r.call.Idempotent && ", "case "},
	// A call that was sent claims that it was not.
	{"hide-unknown-outcome", "rpcrdma/errors.go", "if r.sends > 0 {", "if r.sends > 1 {"},
	// A cancelled call returns while the server can reach its buffers.
	{"return-before-revoke", "rpcrdma/cancel.go", "case r.chunked && r.chunks.lent:", "case false:"},
	// The end of the grace period hands buffers back with their keys alive.
	{"keep-keys-after-grace", "rpcrdma/cancel.go", "c.destroyKeys(r)", "error(nil)"},
	// A repeated receive completion passes for a new message.
	{"trust-repeated-receive", "rpcrdma/recvqueue.go", "if !s.posted || s.id != id {", "if false {"},
	// A repeated completion of an invalidation frees its window twice.
	{"free-window-twice", "frwr/post.go", "r.state == invalidating && r.requestID() == c.ID", "true"},
	// Calls that wait for a lost connection never start a new one.
	{"forget-to-redial", "rpcrdma/client.go", "cl.dialing, e.dialErr = false, nil", "e.dialErr = nil"},
	// A failed handshake keeps its queues.
	{"leak-failed-handshake", "rpcrdma/serverconn.go", "errors.Join(err, c.closeLink(), ", "errors.Join(err, "},
}
