//go:build linux

package differential

import "github.com/verbena-rdma/verbena/uverbs"

// qpModel knows enough of a queue pair to make most moves good ones.
type qpModel struct {
	kind  uverbs.QPType
	state uverbs.QPState
}

const (
	toInit     = uverbs.AttrPKeyIndex | uverbs.AttrPort
	toRTR      = uverbs.AttrPath | uverbs.AttrPathMTU | uverbs.AttrDestQPNum | uverbs.AttrRecvPSN
	retryTimes = uverbs.AttrTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries
)

// needed is what a move up to a state needs.
var needed = map[qpModel]uverbs.QPAttrMask{
	{uverbs.RC, uverbs.StateInit}: toInit | uverbs.AttrAccess,
	{uverbs.UC, uverbs.StateInit}: toInit | uverbs.AttrAccess,
	{uverbs.UD, uverbs.StateInit}: toInit | uverbs.AttrQKey,
	{uverbs.RC, uverbs.StateRTR}:  toRTR | uverbs.AttrResponderResources | uverbs.AttrMinRNRTimer,
	{uverbs.UC, uverbs.StateRTR}:  toRTR,
	{uverbs.RC, uverbs.StateRTS}:  uverbs.AttrSendPSN | uverbs.AttrInitiatorDepth | retryTimes,
	{uverbs.UC, uverbs.StateRTS}:  uverbs.AttrSendPSN,
	{uverbs.UD, uverbs.StateRTS}:  uverbs.AttrSendPSN,
}

// extras are those that some moves allow.
var extras = []uverbs.QPAttrMask{
	uverbs.AttrCurrentState, uverbs.AttrAccess, uverbs.AttrPKeyIndex, uverbs.AttrPort, uverbs.AttrQKey, uverbs.AttrAltPath,
	uverbs.AttrMinRNRTimer, uverbs.AttrMigration,
}

// move is mostly the next step towards RTS.
func (m *qpModel) move(l *log) (to uverbs.QPState, mask uverbs.QPAttrMask) {
	switch to = m.state + 1; {
	case l.IntN(6) == 0:
		to = uverbs.QPState(l.IntN(int(uverbs.StateError) + 1))
	case m.state == uverbs.StateError:
		to = uverbs.StateReset
	case m.state >= uverbs.StateRTS:
		to = uverbs.StateRTS
	}
	if mask = uverbs.AttrState; to > m.state {
		mask |= needed[qpModel{m.kind, to}]
	}
	if to == m.state || l.IntN(4) == 0 {
		mask |= oneOf(l, extras...)
	}
	return to, usually(l, mask, mask^1<<l.IntN(23), mask&^uverbs.AttrState)
}
