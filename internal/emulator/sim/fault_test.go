//go:build linux

package sim_test

import (
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
)

func TestFaultsOfABind(t *testing.T) {
	for fault, want := range map[connectx.Fault]struct {
		now, released []byte
		live          bool
	}{
		connectx.Flush:          {[]byte{good, flushed, flushed}, nil, false},
		connectx.FlushApplied:   {[]byte{good, flushed, flushed}, nil, true},
		connectx.Fail:           {[]byte{good, badBind, flushed}, nil, false},
		connectx.Duplicate:      {[]byte{good, good, good, good}, nil, true},
		connectx.Hold:           {[]byte{good}, []byte{good, good}, false},
		connectx.HoldCompletion: {[]byte{good}, []byte{good, good}, true},
	} {
		t.Run(fault.String(), func(t *testing.T) {
			a, _ := newRig(t, nil).pair()
			injection := a.Inject(fault, connectx.Match{Op: connectx.OpBind, QP: a.num, Skip: 1})
			keys := []uint32{a.newWindow(a.pd), a.newWindow(a.pd), a.newWindow(a.pd)}
			for i, key := range keys {
				equal(t, "fired", injection.Fired(), i == 2)
				a.post(a.bind(key, a.memory, a.key, mayRead))
			}
			a.expect(want.now...)
			_, live := a.Key(nextKey(keys[1]))
			equal(t, "the key is live", live, want.live)
			a.Release()
			a.expect(want.released...)
		})
	}
}

func TestFaultsOfAReceive(t *testing.T) {
	for fault, want := range map[connectx.Fault]struct {
		sender, receiver []byte
		placed           byte
	}{
		connectx.Flush:          {[]byte{noAnswer}, []byte{flushed}, 0},
		connectx.FlushApplied:   {[]byte{good}, []byte{flushed}, 1},
		connectx.Fail:           {[]byte{peerFailed}, []byte{badLocalKey}, 0},
		connectx.Drop:           {[]byte{good}, nil, 0},
		connectx.Duplicate:      {[]byte{good}, []byte{good, good}, 1},
		connectx.HoldCompletion: {[]byte{good}, nil, 1},
	} {
		t.Run(fault.String(), func(t *testing.T) {
			a, b := newRig(t, nil).pair()
			a.Inject(fault, connectx.Match{Op: connectx.OpReceive})
			a.memory[0] = 1
			b.receive(b.own(8))
			a.post(entry(send, 0, 0, a.own(8)))
			a.expect(want.sender...)
			b.expect(want.receiver...)
			equal(t, "the first byte", b.memory[0], want.placed)
		})
	}
}

func TestStepping(t *testing.T) {
	a, b := newRig(t, nil).pair()
	a.Pause()
	for range 3 {
		a.sendTo(b, 0)
	}
	a.expect()
	equal(t, "a step of the idle end", a.StepQP(b.num), false)
	equal(t, "a step", a.Step(), true)
	a.expect(good)
	equal(t, "the steps left", a.Run(), 2)
	a.expect(good, good)

	a.sendTo(b, 0)
	a.FailQP(a.num)
	a.expect()
	a.Resume()
	a.expect(flushed)
}

func TestTheNthSystemCallFails(t *testing.T) {
	r := newRig(t, nil)
	memory := r.pages(1)
	r.FailSyscall(sim.RegisterMR, 2, syscall.EAGAIN)
	for _, want := range []error{nil, syscall.EAGAIN, nil} {
		_, err := r.register(r.newPD(), memory, 0)
		is(t, err, want)
	}
	equal(t, "the number of regions", r.Usage().MRs, 2)
}
