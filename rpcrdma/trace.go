package rpcrdma

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"

	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// EventKind says what an [Event] reports.
type EventKind uint8

// The kinds of event, with the fields that each sets beside Peer.
const (
	Connected         EventKind = iota // a connection is up
	Reconnected                        // a client has replaced its connection
	Disconnected                       // a connection has ended: Err
	Refused                            // a server turned a connection away: Err
	CallSent                           // XID, Size
	CallResent                         // a CallSent is not the call's first: XID
	CallEnded                          // XID, Err
	CallCancelled                      // XID, Err
	CreditStall                        // calls begin to wait for credits: Size is the grant
	MemoryStall                        // calls begin to wait for memory: XID
	ReadChunk                          // a bulk argument is offered or fetched: XID, Size
	LongCall                           // so is a whole call: XID, Size
	WriteChunk                         // a buffer for a result is offered or filled: XID, Size
	ReplyChunk                         // so is one for a whole reply: XID, Size
	Bound                              // a window opens a buffer: XID, Key, Size
	Registered                         // a registration opens a buffer: XID, Key, Size
	Revoked                            // this side has ended a key: XID, Key
	RemoteInvalidated                  // a reply has ended a key: XID, Key
	CallReceived                       // XID, Size
	ReplySent                          // XID, Size
	ErrorSent                          // a call was answered with RDMA_ERROR: XID, Err
	Dropped                            // a message was ignored: XID, Size, Err
	CancelReceived                     // the peer has cancelled a call that this side still had: XID
	GoingAway                          // a server takes no more calls on a connection: Size is how many it took
	HandlerFailed                      // a handler panicked or returned an unexpected error: XID
	eventKinds
)

// The parts of a connection count by trace.Kind, which lists the same.
var _ = [1]int{}[eventKinds-EventKind(trace.Kinds)]

var eventNames = [eventKinds]string{
	"connected", "reconnected", "disconnected", "refused", "call sent", "call resent", "call ended", "call cancelled",
	"credit stall", "memory stall", "read chunk", "long call", "write chunk", "reply chunk", "bound", "registered",
	"revoked", "remote invalidated", "call received", "reply sent", "error sent", "dropped",
	"cancel received", "going away", "handler failed",
}

func (k EventKind) String() string {
	if k >= eventKinds {
		return fmt.Sprintf("EventKind(%d)", uint8(k))
	}
	return eventNames[k]
}

// Event is a copy of what happened, and refers to no call or buffer. A trace
// hook runs while its connection is locked, and for several
// connections at once: it must be brief, and must not use the client or server.
type Event struct {
	Kind     EventKind
	Peer     netip.AddrPort
	XID, Key uint32
	Size     int
	Err      error
}

// SlogTrace returns a trace hook that logs the events of connections at the
// level Info, and all others at Debug.
func SlogTrace(logger *slog.Logger) func(Event) {
	return func(event Event) {
		level := slog.LevelDebug
		if event.Kind <= Refused || event.Kind == GoingAway {
			level = slog.LevelInfo
		}
		if !logger.Enabled(context.Background(), level) {
			return
		}
		attrs := []slog.Attr{slog.String("peer", event.Peer.String())}
		if event.XID != 0 {
			attrs = append(attrs, slog.String("xid", fmt.Sprintf("%#08x", event.XID)))
		}
		if event.Key != 0 {
			attrs = append(attrs, slog.String("key", fmt.Sprintf("%#08x", event.Key)))
		}
		if event.Size != 0 {
			attrs = append(attrs, slog.Int("size", event.Size))
		}
		if event.Err != nil {
			attrs = append(attrs, slog.Any("error", event.Err))
		}
		logger.LogAttrs(context.Background(), level, event.Kind.String(), attrs...)
	}
}

// Stats counts the events of a client or a server since it began, whether or
// not they are traced.
type Stats struct {
	Connections, Reconnects, Disconnects, Refusals uint64
	// Calls were made by this side and have ended. Served came from the peer.
	Calls, Resends, Cancellations, Served uint64
	CreditStalls, MemoryStalls            uint64

	ReadChunks, LongCalls, WriteChunks, ReplyChunks uint64
	// Each key is made by a bind or a registration, and is ended by this side
	// or, with a remote invalidation, by the server.
	Binds, Registrations, Revocations, RemoteInvalidations uint64

	ErrorsSent, Dropped uint64
	// FailedHandlers panicked or returned an unexpected error. CancelledByPeer counts
	// calls that this side still had when their caller gave up.
	FailedHandlers, CancelledByPeer uint64
	// The bytes of messages and of their chunks.
	BytesSent, BytesReceived uint64

	// The rest is the state of this moment. InFlight is the calls that a client's callers
	// wait for, or that a server's connections hold. Pinned is the bytes registered for
	// messages and bulk data.
	InFlight int
	Pinned   int64
	// A server's use of MaxBuffered and MaxHandlers.
	Buffered int64
	Handlers int
}

func newStats(counts *trace.Counts) Stats {
	c := &counts.Events
	return Stats{
		Connections: c[Connected], Reconnects: c[Reconnected], Disconnects: c[Disconnected], Refusals: c[Refused],
		Calls: c[CallEnded], Resends: c[CallResent], Cancellations: c[CallCancelled], Served: c[CallReceived],
		CreditStalls: c[CreditStall], MemoryStalls: c[MemoryStall],
		ReadChunks: c[ReadChunk], LongCalls: c[LongCall], WriteChunks: c[WriteChunk], ReplyChunks: c[ReplyChunk],
		Binds: c[Bound], Registrations: c[Registered], Revocations: c[Revoked], RemoteInvalidations: c[RemoteInvalidated],
		ErrorsSent: c[ErrorSent], Dropped: c[Dropped], FailedHandlers: c[HandlerFailed], CancelledByPeer: c[CancelReceived],
		BytesSent: counts.Sent, BytesReceived: counts.Received,
	}
}

func newRecorder(hook func(Event)) trace.Recorder {
	if hook == nil {
		return trace.NewRecorder(nil)
	}
	return trace.NewRecorder(func(kind trace.Kind, peer netip.AddrPort, xid, key uint32, size int, err error) {
		hook(Event{Kind: EventKind(kind), Peer: peer, XID: xid, Key: key, Size: size, Err: err})
	})
}
