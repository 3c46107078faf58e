package uverbs_test

import (
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestConformanceStates(t *testing.T) {
	conform(t,
		trial{"each missing attribute is named", missingAttributes}, trial{"refused moves", refusedMoves}, trial{"bad values", badValues},
		trial{"query", query}, trial{"posts before their state", earlyPosts}, trial{"reset and reuse", resetAndReuse},
		trial{"drain", drain}, trial{"Init and Connect", initAndConnect})
}

// steps returns what takes an RC end to its peer by hand, state by state.
func (e *end) steps(peer *end) (uverbs.QPAttr, map[uverbs.QPState]uverbs.QPAttrMask) {
	path := must.Value(peer.qp.PathTo(peer.endpoint))
	attr := uverbs.QPAttr{
		Port: path.Port, Access: uverbs.RemoteRead, Path: path, PathMTU: 512, DestQPNum: peer.qp.Num(), RecvPSN: 0xfffffe, SendPSN: 0x123456,
		InitiatorDepth: 2, ResponderResources: 4, Timeout: 17, Retries: 5, MinRNRTimer: 12, RNRRetries: 3,
	}
	return attr, map[uverbs.QPState]uverbs.QPAttrMask{
		uverbs.StateInit: uverbs.AttrState | uverbs.AttrPKeyIndex | uverbs.AttrPort | uverbs.AttrAccess,
		uverbs.StateRTR: uverbs.AttrState | uverbs.AttrPath | uverbs.AttrPathMTU | uverbs.AttrDestQPNum | uverbs.AttrRecvPSN |
			uverbs.AttrResponderResources | uverbs.AttrMinRNRTimer,
		uverbs.StateRTS: uverbs.AttrState | uverbs.AttrSendPSN | uverbs.AttrTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries | uverbs.AttrInitiatorDepth,
	}
}

func missingAttributes(r *rig) {
	e := r.newEnd(uverbs.QPConfig{})
	attr, masks := e.steps(r.newEnd(uverbs.QPConfig{}).init())
	for attr.State = uverbs.StateInit; attr.State <= uverbs.StateRTS; attr.State++ {
		mask := masks[attr.State]
		for bit := uverbs.AttrCurrentState; bit <= uverbs.AttrDestQPNum; bit <<= 1 {
			if mask&bit != 0 {
				r.refused(e.qp.Modify(attr, mask&^bit), uverbs.ErrInvalidArgument, "also needs "+bit.String(), attr.State.String(), r.on.Name)
			}
		}
		r.refused(e.qp.Modify(attr, mask|uverbs.AttrQKey), uverbs.ErrInvalidArgument, "does not take QKey")
		r.ok(e.qp.Modify(attr, mask))
	}
}

func refusedMoves(r *rig) {
	e := r.newEnd(uverbs.QPConfig{})
	r.refused(e.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState), uverbs.ErrWrongState, "RESET to RTS")
	r.ok(e.qp.Fail())
	r.equal("state", must.Value(e.qp.Query()).State, uverbs.StateReset)
	r.ok(e.init().qp.Fail())
	r.refused(e.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTR}, uverbs.AttrState), uverbs.ErrWrongState, "ERROR to RTR")
}

func badValues(r *rig) {
	e := r.newEnd(uverbs.QPConfig{}).init()
	good, masks := e.steps(r.newEnd(uverbs.QPConfig{}).init())
	good.State = uverbs.StateRTR
	for name, spoil := range map[string]func(*uverbs.QPAttr){
		"PathMTU is 1500":           func(a *uverbs.QPAttr) { a.PathMTU = 1500 },
		"DestQPNum":                 func(a *uverbs.QPAttr) { a.DestQPNum = 1 << 24 },
		"RecvPSN":                   func(a *uverbs.QPAttr) { a.RecvPSN = 1 << 24 },
		"ResponderResources is 256": func(a *uverbs.QPAttr) { a.ResponderResources = 256 },
		"MinRNRTimer":               func(a *uverbs.QPAttr) { a.MinRNRTimer = 32 },
		"port is 257":               func(a *uverbs.QPAttr) { a.Path.Port = 257 },
		"GIDIndex is 256":           func(a *uverbs.QPAttr) { a.Path.GIDIndex = 256 },
		"no Rate 1":                 func(a *uverbs.QPAttr) { a.Path.Rate = 1 },
		"Rate is 200":               func(a *uverbs.QPAttr) { a.Path.Rate = 200 },
		"SL":                        func(a *uverbs.QPAttr) { a.Path.SL = 16 },
	} {
		attr := good
		spoil(&attr)
		r.refused(e.qp.Modify(attr, masks[uverbs.StateRTR]), uverbs.ErrInvalidArgument, name)
	}
	r.ok(e.qp.Modify(good, masks[uverbs.StateRTR]))
}

