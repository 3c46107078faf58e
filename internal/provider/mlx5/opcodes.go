package mlx5

import (
	"math"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// The adapter's opcodes. Windows are bound and invalidated by the same one,
// user-mode memory registration.
const (
	opSendInvalidate = 0x01
	opWrite          = 0x08
	opWriteImm       = 0x09
	opSend           = 0x0a
	opSendImm        = 0x0b
	opRead           = 0x10
	opCompareSwap    = 0x11
	opFetchAdd       = 0x12
	opUMR            = 0x25
)

// The flags of a control segment.
const (
	controlSolicited  = 0x02
	controlSignal     = 0x08
	controlSmallFence = 0x20
	controlFence      = 0x80 // includes the small fence
)

// body is what follows a request's control segment.
type body uint8

const (
	bodyRefused  body = iota
	bodyData          // data
	bodyRemote        // remote address, data
	bodyAtomic        // remote address, operands, data
	bodyDatagram      // address vector, data
	bodyBind
	bodyInvalidate
)

// afterUMR joins the send flags of the request that follows a bind or an
// invalidation, even in a later post. That request needs the small fence.
const afterUMR = provider.SendFlags + 1

// form is how one opcode is encoded.
type form struct {
	// opcode is in its place in the control segment's first word.
	opcode uint64
	// immMask and keyMask pick the control segment's last field.
	immMask, keyMask uint32
	body             body
	// headerSize is that of all segments before the data.
	headerSize uint8
	mayInline  bool
	// completes is remembered for each request, since the completions of a
	// bind and an invalidation look alike.
	completes work.Opcode
	// next is afterUMR or 0.
	next work.SendFlags
}

type formTable [math.MaxUint8 + 1]*form

const whole = math.MaxUint32

var connectedForms = [...]form{
	work.OpSend:            {opcode: opSend, body: bodyData, completes: work.OpSend, mayInline: true},
	work.OpSendImm:         {opcode: opSendImm, body: bodyData, completes: work.OpSend, mayInline: true, immMask: whole},
	work.OpSendInvalidate:  {opcode: opSendInvalidate, body: bodyData, completes: work.OpSend, mayInline: true, keyMask: whole},
	work.OpWrite:           {opcode: opWrite, body: bodyRemote, completes: work.OpWrite, mayInline: true},
	work.OpWriteImm:        {opcode: opWriteImm, body: bodyRemote, completes: work.OpWrite, mayInline: true, immMask: whole},
	work.OpRead:            {opcode: opRead, body: bodyRemote, completes: work.OpRead},
	work.OpCompareSwap:     {opcode: opCompareSwap, body: bodyAtomic, completes: work.OpCompareSwap},
	work.OpFetchAdd:        {opcode: opFetchAdd, body: bodyAtomic, completes: work.OpFetchAdd},
	work.OpBind:            {opcode: opUMR, body: bodyBind, completes: work.OpBind, keyMask: whole, next: afterUMR},
	work.OpLocalInvalidate: {opcode: opUMR, body: bodyInvalidate, completes: work.OpLocalInvalidate, keyMask: whole, next: afterUMR},
}

var headerSegments = [...]uint8{
	bodyData: 1, bodyRemote: 2, bodyAtomic: 3, bodyDatagram: datagramSegments, bodyBind: bindSegments, bodyInvalidate: invalidateSegments,
}

var forms = [...]*formTable{provider.RC: formsOf(provider.RC), provider.UC: formsOf(provider.UC), provider.UD: formsOf(provider.UD)}

func formsOf(transport provider.Transport) *formTable {
	var carried formTable
	for op, refused := 0, new(form); op < len(carried); op++ {
		carried[op] = refused
	}
	for op, f := range connectedForms {
		if transport.Opcodes()>>op&1 == 0 {
			continue
		}
		if transport == provider.UD {
			f.body = bodyDatagram
		}
		f.opcode, f.headerSize = f.opcode<<32, headerSegments[f.body]*segmentSize
		carried[op] = &f
	}
	return &carried
}

// controlTable has, for each set of send flags and afterUMR, the control flags
// in their place in the control segment's second word.
type controlTable [2 * afterUMR]uint64

var signalOnRequest, signalAlways = newControlTable(0), newControlTable(controlSignal)

func newControlTable(always uint32) (t controlTable) {
	for flags := range work.SendFlags(len(t)) {
		control := always
		if flags&work.Signaled != 0 {
			control |= controlSignal
		}
		if flags&work.Solicited != 0 {
			control |= controlSolicited
		}
		if flags&work.Fence != 0 {
			control |= controlFence
		} else if flags&afterUMR != 0 {
			control |= controlSmallFence
		}
		t[flags] = join(control, 0)
	}
	return t
}
