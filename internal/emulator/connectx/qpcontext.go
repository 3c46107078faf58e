package connectx

// State is that of a queue pair.
//
//	by a Move     Reset -> Init -> RTR -> RTS, SendError -> RTS, any -> Error, any -> Reset
//	by a failure  RTS -> SendError (of a send, unless Reliable), any -> Error
type State uint8

// The states, with the firmware's values.
const (
	StateReset     State = 0
	StateInit      State = 1
	StateRTR       State = 2
	StateRTS       State = 3
	StateSendError State = 4
	StateError     State = 6
)

func (s State) String() string {
	return [...]string{"RESET", "INIT", "RTR", "RTS", "SQE", StateError: "ERR"}[s]
}

func (s State) receives() bool { return s >= StateRTR && s < StateError }

// Path is where a queue pair's packets go.
type Path struct {
	GID [16]byte
	// Source is an index in the address table.
	Source          uint8
	HopLimit, Class uint8
	FlowLabel       uint32
	Rate            uint8
	// These are for RoCE.
	MAC     [6]byte
	UDPPort uint16
	// These are for InfiniBand.
	LID             uint16
	PathBits, Level uint8
	Global          bool
}

// QPContext is the part of a queue pair that a Move can change.
type QPContext struct {
	State     State
	Migration uint8
	Domain    uint32
	Rights    Rights
	Port      uint8
	PKeyIndex uint16
	QKey      uint32

	Path                Path
	MTU                 uint8 // 1 is 256 bytes, and 5 is 4,096
	RemoteQP            uint32
	SendPSN, ReceivePSN uint32
	// The adapter rounds both depths up to a power of two.
	InitiatorDepth, ResponderResources int
	Timeout, Retries                   uint8
	RNRTimer, RNRRetries               uint8
	// ECE is the options that were agreed.
	ECE uint32
}

// Move is a command that changes a queue pair.
type Move uint8

const (
	ResetToInit Move = iota
	InitToInit
	InitToRTR
	RTRToRTS
	RTSToRTS
	SendErrorToRTS
	ToError
	ToReset
)

// Options names fields that a Move takes besides its own.
type Options uint32

// The options, with the firmware's values.
const (
	OptionRead      Options = 1 << 1
	OptionAtomic    Options = 1 << 2
	OptionWrite     Options = 1 << 3
	OptionPKeyIndex Options = 1 << 4
	OptionQKey      Options = 1 << 5
	OptionRNRTimer  Options = 1 << 6
	OptionMigration Options = 1 << 10
	OptionPort      Options = 1 << 16

	OptionRights = OptionRead | OptionAtomic | OptionWrite
)

var moves = [...]struct {
	from, to State
	always   Options
}{
	ResetToInit:    {StateReset, StateInit, OptionRights | OptionPKeyIndex | OptionQKey | OptionMigration | OptionPort},
	InitToInit:     {StateInit, StateInit, 0},
	InitToRTR:      {StateInit, StateRTR, OptionRNRTimer},
	RTRToRTS:       {StateRTR, StateRTS, 0},
	RTSToRTS:       {StateRTS, StateRTS, 0},
	SendErrorToRTS: {StateSendError, StateRTS, 0},
}

const largestMTU = 5

// Context returns the queue pair's present state.
func (q *QP) Context() QPContext { return q.context }

// Modify makes a move. It takes from the context only the move's own fields and
// the options, since a driver leaves the others zero.
func (q *QP) Modify(move Move, options Options, from *QPContext) error {
	switch {
	case move == ToError:
		q.fail()
	case move == ToReset:
		q.reset()
	case q.context.State != moves[move].from:
		return BadQPState
	case move == InitToRTR && (from.MTU == 0 || from.MTU > largestMTU || from.ResponderResources > MaxReadDepth),
		move == RTRToRTS && from.InitiatorDepth > MaxReadDepth:
		return BadParameter
	default:
		if move == ResetToInit && loadWord(q.sq.Record, recordSend) != 0 {
			q.violate(BadPlacement, "its record was not zeroed after a reset")
		}
		q.context.take(move, options|moves[move].always, from)
	}
	q.adapter.fabric.serve(q)
	return nil
}

func (c *QPContext) take(move Move, options Options, from *QPContext) {
	switch c.State = moves[move].to; move {
	case ResetToInit:
		c.Domain = from.Domain
	case InitToRTR:
		c.Path, c.MTU, c.RemoteQP = from.Path, from.MTU, from.RemoteQP
		c.ReceivePSN, c.ResponderResources = from.ReceivePSN, from.ResponderResources
	case RTRToRTS:
		c.SendPSN, c.InitiatorDepth = from.SendPSN, from.InitiatorDepth
		c.Timeout, c.Retries, c.RNRRetries = from.Timeout, from.Retries, from.RNRRetries
	}
	changed := RemoteRead.When(options&OptionRead != 0) | RemoteWrite.When(options&OptionWrite != 0) | RemoteAtomic.When(options&OptionAtomic != 0)
	c.Rights = c.Rights&^changed | from.Rights&changed
	takeIf(options&OptionPKeyIndex, &c.PKeyIndex, from.PKeyIndex)
	takeIf(options&OptionQKey, &c.QKey, from.QKey)
	takeIf(options&OptionRNRTimer, &c.RNRTimer, from.RNRTimer)
	takeIf(options&OptionMigration, &c.Migration, from.Migration)
	takeIf(options&OptionPort, &c.Port, from.Port)
}

// reset forgets all work, with no completions.
func (q *QP) reset() {
	q.sq = sendQueue{reporter: reporter{cq: q.sq.cq}, sendRing: q.sq.sendRing}
	q.receipts = reporter{cq: q.receipts.cq}
	q.rq.posted, q.rq.consumed = 0, 0
	q.context, q.peer, q.established, q.cut = QPContext{}, nil, false, false
}
