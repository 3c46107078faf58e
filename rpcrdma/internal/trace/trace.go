// Package trace counts the events of a client or a connection, and passes them to a hook.
package trace

import "net/netip"

// Kind is rpcrdma.EventKind, which describes each.
type Kind uint8

const (
	Connected Kind = iota
	Reconnected
	Disconnected
	Refused
	CallSent
	CallResent
	CallEnded
	CallCancelled
	CreditStall
	MemoryStall
	ReadChunk
	LongCall
	WriteChunk
	ReplyChunk
	Bound
	Registered
	Revoked
	RemoteInvalidated
	CallReceived
	ReplySent
	ErrorSent
	Dropped
	CancelReceived
	GoingAway
	HandlerFailed
	Kinds
)

// Counts is the events by kind, and the bytes of messages and chunks.
type Counts struct {
	Events         [Kinds]uint64
	Sent, Received uint64
}

func (c *Counts) Add(other *Counts) {
	for kind, n := range other.Events {
		c.Events[kind] += n
	}
	c.Sent, c.Received = c.Sent+other.Sent, c.Received+other.Received
}

// Hook takes each event.
type Hook func(kind Kind, peer netip.AddrPort, xid, key uint32, size int, err error)

// Recorder is guarded by its owner's lock.
type Recorder struct {
	counts Counts
	hook   Hook
	peer   netip.AddrPort
}

// NewRecorder takes a nil hook too.
func NewRecorder(hook Hook) Recorder { return Recorder{hook: hook} }

func (r *Recorder) SetPeer(peer netip.AddrPort) { r.peer = peer }
func (r *Recorder) Peer() netip.AddrPort        { return r.peer }
func (r *Recorder) Counts() *Counts             { return &r.counts }
func (r *Recorder) AddSent(n int)               { r.counts.Sent += uint64(n) }
func (r *Recorder) AddReceived(n int)           { r.counts.Received += uint64(n) }

func (r *Recorder) Note(kind Kind, xid, key uint32, size int, err error) {
	r.counts.Events[kind]++
	if r.hook != nil {
		r.emit(kind, xid, key, size, err)
	}
}

// emit is apart so that Note is inlined.
//
//go:noinline
func (r *Recorder) emit(kind Kind, xid, key uint32, size int, err error) {
	r.hook(kind, r.peer, xid, key, size, err)
}
