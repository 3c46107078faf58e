package explore

import (
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// messageKind is what a Send carries.
type messageKind string

const (
	otherWork        messageKind = ""
	callMessage      messageKind = "call"
	cancelMessage    messageKind = "message Cancel"
	shrinkMessage    messageKind = "message Shrink"
	goingAwayMessage messageKind = "message GoingAway"
	growMessage      messageKind = "message Grow"

	controlProgram = 0x3f565242
)

var controlProcedures = map[uint32]messageKind{1: cancelMessage, 2: shrinkMessage, 3: goingAwayMessage, 4: growMessage}

func (k messageKind) isControl() bool { return k != otherWork && k != callMessage }

func classify(work connectx.Work) messageKind {
	if work.Op != connectx.OpSend || work.Flushed {
		return otherWork
	}
	var h wire.Header
	payload, err := h.Parse(work.Data)
	if _, direction := oncrpc.Peek(payload); err != nil || direction != oncrpc.CallMessage && len(h.Reads) == 0 {
		return otherWork
	}
	var request oncrpc.Request
	if request.Parse(payload); request.Program == controlProgram {
		return controlProcedures[request.Procedure]
	}
	return callMessage
}
