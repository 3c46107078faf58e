package uverbs

import (
	"cmp"
	"fmt"
	"math"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
)

const (
	max24Bits   = 1<<24 - 1
	maxTimer    = 31
	maxRetries  = 7
	queryFields = AttrDestQPNum<<1 - 1
)

// Modify sets the attributes that the mask names, and with AttrState moves the
// queue pair to a new state. A refusal names what is missing or out of place.
func (qp *QP) Modify(attr QPAttr, mask QPAttrMask) error {
	return qp.do("modify queue pair", func() error { return qp.modify(attr, mask) })
}

// Fail moves the queue pair to StateError: the peer can do nothing more through
// it, and every request, posted earlier or later, completes with StatusFlushed.
// In StateReset, where there are none, it does nothing.
func (qp *QP) Fail() error {
	return qp.do("fail queue pair", func() error {
		if qp.state == StateReset {
			return nil
		}
		return qp.modify(QPAttr{State: StateError}, AttrState)
	})
}

func (qp *QP) modify(attr QPAttr, mask QPAttrMask) error {
	request, err := qp.encode(&attr, mask)
	if err != nil {
		return qp.explain(&attr, mask, err)
	}
	moves := mask&AttrState != 0
	if moves && attr.State == StateRTS && qp.state == StateRTS && qp.config.Type != RC {
		// mlx5's driver learns of StateSQE only from a query, and until then picks the wrong command.
		if _, err := qp.query(); err != nil {
			return err
		}
	}
	if watcher, ok := qp.rings.(provider.FailureWatcher); ok && moves && attr.State == StateError {
		watcher.Failing()
	}
	if err := qp.modifyCommand(&request); err != nil {
		if mask&AttrPath != 0 && request.Dest.IsGlobal != 0 {
			_, badSource := qp.device.sourceGID(&request.Dest)
			err = cmp.Or(badSource, explainPath(attr.Path, err))
		}
		return qp.explain(&attr, mask, err)
	}
	if moves {
		return qp.moved(attr.State)
	}
	return nil
}

func (qp *QP) moved(to QPState) error {
	from := qp.state
	qp.state = to
	qp.setGates(nil)
	switch {
	case to == StateReset:
		qp.rings.Reset()
		qp.local = nil
	case from == StateSQD && to == StateRTS && qp.device.isSoftware():
		// rxe would leave the sends that it held back until the next post.
		return (*qpKernel)(qp).ring()
	}
	return nil
}

// explain prefers a fault of the move itself to any other cause of a refusal.
func (qp *QP) explain(attr *QPAttr, mask QPAttrMask, refusal error) error {
	present, err := qp.query()
	if err != nil {
		return refusal
	}
	m := move{from: present.State, to: present.State}
	if mask&AttrState != 0 {
		m.to = attr.State
	}
	if fault := m.check(qp.config.Type, mask); fault != nil {
		return fault
	}
	if refusal == syscall.EPERM && mask&AttrQKey != 0 {
		return fmt.Errorf("%w: a QKey with its top bit set needs CAP_NET_RAW", refusal)
	}
	if refusal != syscall.EINVAL {
		return refusal
	}
	switch port, _ := qp.device.queryPort(max(present.Port, 1)); {
	case m.to == StateSQD && !qp.device.isSoftware():
		return fmt.Errorf("%w: Linux's %s driver has no move to %v; stop posting, and wait for the last completion", ErrUnsupported, qp.device.info.Driver, m.to)
	case mask&AttrCurrentState != 0 && attr.CurrentState != present.State:
		return fmt.Errorf("%w: it is in %v, and CurrentState says %v", ErrWrongState, present.State, attr.CurrentState)
	case mask&AttrAltPath != 0 && port.LinkLayer == Ethernet:
		return fmt.Errorf("%w: only InfiniBand has alternate paths (%w)", ErrUnsupported, refusal)
	case mask&AttrPKeyIndex != 0 && attr.PKeyIndex >= max(port.PKeyTableLen, 1):
		return fmt.Errorf("%w: the port has no partition at PKeyIndex %d (%w)", ErrInvalidArgument, attr.PKeyIndex, refusal)
	}
	return refusal
}

