package uverbs_test

import (
	"cmp"
	"errors"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// onConnectX runs a test on the simulated adapter and under the real driver.
func onConnectX(t *testing.T, test func(*rig)) {
	stage.OnConnectX(t, func(t *testing.T, d *rdmatest.Device) { test(newRig(t, d)) })
}

func TestASendErrorIsLeftAtTheFirstTry(t *testing.T) {
	onConnectX(t, func(r *rig) {
		a, b := r.pair(datagramConfig)
		to := a.destination(b)
		a.send(uverbs.SendWR{SGEs: b.span(0, 8), To: to})
		a.fails(0, uverbs.StatusLocalProtection)
		r.ok(a.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState))
		b.receive(1, b.span(0, 100))
		a.run(uverbs.SendWR{SGEs: a.span(0, 8), To: to}, uverbs.OpSend)
		b.succeeds(1, uverbs.OpRecv)
	})
}

func TestTheKeyOfAClosedRegionIsGivenOutAgain(t *testing.T) {
	onConnectX(t, func(r *rig) {
		peer, owner := r.pair(uverbs.QPConfig{})
		page := owner.memory[:8]
		mr := must.Value(owner.pd.Register(page, remote))
		stale := uverbs.SendWR{Op: uverbs.OpWrite, SGEs: peer.span(0, 8), RemoteAddr: mr.Addr(), RKey: mr.RKey()}
		// Linux 6.12 gives it to the very next. Linux 6.1 first goes through the values of its low byte.
		for tries := 0; tries == 0 || mr.RKey() != stale.RKey; tries++ {
			if r.ok(mr.Close()); tries > 256 {
				r.Fatal("no later region had the key")
			}
			mr = must.Value(owner.pd.Register(page, remote))
		}
		peer.run(stale, uverbs.OpWrite)
		r.same(page, peer.memory[:8])
	})
}

func TestQueuesAreAsDeepAsTheCardAllows(t *testing.T) {
	onConnectX(t, func(r *rig) {
		r.on.LimitLockedMemory(r, rdmatest.Unlimited)
		e := r.newEnd(uverbs.QPConfig{RecvDepth: 1 << 15}).init()
		r.equal("receives", must.Value(e.qp.PostRecv(make([]uverbs.RecvWR, 1<<15))), 1<<15)
		r.newEnd(uverbs.QPConfig{Type: uverbs.UD, SendDepth: 1 << 14})
		// What was granted can be asked for.
		r.newEnd(r.newEnd(uverbs.QPConfig{SendSGEs: 30, RecvSGEs: 30}).qp.Config())
		r.refused(errorOf(e.pd.CreateQP(uverbs.QPConfig{SendCQ: e.cq, RecvDepth: 1<<15 + 1})), uverbs.ErrTooLarge, "RecvDepth", "32768")
	})
}

func TestAMessageBeyondTheCardsLongestIsRefusedAtThePost(t *testing.T) {
	onConnectX(t, func(r *rig) {
		a, b := r.pair(uverbs.QPConfig{SendSGEs: 2})
		longest := must.Value(r.device.Port(1)).MaxMessage
		r.equal("the longest message", longest, uint32(1<<30))
		for _, list := range [][]uverbs.SGE{{{Len: longest + 1}}, {{Len: longest}, {Len: 1}}} {
			r.refused(errorOf(a.qp.PostSend([]uverbs.SendWR{{Op: uverbs.OpWrite, SGEs: list}})), uverbs.ErrInvalidRequest, "1073741824")
		}
		a.deliver(b, 1, 0)
	})
}

func TestAReplyKeepsTheSendersVersionOfRoCE(t *testing.T) {
	onConnectX(t, func(r *rig) {
		a, b := r.pair(datagramConfig)
		gids := slices.DeleteFunc(must.Value(r.device.GIDs(1)), func(g uverbs.GIDEntry) bool { return g.Addr.IsLinkLocalUnicast() })
		r.equal("GIDs, of two versions of IP and of RoCE", len(gids), 4)
		for _, gid := range gids {
			b.receive(1, b.span(0, 100))
			a.send(uverbs.SendWR{To: must.Value(a.pd.CreateAH(uverbs.AHAttr{GID: gid.Addr, GIDIndex: gid.Index})).Destination(b.qp.Num(), qkey)})
			c := b.succeeds(1, uverbs.OpRecv)
			r.equal("the way back", must.Value(r.device.ReplyPath(1, &c, b.memory)), uverbs.AHAttr{Port: 1, GID: gid.Addr, GIDIndex: gid.Index})
		}
	})
}

