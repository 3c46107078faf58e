package uverbs

import "fmt"

// transition holds, for each QPType, the attributes that a move needs and those
// that it may take besides (IBTA volume 1, "Modify Queue Pair").
type transition struct{ required, optional [UD + 1]QPAttrMask }

type move struct{ from, to QPState }

const (
	attrsInit      = AttrPKeyIndex | AttrPort
	attrsPeer      = AttrPath | AttrPathMTU | AttrDestQPNum | AttrRecvPSN
	attrsRetry     = AttrTimeout | AttrRetries | AttrRNRRetries | AttrInitiatorDepth
	attrsResponder = AttrResponderResources | AttrMinRNRTimer
	attrsAlternate = AttrAccess | AttrAltPath
)

var (
	initAttrs = [...]QPAttrMask{RC: attrsInit | AttrAccess, UC: attrsInit | AttrAccess, UD: attrsInit | AttrQKey}
	rtsAttrs  = [...]QPAttrMask{
		RC: AttrCurrentState | attrsAlternate | AttrMigration | AttrMinRNRTimer,
		UC: AttrCurrentState | attrsAlternate | AttrMigration,
		UD: AttrCurrentState | AttrQKey,
	}
)

// Besides these, any state moves to RESET, and any but that to ERROR.
var transitions = map[move]transition{
	{StateReset, StateInit}: {required: initAttrs},
	{StateInit, StateInit}:  {optional: initAttrs},
	{StateInit, StateRTR}: {
		required: [...]QPAttrMask{RC: attrsPeer | attrsResponder, UC: attrsPeer, UD: 0},
		optional: [...]QPAttrMask{RC: attrsAlternate | AttrPKeyIndex, UC: attrsAlternate | AttrPKeyIndex, UD: AttrPKeyIndex | AttrQKey},
	},
	{StateRTR, StateRTS}: {required: [...]QPAttrMask{RC: AttrSendPSN | attrsRetry, UC: AttrSendPSN, UD: AttrSendPSN}, optional: rtsAttrs},
	{StateRTS, StateRTS}: {optional: rtsAttrs},
	{StateRTS, StateSQD}: {optional: [...]QPAttrMask{AttrNotifyDrained, AttrNotifyDrained, AttrNotifyDrained}},
	{StateSQD, StateRTS}: {optional: rtsAttrs},
	{StateSQD, StateSQD}: {optional: [...]QPAttrMask{
		RC: attrsInit | AttrPath | attrsRetry | attrsResponder | attrsAlternate | AttrMigration,
		UC: AttrPKeyIndex | AttrPath | attrsAlternate | AttrMigration,
		UD: AttrPKeyIndex | AttrQKey,
	}},
	{StateSQE, StateRTS}: {optional: [...]QPAttrMask{UC: AttrCurrentState | AttrAccess, UD: AttrCurrentState | AttrQKey}},
}

// check says what is wrong with a move, where the kernel says only EINVAL.
func (m move) check(qpType QPType, mask QPAttrMask) error {
	rule, listed := transitions[m]
	if !listed && m.to != StateReset && (m.to != StateError || m.from == StateReset) {
		return fmt.Errorf("%w: there is no move from %v to %v; the order is RESET, INIT, RTR, RTS", ErrWrongState, m.from, m.to)
	}
	if missing := rule.required[qpType] &^ mask; missing != 0 {
		return invalid("moving a %v queue pair from %v to %v also needs %v", qpType, m.from, m.to, missing)
	}
	if extra := mask &^ (AttrState | rule.required[qpType] | rule.optional[qpType]); extra != 0 {
		return invalid("moving a %v queue pair from %v to %v does not take %v", qpType, m.from, m.to, extra)
	}
	return nil
}
