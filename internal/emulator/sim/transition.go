package sim

import "github.com/verbena-rdma/verbena/internal/emulator/connectx"

// qpState is the kernel's enum ib_qp_state.
type qpState uint8

const (
	stateReset qpState = iota
	stateInit
	stateRTR
	stateRTS
	stateDrained
	stateSendError
	stateError
)

var statesOfAdapter = [...]qpState{
	connectx.StateReset: stateReset, connectx.StateInit: stateInit, connectx.StateRTR: stateRTR,
	connectx.StateRTS: stateRTS, connectx.StateSendError: stateSendError, connectx.StateError: stateError,
}

// The kernel's enum ib_qp_attr_mask.
const (
	setState = 1 << iota
	setCurrentState
	setDrainedEvent
	setAccess
	setPKey
	setPort
	setQKey
	setPath
	setMTU
	setTimeout
	setRetries
	setRNRRetries
	setReceivePSN
	setInitiatorDepth
	setAlternatePath
	setRNRTimer
	setSendPSN
	setResponderResources
	setMigration
	setCapacity
	setDestination

	standardAttributes = 1<<iota - 1
)

// transition is a change of state: the attributes that the core needs and
// allows, by transport, and the command that the driver then gives.
type transition struct {
	required, optional [3]uint32
	move               connectx.Move
}

const (
	toInit         = setPKey | setPort
	toRTR          = setPath | setMTU | setDestination | setReceivePSN
	connectedExtra = setAlternatePath | setAccess
	sendingExtra   = setCurrentState | connectedExtra | setMigration
	retryCounts    = setTimeout | setRetries | setRNRRetries
)

var (
	initAttributes = [3]uint32{toInit | setAccess, toInit | setAccess, toInit | setQKey}
	whileSending   = [3]uint32{sendingExtra | setRNRTimer, sendingExtra, setCurrentState | setQKey}
)

// transitions is the kernel's qp_state_table, as far as mlx5 has commands for
// it: there is none that drains. The moves to RESET and ERR are left out.
var transitions = map[[2]qpState]transition{
	{stateReset, stateInit}: {required: initAttributes, move: connectx.ResetToInit},
	{stateInit, stateInit}:  {optional: initAttributes, move: connectx.InitToInit},
	{stateInit, stateRTR}: {
		required: [3]uint32{toRTR | setResponderResources | setRNRTimer, toRTR, 0},
		optional: [3]uint32{connectedExtra | setPKey, connectedExtra | setPKey, setPKey | setQKey},
		move:     connectx.InitToRTR,
	},
	{stateRTR, stateRTS}: {
		required: [3]uint32{setSendPSN | retryCounts | setInitiatorDepth, setSendPSN, setSendPSN},
		optional: whileSending,
		move:     connectx.RTRToRTS,
	},
	{stateRTS, stateRTS}:       {optional: whileSending, move: connectx.RTSToRTS},
	{stateSendError, stateRTS}: {optional: [3]uint32{0, setCurrentState | setAccess, setCurrentState | setQKey}, move: connectx.SendErrorToRTS},
}

// moveFor returns the command for a change of state, if it is allowed with a mask.
func moveFor(transport connectx.Transport, from, to qpState, mask uint32) (move connectx.Move, allowed bool) {
	t, known := transitions[[2]qpState{from, to}]
	switch to {
	case stateReset:
		t, known = transition{move: connectx.ToReset}, true
	case stateError:
		t, known = transition{move: connectx.ToError}, from != stateReset
	}
	required := t.required[transport]
	return t.move, known && mask&required == required && mask&^(required|t.optional[transport]|setState) == 0
}

// optionsFor returns what a command takes besides its own fields.
func optionsFor(transport connectx.Transport, mask uint32) (options connectx.Options) {
	rights := connectx.OptionRights
	if transport != connectx.Reliable {
		rights = connectx.OptionWrite
	}
	for bits, option := range map[uint32]connectx.Options{
		setAccess | setResponderResources: rights, setPKey: connectx.OptionPKeyIndex, setPort: connectx.OptionPort,
		setQKey: connectx.OptionQKey, setRNRTimer: connectx.OptionRNRTimer, setMigration: connectx.OptionMigration,
	} {
		if mask&bits != 0 {
			options |= option
		}
	}
	return options
}