func TestRefusalsOfTheDriverAreExplained(t *testing.T) {
	onConnectX(t, func(r *rig) {
		a, b := r.pair(uverbs.QPConfig{})
		attr, _ := a.steps(b)
		attr.State, attr.CurrentState, attr.AltPath = uverbs.StateRTS, uverbs.StateRTR, attr.Path
		r.refused(a.qp.Modify(attr, uverbs.AttrState|uverbs.AttrCurrentState), uverbs.ErrWrongState, "CurrentState says RTR")
		r.refused(a.qp.Modify(attr, uverbs.AttrAltPath), uverbs.ErrUnsupported, "alternate paths")
		r.refused(errorOf(r.newEnd(uverbs.QPConfig{}).qp.Init(&uverbs.InitConfig{Source: r.on.Addr, PKeyIndex: 5000})), uverbs.ErrInvalidArgument, "5000")
		a.deliver(b, 1, 0)
	})
}

func TestALinkThatGoesDownFailsRequestsAndComesBack(t *testing.T) {
	onConnectX(t, func(r *rig) {
		a, _ := r.pair(uverbs.QPConfig{})
		r.on.LinkDown(r)
		r.equal("port", r.event(uverbs.EventPortDown).Port, 1)
		r.equal("state", must.Value(r.device.Port(1)).State, rdmanl.PortDown)
		a.send(uverbs.SendWR{Op: uverbs.OpWrite})
		a.fails(0, uverbs.StatusRetryExceeded)
		r.on.LinkUp(r)
		r.event(uverbs.EventPortActive)
		signalAll(r)
	})
}

func TestDeviceRemoval(t *testing.T) {
	for _, polling := range pollings {
		t.Run(polling.String(), func(t *testing.T) {
			onConnectX(t, func(r *rig) {
				removal(r, polling, func() { r.on.Remove(r) })
				r.on.Restore(r)
				signalAll(newRig(r.T, r.on))
			})
		})
	}
}

func TestACardThatDiesIsRemoved(t *testing.T) {
	r := newRig(t, rdmatest.MLX5(t))
	removal(r, uverbs.Sleep, func() { stage.KillCard(t) })
	// The driver lists it for a while yet.
	if _, err := uverbs.Open(r.on.Name); !errors.Is(err, uverbs.ErrDeviceRemoved) && !errors.Is(err, uverbs.ErrNoDevice) {
		t.Errorf("opening the dead card: %v", err)
	}
	stage.ReviveCard(t)
	signalAll(newRig(t, r.on))
}

// removal ends a device under a wait, and under commands that never pause.
func removal(r *rig, polling uverbs.Polling, remove func()) {
	z, began := r.newZoo(), make(sleepSignal, 1)
	cq := must.Value(r.device.CreateCQ(uverbs.CQConfig{Polling: polling, Locker: began}))
	result := waitInBackground(began, func() error { return errorOf(cq.Wait(r.ctx, make([]uverbs.Completion, 1))) })
	commands := make(chan error)
	go func() {
		var err error
		for err == nil && r.ctx.Err() == nil {
			var mr *uverbs.MR
			if mr, err = z.pd.Register(z.memory, 0); err == nil {
				err = cmp.Or(mr.Close(), errorOf(z.qp.Query()))
			}
		}
		commands <- err
	}()
	remove()
	r.refused(<-result, uverbs.ErrDeviceRemoved)
	r.refused(<-commands, uverbs.ErrDeviceRemoved)
	<-r.device.Removed()
	r.event(uverbs.EventDeviceFatal)
	r.refused(errorOf(r.device.NextEvent(r.ctx)), uverbs.ErrDeviceRemoved)
	z.allFail(uverbs.ErrDeviceRemoved)
	z.closeTwice()
	r.ok(r.device.Close())
}

func TestQueuesCountAsLockedMemory(t *testing.T) {
	onConnectX(t, func(r *rig) {
		const limit = 256 << 10
		r.on.LimitLockedMemory(r, limit)
		pd, cq := must.Value(r.device.AllocPD()), must.Value(r.device.CreateCQ(uverbs.CQConfig{}))
		r.lacksLockedMemory(errorOf(r.device.CreateCQ(uverbs.CQConfig{Depth: 10000})), limit, 10000*64)
		r.lacksLockedMemory(errorOf(pd.CreateQP(uverbs.QPConfig{SendCQ: cq, SendDepth: 2000})), limit, 2000*64)
		r.lacksLockedMemory(errorOf(pd.CreateSRQ(uverbs.SRQConfig{Depth: 10000})), limit, 10000*32)
		r.lacksLockedMemory(errorOf(pd.Register(make([]byte, limit), 0)), limit, limit)
		r.on.LimitLockedMemory(r, 0)
		r.refused(errorOf(pd.Register(make([]byte, 1), 0)), uverbs.ErrLockedMemory, "limit is 0")
	})
}
