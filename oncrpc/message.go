package oncrpc

import "encoding/binary"

// The words of an RPC message (RFC 5531, section 9).
const (
	rpcVersion = 2

	directionCall  = 0
	directionReply = 1

	replyAccepted = 0
	replyDenied   = 1

	acceptSuccess              = 0
	acceptProgramUnavailable   = 1
	acceptProgramMismatch      = 2
	acceptProcedureUnavailable = 3
	acceptGarbageArgs          = 4
	acceptSystemError          = 5

	deniedRPCMismatch = 0
	deniedAuthError   = 1
)

// Sizes of the headers with AUTH_NONE for credential and verifier.
const (
	fixedCallHeader  = 6 * unit // before the credential
	plainCallHeader  = 10 * unit
	plainReplyHeader = 6 * unit
)

// Direction tells a call from a reply.
type Direction uint8

// The answers of [Peek].
const (
	NotRPC Direction = iota
	CallMessage
	ReplyMessage
)

// Peek returns a message's transaction ID and direction. It is for transports.
func Peek(message []byte) (xid uint32, direction Direction) {
	if len(message) < 2*unit {
		return 0, NotRPC
	}
	switch binary.BigEndian.Uint32(message[unit:]) {
	case directionCall:
		direction = CallMessage
	case directionReply:
		direction = ReplyMessage
	}
	return binary.BigEndian.Uint32(message), direction
}

func putWords(dst []byte, first, second uint32) {
	binary.BigEndian.PutUint64(dst, uint64(first)<<32|uint64(second))
}

func appendWords(dst []byte, first, second uint32) []byte {
	return binary.BigEndian.AppendUint64(dst, uint64(first)<<32|uint64(second))
}
