package uverbs_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestConformanceWindows(t *testing.T) {
	var trials []trial
	for _, c := range []struct {
		name string
		run  func(peer *end, w *window)
	}{
		{"local invalidate", localInvalidate}, {"remote invalidate", remoteInvalidate}, {"rebinding", rebinding},
		{"only its rights", windowRights}, {"closed while bound", closeBoundWindow}, {"region without WindowBind", bindWithoutRight},
		{"closing what it is bound to", closeUnderWindow},
	} {
		trials = append(trials, trial{c.name, func(r *rig) {
			if !r.device.Attr().MemoryWindows {
				r.Skip("the device has no type-2 windows")
			}
			peer, owner := r.pair(uverbs.QPConfig{})
			mw := must.Value(owner.pd.AllocMW())
			c.run(peer, &window{owner, mw, mw.RKey()})
		}})
	}
	conform(t, trials...)
}

const windowStart, windowSize = 1000, 100

type window struct {
	*end
	mw  *uverbs.MW
	key uint32
}

func (w *window) bindRequest(access uverbs.Access) uverbs.SendWR {
	old := w.key
	w.key = old&^0xff | (old+1)&0xff
	return uverbs.SendWR{Op: uverbs.OpBind, RKey: old, Bind: &uverbs.Bind{Range: w.span(windowStart, windowSize)[0], NewKey: w.key, Access: access}}
}

func (w *window) bind(access uverbs.Access) { w.run(w.bindRequest(access), uverbs.OpBind) }

func (w *window) invalidate() {
	w.run(uverbs.SendWR{Op: uverbs.OpLocalInvalidate, RKey: w.key}, uverbs.OpLocalInvalidate)
}

// through is the peer's request for all of the window.
func (w *window) through(peer *end, op uverbs.Opcode) uverbs.SendWR {
	return uverbs.SendWR{Op: op, SGEs: peer.span(0, windowSize), RemoteAddr: w.mr.Addr() + windowStart, RKey: w.key}
}

// refuses checks that the request fails, and changes nothing.
func (w *window) refuses(peer *end, request uverbs.SendWR) {
	w.Helper()
	clear(w.memory)
	peer.send(request)
	peer.fails(0, uverbs.StatusRemoteAccess)
	w.same(w.memory, make([]byte, memorySize))
}

func localInvalidate(peer *end, w *window) {
	w.bind(uverbs.RemoteWrite)
	peer.run(w.through(peer, uverbs.OpWrite), uverbs.OpWrite)
	w.same(w.memory[windowStart:][:windowSize], peer.memory[:windowSize])
	w.invalidate()
	w.refuses(peer, w.through(peer, uverbs.OpWrite))
}

func remoteInvalidate(peer *end, w *window) {
	peer.receive(1, nil)
	w.receive(2, w.span(0, 8))
	w.send(w.bindRequest(uverbs.RemoteWrite), uverbs.SendWR{})
	peer.succeeds(1, uverbs.OpRecv)
	peer.send(w.through(peer, uverbs.OpWrite))
	peer.run(uverbs.SendWR{Op: uverbs.OpSendInvalidate, RKey: w.key, SGEs: peer.span(0, 8)}, uverbs.OpSend)
	c := w.succeeds(2, uverbs.OpRecv)
	w.equal("flags", c.Flags&^uverbs.WithGRH, uverbs.WithInvalidate)
	w.equal("invalidated key", c.Imm, w.key)
	w.same(w.memory[windowStart:][:windowSize], peer.memory[:windowSize])
	w.refuses(peer, w.through(peer, uverbs.OpWrite))
}

// The key's low byte goes once around.
func rebinding(peer *end, w *window) {
	for range 260 {
		w.send(w.bindRequest(uverbs.RemoteRead))
		w.invalidate()
	}
	stale := w.through(peer, uverbs.OpWrite)
	w.bind(uverbs.RemoteRead | uverbs.RemoteWrite)
	peer.run(w.through(peer, uverbs.OpWrite), uverbs.OpWrite)
	w.refuses(peer, stale)
}

func windowRights(peer *end, w *window) {
	w.bind(uverbs.RemoteRead)
	copy(w.memory[windowStart:], "through the window")
	peer.run(w.through(peer, uverbs.OpRead), uverbs.OpRead)
	w.same(peer.memory[:windowSize], w.memory[windowStart:][:windowSize])
	w.refuses(peer, w.through(peer, uverbs.OpWrite))
}

func closeBoundWindow(peer *end, w *window) {
	w.bind(uverbs.RemoteWrite)
	w.ok(w.mw.Close())
	w.refuses(peer, w.through(peer, uverbs.OpWrite))
}

// rxe insists on the right. Linux never tells mlx5's firmware of it.
func bindWithoutRight(peer *end, w *window) {
	w.mr = must.Value(w.pd.Register(w.memory, 0))
	if w.device.Driver() == "mlx5" {
		windowRights(peer, w)
		return
	}
	w.send(w.bindRequest(uverbs.RemoteRead))
	w.fails(0, uverbs.StatusBind)
}

// A device may refuse, as rxe does, and then everything must still work.
func closeUnderWindow(peer *end, w *window) {
	w.bind(uverbs.RemoteWrite)
	for _, closeIt := range []func() error{w.mr.Close, w.qp.Close} {
		err := closeIt()
		if err == nil {
			return
		}
		w.refused(err, uverbs.ErrBusy, "windows")
		peer.run(w.through(peer, uverbs.OpWrite), uverbs.OpWrite)
	}
	w.invalidate()
	w.ok(w.qp.Close())
	w.ok(w.mr.Close())
}

// Each of these would crash the kernel, or have an older one use freed memory.
func TestSoftRoCEIsSparedTheMisuseOfWindows(t *testing.T) {
	r := newRig(t, rdmatest.Guest(t))
	peer, owner := r.pair(uverbs.QPConfig{})
	mw := must.Value(owner.pd.AllocMW())
	w := &window{owner, mw, mw.RKey()}
	notBound := func() {
		t.Helper()
		r.refused(errorOf(w.qp.PostSend([]uverbs.SendWR{{Op: uverbs.OpLocalInvalidate, RKey: w.key}})), uverbs.ErrInvalidRequest, "no window is bound")
	}
	notBound()
	w.bind(uverbs.RemoteRead)
	w.invalidate()
	notBound()

	w.bind(uverbs.RemoteRead)
	w.receive(1, nil)
	peer.run(uverbs.SendWR{Op: uverbs.OpSendInvalidate, RKey: w.key}, uverbs.OpSend)
	w.succeeds(1, uverbs.OpRecv)
	notBound()

	// The kernel has no objection of its own to a bind that it has not run yet.
	r.ok(w.qp.Modify(uverbs.QPAttr{State: uverbs.StateSQD}, uverbs.AttrState))
	w.send(w.bindRequest(uverbs.RemoteRead))
	r.refused(w.qp.Close(), uverbs.ErrBusy, "windows")
	r.ok(mw.Close())
	r.ok(w.qp.Close())
}