// checkValues refuses what the kernel would cut down to its fields in silence.
func (qp *QP) checkValues(a *QPAttr, mask QPAttrMask) error {
	d := qp.device
	for _, field := range []struct {
		bit                QPAttrMask
		value, least, most int
	}{
		{AttrState, int(a.State), 0, int(StateError)},
		{AttrCurrentState, int(a.CurrentState), 0, int(StateError)},
		{AttrPKeyIndex, a.PKeyIndex, 0, math.MaxUint16},
		{AttrPort, a.Port, 1, d.attr.Ports},
		{AttrDestQPNum, int(a.DestQPNum), 0, max24Bits},
		{AttrRecvPSN, int(a.RecvPSN), 0, max24Bits},
		{AttrSendPSN, int(a.SendPSN), 0, max24Bits},
		{AttrInitiatorDepth, a.InitiatorDepth, 0, min(d.attr.MaxQPInitReadAtomic, math.MaxUint8)},
		{AttrResponderResources, a.ResponderResources, 0, min(d.attr.MaxQPReadAtomic, math.MaxUint8)},
		{AttrTimeout, int(a.Timeout), 0, maxTimer},
		{AttrMinRNRTimer, int(a.MinRNRTimer), 0, maxTimer},
		{AttrRetries, int(a.Retries), 0, maxRetries},
		{AttrRNRRetries, int(a.RNRRetries), 0, maxRetries},
		{AttrAltPath, a.AltPKeyIndex, 0, math.MaxUint16},
		{AttrAltPath, int(a.AltTimeout), 0, maxTimer},
		{AttrMigration, int(a.Migration), 0, int(MigrationArmed)},
	} {
		if mask&field.bit != 0 {
			if err := checkRanges(limit{field.bit.String(), field.value, field.least, field.most}); err != nil {
				return err
			}
		}
	}
	if mask&AttrPathMTU != 0 && (a.PathMTU < leastMTU || a.PathMTU > mostMTU || mtuBytes(mtuCode(a.PathMTU)) != a.PathMTU) {
		return invalid("PathMTU is %d, and must be 256, 512, 1024, 2048 or 4096", a.PathMTU)
	}
	if mask&AttrAccess != 0 && a.Access&^anyAccess != 0 {
		return invalid("unknown access rights %#x", uint32(a.Access&^anyAccess))
	}
	return nil
}

func (qp *QP) encode(a *QPAttr, mask QPAttrMask) (abi.IbUverbsModifyQp, error) {
	r := abi.IbUverbsModifyQp{
		QpHandle: qp.handle, AttrMask: uint32(mask),
		QpState: uint8(a.State), CurQpState: uint8(a.CurrentState), EnSqdAsyncNotify: flag(a.NotifyDrained),
		QpAccessFlags: uint32(a.Access &^ WindowBind), PkeyIndex: uint16(a.PKeyIndex), PortNum: uint8(a.Port), Qkey: a.QKey,
		PathMtu: mtuCode(a.PathMTU), DestQpNum: a.DestQPNum, RqPsn: a.RecvPSN, SqPsn: a.SendPSN,
		MaxRdAtomic: uint8(a.InitiatorDepth), MaxDestRdAtomic: uint8(a.ResponderResources),
		Timeout: a.Timeout, RetryCnt: a.Retries, MinRnrTimer: a.MinRNRTimer, RnrRetry: a.RNRRetries,
		AltPkeyIndex: uint16(a.AltPKeyIndex), AltTimeout: a.AltTimeout, PathMigState: uint8(a.Migration),
	}
	err := qp.checkValues(a, mask)
	if err == nil && mask&AttrPath != 0 {
		r.Dest, _, err = qp.device.encodePath(a.Path, forever)
	}
	if err == nil && mask&AttrAltPath != 0 {
		r.AltDest, _, err = qp.device.encodePath(a.AltPath, forever)
		r.AltPortNum = r.AltDest.PortNum
	}
	return r, err
}

// Query returns the attributes that the device holds now.
func (qp *QP) Query() (attr QPAttr, err error) {
	err = qp.do("query queue pair", func() error {
		attr, err = qp.query()
		return err
	})
	return attr, err
}

func (qp *QP) query() (QPAttr, error) {
	request := abi.IbUverbsQueryQp{QpHandle: qp.handle, AttrMask: uint32(queryFields)}
	var r abi.IbUverbsQueryQpResp
	if err := qp.device.invoke(abi.IB_USER_VERBS_CMD_QUERY_QP, abi.Bytes(&request), abi.Bytes(&r)); err != nil {
		return QPAttr{}, err
	}
	return QPAttr{
		State: QPState(r.QpState), CurrentState: QPState(r.QpState), Draining: r.SqDraining != 0,
		Access: Access(r.QpAccessFlags), PKeyIndex: int(r.PkeyIndex), Port: int(r.PortNum), QKey: r.Qkey,
		Path: decodePath(&r.Dest), PathMTU: mtuBytes(r.PathMtu), DestQPNum: r.DestQpNum, RecvPSN: r.RqPsn, SendPSN: r.SqPsn,
		InitiatorDepth: int(r.MaxRdAtomic), ResponderResources: int(r.MaxDestRdAtomic),
		Timeout: r.Timeout, Retries: r.RetryCnt, MinRNRTimer: r.MinRnrTimer, RNRRetries: r.RnrRetry,
		AltPath: decodePath(&r.AltDest), AltPKeyIndex: int(r.AltPkeyIndex), AltTimeout: r.AltTimeout, Migration: MigrationState(r.PathMigState),
	}, nil
}
