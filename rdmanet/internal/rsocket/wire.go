// Package rsocket is the stream protocol of rdma-core's rsockets, without a device: its
// messages, and each direction's account of credits and buffers. It checks all that a peer says.
//
// Every message is an RDMA Write with immediate data. A receiver offers targets, which are
// pieces of its memory, and the sender fills them in order. The first target comes with the
// connection's private data. The receiver writes each later one into a list in the sender's
// memory. A data message also takes a credit, which stands for a posted receive.
package rsocket

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// ErrProtocol matches every error that a peer's message causes.
var ErrProtocol = errors.New("the peer broke the protocol of rsockets")

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

const (
	// EntrySize is that of a target on the wire.
	EntrySize = 16
	// ListLen is the entries of our list, and the most targets that we offer at once.
	ListLen  = 2
	ListSize = ListLen * EntrySize
	// Credits is what we grant.
	Credits = 224
	// MaxData is the most bytes that a message can announce.
	MaxData = 1<<kindShift - 1
)

// Target is memory that the peer may write to.
type Target struct {
	Addr     uint64
	Key, Len uint32
}

func (t Target) put(entry []byte, order binary.ByteOrder) {
	order.PutUint64(entry, t.Addr)
	order.PutUint32(entry[8:], t.Key)
	order.PutUint32(entry[12:], t.Len)
}

// parseTarget reads each byte once, since the peer can change a list at any time.
func parseTarget(entry []byte, order binary.ByteOrder) Target {
	return Target{order.Uint64(entry), order.Uint32(entry[8:]), order.Uint32(entry[12:])}
}

func (t Target) check() error {
	if t.Len == 0 || t.Addr+uint64(t.Len) < t.Addr {
		return violation("it offered %d bytes at %#x", t.Len, t.Addr)
	}
	return nil
}

// Hello is the private data of both sides.
type Hello struct {
	// BigEndian is the byte order of the entries in List.
	BigEndian bool
	Credits   uint16
	// List's Len counts entries.
	List, First Target
}

const (
	version       = 1
	flagBigEndian = 1
	listAt        = 8
	firstAt       = listAt + EntrySize
	helloSize     = firstAt + EntrySize
	leastCredits  = 4
)

// Bytes leaves out the flag for iomap, so the peer will map nothing.
func (h Hello) Bytes() []byte {
	b := make([]byte, helloSize)
	if b[0] = version; h.BigEndian {
		b[1] = flagBigEndian
	}
	binary.BigEndian.PutUint16(b[2:], h.Credits)
	h.List.put(b[listAt:], binary.BigEndian)
	h.First.put(b[firstAt:], binary.BigEndian)
	return b
}

// ParseHello takes private data, with any padding.
func ParseHello(b []byte) (Hello, error) {
	if len(b) < helloSize || b[0] != version {
		return Hello{}, violation("it speaks another protocol or version; check the port")
	}
	h := Hello{
		BigEndian: b[1]&flagBigEndian != 0, Credits: binary.BigEndian.Uint16(b[2:]),
		List: parseTarget(b[listAt:], binary.BigEndian), First: parseTarget(b[firstAt:], binary.BigEndian),
	}
	if h.Credits < leastCredits || h.List.Len < ListLen {
		return Hello{}, violation("it has %d credits and a list of %d targets", h.Credits, h.List.Len)
	}
	return h, h.First.check()
}

// Message is the immediate data: a kind in the top three bits, and a value.
type Message uint32

const (
	kindShift = 29
	// data announces its value's bytes in the present target.
	data Message = 0 << kindShift
	// update has the number of data messages, since the start and modulo 2^16, that the
	// receiver allows. It may bring an entry of the list.
	update  Message = 4 << kindShift
	control Message = 7 << kindShift

	// Disconnect says that its sender will neither write nor read again.
	Disconnect = control
	keepAlive  = control | 1
	// Shutdown says that its sender will not write again.
	Shutdown = control | 2
)

// Write is a message to send, and where its bytes go, if it has any.
type Write struct {
	Message Message
	Addr    uint64
	Key     uint32
}
