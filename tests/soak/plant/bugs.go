package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// bug replaces one piece of a file.
type bug struct{ name, file, right, wrong string }

// explorer returns the package whose TestSeeds must find the bug.
func (b bug) explorer() string {
	if strings.HasPrefix(b.file, "nfs4/") {
		return "./nfs4"
	}
	return "./internal/testing/explore"
}

// plantedSource returns the bug's file with the bug in it.
func (b bug) plantedSource(root string) ([]byte, error) {
	source, err := os.ReadFile(filepath.Join(root, b.file))
	if err != nil {
		return nil, err
	}
	if n := bytes.Count(source, []byte(b.right)); n != 1 {
		return nil, fmt.Errorf("%s has %q %d times; bring the bug up to date", b.file, b.right, n)
	}
	return bytes.Replace(source, []byte(b.right), []byte(b.wrong), 1), nil
}

var bugs = []bug{
	// A call that may have run is sent again, although nobody marked it safe.
	{"resend-unmarked", "rpcrdma/internal/requester/requester.go", "MayResend(r.call.Idempotent, ", "MayResend(true, "},
	// A call that was sent claims that it was not.
	{"hide-unknown-outcome", "rpcrdma/internal/requester/queue.go", "if r.copies > 0 {", "if r.copies > 1 {"},
	// A cancelled call returns while the server can reach its buffers.
	{"return-before-revoke", "rpcrdma/internal/requester/cancel.go", "case r.state == sent && !r.lends():", "case r.state == sent:"},
	// The end of the grace period hands buffers back with their keys alive.
	{"keep-keys-after-grace", "rpcrdma/internal/requester/cancel.go", "c.destroyKeys(r)", "error(nil)"},
	// A repeated receive completion passes for a new message.
	{"trust-repeated-receive", "rpcrdma/internal/link/recvqueue.go", " || !s.posted || s.id != id {", " {"},
	// A repeated completion of an invalidation frees its window twice.
	{"free-window-twice", "frwr/post.go", "r.state == invalidating && r.requestID() == c.ID", "true"},
	// Calls that wait for a lost connection never start a new one.
	{"forget-to-redial", "rpcrdma/line.go", "l.dialing, l.dialErr = false, nil", "l.dialErr = nil"},
	// A failed handshake keeps its queues.
	{"leak-failed-handshake", "rpcrdma/serverconn.go", "errors.Join(c.link.Close(), ", "errors.Join("},
	// The last call that a server accepted before it went away is sent again.
	{"resend-accepted-call", "rpcrdma/internal/requester/requester.go", "int32(r.ordinal-accepted) < 0", "int32(r.ordinal-accepted) < -1"},
	// A cancelled handler that still runs no longer counts against MaxHandlers.
	{"uncount-cancelled", "rpcrdma/internal/responder/cancel.go", "x.enter(orphaned)", "x.enter(orphaned)\nr.config.Handlers.Release(&x.handler)"},
	// With another server, a call that cannot be resent joins one whose cancellation ends the connection.
	{"share-with-lender", "rpcrdma/internal/requester/lending.go", "if r.call.Idempotent || c.risks[lending] == 0 {", "if true {"},

	// A resend that is told to wait moves to another slot, and its first copy is forgotten.
	{"resend-in-another-slot", "nfs4/sequence.go", "		if !maybeRunning && !refused(q.err, StatusDelay) {\n",
		"		if refused(q.err, StatusDelay) && len(q.footprint.changes) == 0 {\nq.footprint.reset()\nreturn\n}\nif !maybeRunning && !refused(q.err, StatusDelay) {\n"},
	// A change does not wait for a cancelled one on its file.
	{"overtake-cancelled-write", "nfs4/footprint.go", "if earlier.changesFile && ", "if false && "},
	// Nor does a call wait for a cancelled change of its name.
	{"overtake-cancelled-name", "nfs4/footprint.go", "return slices.ContainsFunc(some, ", "return false && slices.ContainsFunc(some, "},
	// A new session begins while calls of the old one are running.
	{"overtake-old-session", "nfs4/session.go", "refused(q.err, StatusDelay, StatusBackChannelBusy)", "refused(q.err, StatusBackChannelBusy)"},
	// A new verifier fails the file.
	{"fail-on-new-verifier", "nfs4/commit.go", "_, err = l.send(ctx, *e, how)", "err = Status(5)"},
	// A new verifier goes unnoticed.
	{"ignore-new-verifier", "nfs4/commit.go", "return e.serial <= covered && e.verifier == verifier", "return e.serial <= covered"},
	// Old data is written again over a stable write.
	{"rewrite-over-newer", "nfs4/writelog.go", "l.extents.cut(e.offset, e.end())", "l.extents.drop(func(x *extent) bool { return x.serial == e.serial && x.offset == e.offset })"},
	// A read after a restart misses what was written.
	{"read-before-restore", "nfs4/call.go", "!q.footprint.observes || ", "true || "},
	// A call holds its slot while it waits for others that need one.
	{"wait-with-a-slot", "nfs4/call.go", "		s.slots.release(slot, false)\n", "		if earlier == nil {\n_ = c.written.restore(ctx)\n}\ns.slots.release(slot, false)\n"},
	// The server's wish for fewer slots is ignored.
	{"ignore-slot-target", "nfs4/sequence.go", "min(enforced, target)", "max(enforced, target)"},
}
