package rpcrdma

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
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
	MemoryStall                        // calls begin to wait for locked memory: XID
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
	eventKinds
)

var eventNames = [eventKinds]string{
	"connected", "reconnected", "disconnected", "refused", "call sent", "call resent", "call ended", "call cancelled",
	"credit stall", "memory stall", "read chunk", "long call", "write chunk", "reply chunk", "bound", "registered",
	"revoked", "remote invalidated", "call received", "reply sent", "error sent", "dropped",
}

func (k EventKind) String() string {
	if k >= eventKinds {
		return fmt.Sprintf("EventKind(%d)", uint8(k))
	}
	return eventNames[k]
}

// Event is a copy of what happened, and refers to no call or buffer. A trace
// hook runs while its connection is locked, and on a server for many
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
		if event.Kind <= Refused {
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
}

type counts [eventKinds]uint64

func (c *counts) add(other *counts) {
	for kind, n := range other {
		c[kind] += n
	}
}

func (c *counts) stats() Stats {
	return Stats{
		Connections: c[Connected], Reconnects: c[Reconnected], Disconnects: c[Disconnected], Refusals: c[Refused],
		Calls: c[CallEnded], Resends: c[CallResent], Cancellations: c[CallCancelled], Served: c[CallReceived],
		CreditStalls: c[CreditStall], MemoryStalls: c[MemoryStall],
		ReadChunks: c[ReadChunk], LongCalls: c[LongCall], WriteChunks: c[WriteChunk], ReplyChunks: c[ReplyChunk],
		Binds: c[Bound], Registrations: c[Registered], Revocations: c[Revoked], RemoteInvalidations: c[RemoteInvalidated],
		ErrorsSent: c[ErrorSent], Dropped: c[Dropped],
	}
}

// recorder counts and traces events, under its owner's lock.
type recorder struct {
	counts counts
	trace  func(Event)
	peer   netip.AddrPort
}

func (r *recorder) note(kind EventKind, xid, key uint32, size int, err error) {
	if r.counts[kind]++; r.trace != nil {
		r.emit(kind, xid, key, size, err)
	}
}

// emit is apart so that note is inlined.
//
//go:noinline
func (r *recorder) emit(kind EventKind, xid, key uint32, size int, err error) {
	r.trace(Event{Kind: kind, Peer: r.peer, XID: xid, Key: key, Size: size, Err: err})
}
