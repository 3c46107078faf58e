package uverbs_test

import (
	"errors"
	"io"
	"runtime"
	"testing"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestConformanceClosing(t *testing.T) {
	conform(t,
		trial{"in order", closeInOrder}, trial{"wrong order", closeOutOfOrder}, trial{"device first", closeDeviceFirst},
		trial{"drops completions", closeDropsCompletions}, trial{"forgotten", forgottenClose}, trial{"bad settings", badSettings})
}

// zoo is one object of every kind.
type zoo struct {
	*end
	srq     *uverbs.SRQ
	closers []io.Closer // in a right order
}

func (r *rig) newZoo() zoo {
	e, _ := r.pair(datagramConfig)
	z := zoo{end: e, srq: must.Value(e.pd.CreateSRQ(uverbs.SRQConfig{}))}
	z.closers = []io.Closer{must.Value(e.pd.CreateAH(must.Value(e.qp.PathTo(e.endpoint)))), e.qp, z.srq, e.mr, e.cq, e.pd}
	if r.device.Attr().MemoryWindows {
		z.closers = append([]io.Closer{must.Value(e.pd.AllocMW())}, z.closers...)
	}
	return z
}

// uses tries every operation on the objects, and returns the errors by name.
func (z zoo) uses() map[string]error {
	one := make([]uverbs.Completion, 1)
	return map[string]error{
		"PostSend": errorOf(z.qp.PostSend([]uverbs.SendWR{{}})), "PostRecv": errorOf(z.qp.PostRecv([]uverbs.RecvWR{{}})),
		"Modify": z.qp.Modify(uverbs.QPAttr{}, uverbs.AttrState), "Query": errorOf(z.qp.Query()), "Fail": z.qp.Fail(),
		"Init": errorOf(z.qp.Init(nil)), "Connect": z.qp.Connect(z.endpoint), "PathTo": errorOf(z.qp.PathTo(z.endpoint)),
		"Poll": errorOf(z.cq.Poll(one)), "Wait": errorOf(z.cq.Wait(z.ctx, one)), "Arm": z.cq.Arm(false), "WaitEvent": z.cq.WaitEvent(z.ctx),
		"SRQ.PostRecv": errorOf(z.srq.PostRecv([]uverbs.RecvWR{{}})), "SetLimit": z.srq.SetLimit(1), "Limit": errorOf(z.srq.Limit()),
		"Register": errorOf(z.pd.Register(z.memory, 0)), "AllocMW": errorOf(z.pd.AllocMW()), "CreateAH": errorOf(z.pd.CreateAH(uverbs.AHAttr{})),
		"CreateQP": errorOf(z.pd.CreateQP(uverbs.QPConfig{SendCQ: z.cq})), "CreateSRQ": errorOf(z.pd.CreateSRQ(uverbs.SRQConfig{})),
	}
}

func (z zoo) allFail(want error) {
	z.Helper()
	z.cq.Wake()
	for name, err := range z.uses() {
		if op, ok := errors.AsType[*uverbs.OpError](err); !ok || op.Device != z.on.Name || !errors.Is(err, want) {
			z.Errorf("%s gave %v, want an OpError for %v", name, err, want)
		}
	}
}

func (z zoo) closeTwice() {
	z.Helper()
	for _, object := range z.closers {
		z.ok(object.Close())
		z.refused(object.Close(), uverbs.ErrClosed)
	}
}

func closeInOrder(r *rig) {
	z := r.newZoo()
	z.closeTwice()
	runtime.GC()
	z.allFail(uverbs.ErrClosed)
	r.equal("length of the memory", len(z.mr.Bytes()), memorySize)
}

func closeOutOfOrder(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	r.refused(a.pd.Close(), uverbs.ErrBusy, "its memory regions and its queue pairs")
	r.refused(b.cq.Close(), uverbs.ErrBusy, "its queue pairs")
	a.deliver(b, 1, 0)
	b.succeeds(1, uverbs.OpRecv)
	r.ok(errorOf(a.pd.Register(a.memory, 0)))
}

func closeDeviceFirst(r *rig) {
	z := r.newZoo()
	r.ok(r.device.Close())
	r.equal("pinned bytes", sys.Current().Ledger().Pinned(), int64(0))
	r.refused(r.device.Close(), uverbs.ErrClosed)
	z.allFail(uverbs.ErrClosed)
	for _, err := range []error{
		errorOf(r.device.AllocPD()), errorOf(r.device.CreateCQ(uverbs.CQConfig{})), errorOf(r.device.Port(1)),
		errorOf(r.device.GIDs(1)), errorOf(r.device.GIDFor(r.on.Addr)), errorOf(r.device.NextEvent(r.ctx)),
	} {
		r.refused(err, uverbs.ErrClosed)
	}
	z.closeTwice()
}

func closeDropsCompletions(r *rig) {
	cq := must.Value(r.device.CreateCQ(uverbs.CQConfig{}))
	toClosing, closing := r.connect(r.newEnd(uverbs.QPConfig{}), r.newEnd(uverbs.QPConfig{SendCQ: cq}))
	toLiving, living := r.connect(r.newEnd(uverbs.QPConfig{}), r.newEnd(uverbs.QPConfig{SendCQ: cq}))
	for id := range uint64(3) {
		toClosing.deliver(closing, 100, 0)
		toLiving.deliver(living, id, 0)
	}
	closing.receive(101, nil)
	r.ok(closing.qp.Close())
	for id := range uint64(3) {
		living.succeeds(id, uverbs.OpRecv)
	}
	living.quiet()
}

// A collected runtime.Pinner would panic, and reused memory would be the peer's.
func forgottenClose(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	forgotten := must.Value(b.pd.Register(a.memory[:8:8], uverbs.RemoteRead))
	read := uverbs.SendWR{Op: uverbs.OpRead, SGEs: a.span(8, 8), RemoteAddr: forgotten.Addr(), RKey: forgotten.RKey()}
	runtime.GC()
	runtime.GC()
	a.run(read, uverbs.OpRead)
	r.same(a.memory[8:16], a.memory[:8])
}

func badSettings(r *rig) {
	e, other := r.newEnd(uverbs.QPConfig{}), newRig(r.T, r.on)
	createQP := func(config uverbs.QPConfig) error {
		config.SendCQ = e.cq
		return errorOf(e.pd.CreateQP(config))
	}
	for words, err := range map[string]error{
		"empty":          errorOf(e.pd.Register(nil, 0)),
		"access rights":  errorOf(e.pd.Register(e.memory, 1<<9)),
		"Depth is -1":    errorOf(r.device.CreateCQ(uverbs.CQConfig{Depth: -1})),
		"Polling":        errorOf(r.device.CreateCQ(uverbs.CQConfig{Polling: 9})),
		"SendCQ":         errorOf(e.pd.CreateQP(uverbs.QPConfig{})),
		"Type":           createQP(uverbs.QPConfig{Type: 3}),
		"RecvSGEs is -1": createQP(uverbs.QPConfig{RecvSGEs: -1}),
		"another":        createQP(uverbs.QPConfig{RecvCQ: must.Value(other.device.CreateCQ(uverbs.CQConfig{}))}),
		"port is 0":      errorOf(r.device.Port(0)),
		"port is 99":     errorOf(r.device.GIDs(99)),
		"no room":        errorOf(e.cq.Wait(r.ctx, nil)),
	} {
		r.refused(err, uverbs.ErrInvalidArgument, words)
	}
	for words, err := range map[string]error{
		"Depth":     errorOf(r.device.CreateCQ(uverbs.CQConfig{Depth: 1 << 30})),
		"SendDepth": createQP(uverbs.QPConfig{SendDepth: 1 << 30}),
		"SendSGEs":  createQP(uverbs.QPConfig{SendSGEs: 1000}),
		"":          createQP(uverbs.QPConfig{MaxInline: 5000}),
		"SGEs":      errorOf(e.pd.CreateSRQ(uverbs.SRQConfig{SGEs: 1000})),
	} {
		r.refused(err, uverbs.ErrTooLarge, words)
	}
	// Nothing that failed holds on to its parents.
	for _, object := range []io.Closer{e.qp, e.cq, e.mr, e.pd} {
		r.ok(object.Close())
	}
}

// An owner with no lock at all spins on the rings while they are taken away.
func TestCloseDuringPostsAndPolls(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, on *rdmatest.Device) {
		for turn := range 30 {
			r := newRig(t, on)
			a, b := r.pair(uverbs.QPConfig{SignalAll: true})
			running, result := make(chan struct{}), make(chan error)
			go func() { result <- hammer(a, b, turn, running) }()
			<-running
			if turn%2 == 0 {
				r.ok(errors.Join(a.qp.Close(), a.cq.Close()))
			}
			r.ok(r.device.Close())
			r.refused(<-result, uverbs.ErrClosed)
		}
	})
}

// hammer closes running after a number of completions, and goes on until an error.
func hammer(a, b *end, after int, running chan<- struct{}) error {
	const id = 0x5eed
	writes := []uverbs.SendWR{b.aim(uverbs.SendWR{ID: id, Op: uverbs.OpWrite, SGEs: a.span(0, 8)}, 0)}
	one := make([]uverbs.Completion, 1)
	for count := 0; ; count++ {
		if count == after {
			close(running)
		}
		if _, err := a.qp.PostSend(writes); err != nil {
			return err
		}
		for n := 0; n == 0; {
			var err error
			if n, err = a.cq.Poll(one); err != nil {
				return err
			}
		}
		if one[0].ID != id {
			return errors.New("a completion was read from a released ring")
		}
	}
}