func query(r *rig) {
	e := r.newEnd(uverbs.QPConfig{})
	want, masks := e.steps(r.newEnd(uverbs.QPConfig{}).init())
	want.Path.HopLimit, want.Path.TrafficClass = 64, 0x68
	for _, want.State = range []uverbs.QPState{uverbs.StateInit, uverbs.StateRTR, uverbs.StateRTS} {
		r.ok(e.qp.Modify(want, masks[want.State]))
	}
	got := must.Value(e.qp.Query())
	// Devices fill these in as they like.
	want.CurrentState, want.AltPath, want.Migration, want.Path.Rate = got.State, got.AltPath, got.Migration, got.Path.Rate
	want.Path.LID, want.Path.HopLimit, want.Path.FlowLabel = got.Path.LID, got.Path.HopLimit, got.Path.FlowLabel
	if got.Access &= remote; !want.Path.GID.IsValid() {
		want.Path.TrafficClass = 0 // only a routing header has one
	}
	r.equal("attributes", got, want)
}

func earlyPosts(r *rig) {
	e := r.newEnd(uverbs.QPConfig{})
	r.refused(errorOf(e.qp.PostRecv([]uverbs.RecvWR{{}})), uverbs.ErrWrongState, "RESET")
	r.refused(errorOf(e.qp.PostSend([]uverbs.SendWR{{}})), uverbs.ErrWrongState, "RESET")
	e.init().receive(0, nil)
	r.refused(errorOf(e.qp.PostSend([]uverbs.SendWR{{}})), uverbs.ErrWrongState, "INIT")
}

// Nothing of the first life, polled or not, shows in the second.
func resetAndReuse(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	for life := range uint64(3) {
		a.deliver(b, life, 0)
		b.succeeds(life, uverbs.OpRecv)
		a.deliver(b, 100, 0)
		b.receive(101, nil)
		for _, e := range []*end{a, b} {
			r.ok(e.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
			e.quiet()
		}
		r.connect(a, b)
	}
}

func drain(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	err := a.qp.Modify(uverbs.QPAttr{State: uverbs.StateSQD, NotifyDrained: true}, uverbs.AttrState|uverbs.AttrNotifyDrained)
	if r.device.Driver() == "mlx5" {
		r.refused(err, uverbs.ErrUnsupported, "no move to SQD")
		a.deliver(b, 1, 0)
		return
	}
	r.ok(err)
	r.equal("subject", r.event(uverbs.EventSendQueueDrained).QP, a.qp)
	r.equal("state", must.Value(a.qp.Query()).State, uverbs.StateSQD)
	a.send(b.aim(uverbs.SendWR{ID: 1, Op: uverbs.OpWrite, Flags: uverbs.Signaled}, 0))
	b.deliver(a, 2, 0)
	a.succeeds(2, uverbs.OpRecv)
	a.quiet()
	r.ok(a.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState))
	a.succeeds(1, uverbs.OpWrite)
}

func initAndConnect(r *rig) {
	e, peer := r.newEnd(uverbs.QPConfig{}), r.newEnd(uverbs.QPConfig{}).init()
	r.refused(e.qp.Connect(peer.endpoint), uverbs.ErrWrongState, "Init")
	r.refused(errorOf(e.qp.PathTo(peer.endpoint)), uverbs.ErrWrongState, "Init")
	r.refused(errorOf(e.qp.Init(&uverbs.InitConfig{Source: netip.MustParseAddr("203.0.113.9")})),
		uverbs.ErrInvalidArgument, "203.0.113.9", r.on.Addr.String())
	r.refused(errorOf(e.qp.Init(&uverbs.InitConfig{Source: r.on.Addr, MTU: 1000})), uverbs.ErrInvalidArgument, "1000")
	twoAddresses := r.on.Addr6.IsValid() && !r.onInfiniBand()
	if twoAddresses {
		r.refused(errorOf(e.qp.Init(nil)), uverbs.ErrInvalidArgument, "Peer or Source", r.on.Addr6.String())
	}
	r.refused(errorOf(e.init().qp.Init(nil)), uverbs.ErrWrongState, "INIT")
	r.refused(e.qp.Connect(uverbs.Endpoint{}), uverbs.ErrInvalidArgument, "QPNum")
	if twoAddresses {
		otherFamily := peer.endpoint
		otherFamily.GID = r.on.Addr6
		r.refused(e.qp.Connect(otherFamily), uverbs.ErrInvalidArgument, "cannot reach")
	}
	r.ok(e.qp.Connect(peer.endpoint))
	r.refused(e.qp.Connect(peer.endpoint), uverbs.ErrWrongState, "RTS")
}
