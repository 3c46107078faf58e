package rsocket

import "encoding/binary"

// PeerState is how far the peer has closed. It only moves on.
//
//	Open ─▶ DoneWriting ─▶ Closed
//	  └──────────────────────▲
type PeerState uint8

const (
	Open PeerState = iota
	DoneWriting
	Closed
)

// Flow is the state of one connection.
type Flow struct {
	In   Inflow
	Out  Outflow
	Peer PeerState
}

// Greet returns our Hello. list names the memory that Begin will be given.
func (f *Flow) Greet(list, first Target) Hello {
	f.In.offer(first.Len)
	f.In.limit, list.Len = Credits, ListLen
	return Hello{Credits: Credits, List: list, First: first}
}

// Begin takes what ParseHello returned, and the memory of our list.
func (f *Flow) Begin(peer Hello, list []byte) {
	f.In.list, f.In.order = peer.List, binary.ByteOrder(binary.LittleEndian)
	if peer.BigEndian {
		f.In.order = binary.BigEndian
	}
	f.Out = Outflow{list: list, granted: int(peer.Credits), credits: int(peer.Credits), limit: peer.Credits, known: 1}
	f.Out.targets[0] = peer.First
}

// Receive takes a message, and the number of bytes that the device saw it write.
// After an error the connection must end.
func (f *Flow) Receive(m Message, written uint32) error {
	switch kind, value := m&^MaxData, uint32(m&MaxData); {
	case kind == data && f.Peer != Open:
		return violation("it sent data after the end of its stream")
	case kind == data && value != written:
		return violation("it announced %d bytes, and wrote %d", value, written)
	case kind == data:
		return f.In.fill(value)
	case kind == update:
		return f.Out.update(uint16(value), written)
	case m == Shutdown:
		f.Peer = max(f.Peer, DoneWriting)
	case m == Disconnect:
		f.Peer = Closed
	case m != keepAlive:
		return violation("it sent the unknown message %#x", uint32(m))
	}
	return nil
}
