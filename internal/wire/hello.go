package wire

import (
	"bytes"
)

// The private data of RFC 8797.
const (
	helloMagic   = "\xf6\xab\x0e\x18"
	helloVersion = 1
	helloLen     = 8

	flagRemoteInvalidation = 1

	// controlMagic follows those eight bytes, as section 5.2 allows, and then a grant.
	controlMagic = "VRB1"

	// InlineUnit is the step of an inline size, and the size that a peer has
	// unless it says otherwise.
	InlineUnit = 1024
)

// Hello is what a side says of itself when it connects.
type Hello struct {
	RemoteInvalidation bool
	// SendSize and RecvSize are multiples of InlineUnit, up to 256 of them.
	SendSize, RecvSize int
	// Control says that it is Verbena, and takes control messages. It then has receives
	// posted for Grant calls, from 0 to 255.
	Control bool
	Grant   int
}

// Bytes returns the private data.
func (h Hello) Bytes() []byte {
	var flags byte
	if h.RemoteInvalidation {
		flags = flagRemoteInvalidation
	}
	data := append([]byte(helloMagic), helloVersion, flags, byte(h.SendSize/InlineUnit-1), byte(h.RecvSize/InlineUnit-1))
	if h.Control {
		data = append(append(data, controlMagic...), byte(h.Grant))
	}
	return data
}

// ParseHello finds a Hello in private data, which other protocols may precede
// and which the connection manager pads. Without one, the defaults hold.
func ParseHello(data []byte) Hello {
	at := bytes.Index(data, []byte(helloMagic))
	if at < 0 || len(data)-at < helloLen {
		return Hello{SendSize: InlineUnit, RecvSize: InlineUnit}
	}
	var fields [word]byte
	copy(fields[:], data[at+len(helloMagic):])
	if fields[0] != helloVersion {
		return ParseHello(nil)
	}
	h := Hello{
		RemoteInvalidation: fields[1]&flagRemoteInvalidation != 0,
		SendSize:           (int(fields[2]) + 1) * InlineUnit,
		RecvSize:           (int(fields[3]) + 1) * InlineUnit,
	}
	if rest, ours := bytes.CutPrefix(data[at+helloLen:], []byte(controlMagic)); ours && len(rest) > 0 {
		h.Control, h.Grant = true, int(rest[0])
	}
	return h
}
