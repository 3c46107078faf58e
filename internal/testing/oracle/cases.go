package oracle

import "github.com/verbena-rdma/verbena/uverbs"

// Case is something that a walk has met. Type and Op are set for Posted and
// Straddled.
type Case struct {
	What What
	Type uverbs.QPType
	Op   uverbs.Opcode
}

// What is a kind of Case.
type What string

// The kinds of Case.
const (
	Posted     What = "a request was posted"
	Straddled  What = "a request wrapped around its ring"
	Refused    What = "a request was refused"
	Failed     What = "a request failed"
	OutOfOrder What = "shared receives completed out of order"
	Reset      What = "a queue pair was reset"
	Replaced   What = "a queue pair was replaced"
	SendWrap   What = "a send counter wrapped at 16 bits"
	RecvWrap   What = "a receive counter wrapped at 16 bits"
	SharedWrap What = "an SRQ's counter wrapped at 16 bits"
	CQWrap     What = "a CQ's counter wrapped at 24 bits"
)

func (w *Walk) seeWrap(what What, before, after uint32) {
	if after < before {
		w.Seen[Case{What: what}]++
	}
}
