package work

import "strconv"

// Opcode is the kind of a request, or of its completion.
type Opcode uint8

const (
	// OpSend delivers a message into the peer's next receive.
	OpSend Opcode = iota
	// OpSendImm is OpSend with immediate data.
	OpSendImm
	// OpSendInvalidate is OpSend that also ends one of the peer's window keys.
	OpSendInvalidate
	// OpWrite writes to the peer's memory.
	OpWrite
	// OpWriteImm is OpWrite that also completes the peer's next receive.
	OpWriteImm
	// OpRead reads the peer's memory.
	OpRead
	// OpCompareSwap replaces 8 aligned bytes of the peer's, if they match.
	OpCompareSwap
	// OpFetchAdd adds to 8 aligned bytes of the peer's.
	OpFetchAdd
	// OpBind binds a memory window.
	OpBind
	// OpLocalInvalidate ends the key of a bound window.
	OpLocalInvalidate
	// OpRecv is the completion of a receive by any kind of send.
	OpRecv
	// OpRecvWriteImm is the completion of a receive by OpWriteImm.
	OpRecvWriteImm
)

var opcodeNames = [...]string{
	OpSend:            "send",
	OpSendImm:         "send with immediate",
	OpSendInvalidate:  "send with invalidate",
	OpWrite:           "write",
	OpWriteImm:        "write with immediate",
	OpRead:            "read",
	OpCompareSwap:     "compare and swap",
	OpFetchAdd:        "fetch and add",
	OpBind:            "bind",
	OpLocalInvalidate: "local invalidate",
	OpRecv:            "receive",
	OpRecvWriteImm:    "receive of a write with immediate",
}

func (op Opcode) String() string {
	if int(op) < len(opcodeNames) {
		return opcodeNames[op]
	}
	return "opcode " + strconv.Itoa(int(op))
}
