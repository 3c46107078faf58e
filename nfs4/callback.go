package nfs4

import (
	"bytes"
	"context"
	"sync"

	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// nfs_cb_opnum4.
const (
	cbGetAttr         opcode = 3
	cbRecall          opcode = 4
	cbRecallAny       opcode = 8
	cbRecallSlot      opcode = 10
	cbSequence        opcode = 11
	cbNotifyDeviceID  opcode = 14
	maxCallbackTagLen        = 256
)

// maxCallback fits the smallest inline threshold. A larger size would tell the
// server that callbacks may use chunks (RFC 8267, section 6.5.2).
const maxCallback = wire.InlineUnit - wire.MinLen

var callbackChannel = channel{maxRequest: maxCallback, maxReply: maxCallback, maxCachedReply: maxCallback, maxOps: 2, slots: 1}

// callbackSlot is the one slot of the back channel. No callback changes anything
// here, so a repeated one needs no cache to get the same answer.
type callbackSlot struct {
	mu       sync.Mutex
	session  *session
	sequence uint32
}

// serveCallback answers the server. The client holds no delegations or layouts,
// so there is little to say, but a server that gets no answer marks it as faulty.
func (c *Client) serveCallback(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	switch {
	case request.Program != callbackProgram:
		return oncrpc.ErrProgramUnavailable
	case request.Procedure == procNull:
		return nil
	case request.Procedure != procCompound:
		return oncrpc.ErrProcedureUnavailable
	}
	d := &request.Args
	tag, minor := d.Opaque(), d.Uint32()
	d.Uint32() // the identifier, which only NFSv4.0 uses
	ops := d.Uint32()
	if len(tag) > maxCallbackTagLen {
		return oncrpc.ErrGarbageArgs
	}
	var (
		status  Status
		done    uint32
		results oncrpc.Encoder
	)
	if minor != minorVersion {
		status = StatusMinorVersion
	}
	for ; done < ops && status == 0 && d.Err() == nil; done++ {
		var body oncrpc.Encoder
		code := opcode(d.Uint32())
		if status = c.runCallback(code, done, d, &body); status == StatusOpIllegal {
			code = opIllegal
		}
		results.Uint32(uint32(code))
		results.Uint32(uint32(status))
		results.FixedOpaque(body.Bytes())
	}
	reply.Uint32(uint32(status))
	reply.Opaque(tag)
	reply.Uint32(done)
	reply.FixedOpaque(results.Bytes())
	return nil
}

func (c *Client) runCallback(code opcode, position uint32, d *oncrpc.Decoder, result *oncrpc.Encoder) Status {
	switch {
	case code < cbGetAttr || code > cbNotifyDeviceID:
		return StatusOpIllegal
	case code == cbSequence && position == 0:
		return c.callbacks.sequenceResult(c.session.Load(), d, result)
	case code == cbSequence:
		return StatusSequencePos
	case position == 0:
		return StatusOpNotInSession
	case position >= callbackChannel.maxOps:
		return StatusTooManyOps
	case code == cbGetAttr || code == cbRecall:
		return StatusBadHandle // a delegation that came unasked has been returned
	case code == cbRecallAny:
		d.Uint32()
		d.FixedOpaque(4 * d.Count(4))
		return 0
	case code == cbRecallSlot:
		if highest := d.Uint32(); d.Err() == nil {
			c.session.Load().slots.setHighest(highest) // CB_SEQUENCE has found the session
		}
		return 0
	}
	return StatusNotSupp
}

func (b *callbackSlot) sequenceResult(s *session, d *oncrpc.Decoder, result *oncrpc.Encoder) Status {
	id, sequence, slotID := d.FixedOpaque(sessionIDLen), d.Uint32(), d.Uint32()
	d.Uint64() // the highest slot, and whether to cache
	for range d.Count(sessionIDLen + 4) {
		d.FixedOpaque(sessionIDLen)
		d.FixedOpaque(8 * d.Count(8)) // calls that this one refers to
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.session != s {
		b.session, b.sequence = s, 0
	}
	switch {
	case s == nil || !bytes.Equal(id, s.id[:]):
		return StatusBadSession
	case slotID != 0:
		return StatusBadSlot
	case sequence != b.sequence && sequence != b.sequence+1:
		return StatusMisordered
	}
	b.sequence = sequence
	result.FixedOpaque(id)
	result.Uint32(sequence)
	result.Uint32(slotID)
	result.Uint64(0) // the highest slot, and the highest wanted
	return 0
}
