package uverbs_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithMLX5()) }

const (
	// waitLimit ends a wait that a fault has made endless. No test relies on it.
	waitLimit  = time.Minute
	memorySize = 64 << 10
	qkey       = 0x1234abcd
	remote     = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic
	everything = remote | uverbs.LocalWrite | uverbs.WindowBind
)

// rig is an open device. Closing it at the test's end destroys all the rest.
type rig struct {
	*testing.T
	on     *rdmatest.Device
	device *uverbs.Device
	ctx    context.Context
}

func newRig(t *testing.T, on *rdmatest.Device) *rig {
	t.Helper()
	device, err := uverbs.Open(on.Name)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	t.Cleanup(func() {
		cancel()
		if err := device.Close(); err != nil && !errors.Is(err, uverbs.ErrClosed) {
			t.Error(err)
		}
	})
	return &rig{t, on, device, ctx}
}

type trial struct {
	name string
	run  func(*rig)
}

// conform runs checks that every device must pass, each on a fresh opening.
func conform(t *testing.T, trials ...trial) {
	all := func(t *testing.T, on *rdmatest.Device) {
		for _, c := range trials {
			t.Run(c.name, func(t *testing.T) { c.run(newRig(t, on)) })
		}
	}
	rdmatest.Run(t, all)
	t.Run("sim on InfiniBand", func(t *testing.T) {
		_, on := simtest.Use(t, adapters(sim.DeviceConfig{InfiniBand: true}))
		all(t, on)
	})
}

func (r *rig) onInfiniBand() bool { return must.Value(r.device.Port(1)).LinkLayer == uverbs.InfiniBand }

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func errorOf[T any](_ T, err error) error { return err }

// refused checks an error's kind, and that its text has the given words.
func (r *rig) refused(err, want error, words ...string) {
	r.Helper()
	if !errors.Is(err, want) {
		r.Fatalf("got %v, want %v", err, want)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			r.Errorf("%q does not mention %q", err, word)
		}
	}
}

func (r *rig) equal(what string, got, want any) {
	r.Helper()
	if got != want {
		r.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func (r *rig) same(got, want []byte) {
	r.Helper()
	if !bytes.Equal(got, want) {
		r.Errorf("got %d bytes %.24x, want %d bytes %.24x", len(got), got, len(want), want)
	}
}

// event waits for an event of one type, passing over any others.
func (r *rig) event(want uverbs.EventType) uverbs.Event {
	r.Helper()
	for {
		event, err := r.device.NextEvent(r.ctx)
		r.ok(err)
		if event.Type == want {
			return event
		}
	}
}

// end is a queue pair with a domain, a completion queue and memory of its own.
type end struct {
	*rig
	pd       *uverbs.PD
	cq       *uverbs.CQ
	qp       *uverbs.QP
	mr       *uverbs.MR
	memory   []byte
	endpoint uverbs.Endpoint
}

func (r *rig) newEnd(config uverbs.QPConfig) *end {
	e := &end{rig: r, pd: must.Value(r.device.AllocPD()), cq: config.SendCQ, memory: make([]byte, memorySize)}
	_, _ = rand.NewChaCha8([32]byte{byte(len(r.Name()))}).Read(e.memory)
	if e.cq == nil {
		e.cq = must.Value(r.device.CreateCQ(uverbs.CQConfig{Depth: 1000}))
	}
	config.SendCQ = e.cq
	e.mr, e.qp = must.Value(e.pd.Register(e.memory, everything)), must.Value(e.pd.CreateQP(config))
	return e
}

func (e *end) init() *end {
	e.endpoint = must.Value(e.qp.Init(&uverbs.InitConfig{Source: e.on.Addr, Access: remote, QKey: qkey}))
	return e
}

// connect also clears b's memory, so that what arrives there stands out.
func (r *rig) connect(a, b *end) (_, _ *end) {
	r.Helper()
	clear(b.memory)
	a.init()
	b.init()
	if a.qp.Config().Type != uverbs.UD {
		r.ok(a.qp.Connect(b.endpoint))
		r.ok(b.qp.Connect(a.endpoint))
	}
	return a, b
}

func (r *rig) pair(config uverbs.QPConfig) (a, b *end) {
	r.Helper()
	return r.connect(r.newEnd(config), r.newEnd(config))
}

// span names bytes of the end's memory.
func (e *end) span(offset, length int) []uverbs.SGE {
	return []uverbs.SGE{e.mr.SGE(e.memory[offset:][:length])}
}

// aim points a request at the end's memory.
func (e *end) aim(request uverbs.SendWR, offset int) uverbs.SendWR {
	request.RemoteAddr, request.RKey = e.mr.Addr()+uint64(offset), e.mr.RKey()
	return request
}

func (e *end) send(requests ...uverbs.SendWR) {
	e.Helper()
	if n, err := e.qp.PostSend(requests); n != len(requests) || err != nil {
		e.Fatalf("posted %d of %d sends: %v", n, len(requests), err)
	}
}

func (e *end) receive(id uint64, list []uverbs.SGE) {
	e.Helper()
	e.ok(errorOf(e.qp.PostRecv([]uverbs.RecvWR{{ID: id, SGEs: list}})))
}

func (e *end) next() uverbs.Completion {
	e.Helper()
	var one [1]uverbs.Completion
	e.ok(errorOf(e.cq.Wait(e.ctx, one[:])))
	return one[0]
}

// succeeds waits for the next completion, which must be the one described.
func (e *end) succeeds(id uint64, op uverbs.Opcode) uverbs.Completion {
	e.Helper()
	c := e.next()
	if c.Err() != nil || c.ID != id || c.Op != op || c.QPNum != e.qp.Num() {
		e.Fatalf("got %+v, want %v %d on queue pair %d", c, op, id, e.qp.Num())
	}
	return c
}

func (e *end) fails(id uint64, status uverbs.Status) {
	e.Helper()
	if c := e.next(); c.ID != id || !errors.Is(c.Err(), status) || c.QPNum != e.qp.Num() {
		e.Fatalf("got %+v, want %d to fail with %s", c, id, status.String())
	}
}

// run posts one signalled request, and waits for its success.
func (e *end) run(request uverbs.SendWR, completesAs uverbs.Opcode) uverbs.Completion {
	e.Helper()
	request.Flags |= uverbs.Signaled
	e.send(request)
	return e.succeeds(request.ID, completesAs)
}

func (e *end) quiet() {
	e.Helper()
	var one [1]uverbs.Completion
	if n, err := e.cq.Poll(one[:]); n != 0 || err != nil {
		e.Errorf("unexpected completion %+v, error %v", one[0], err)
	}
}

// deliver returns once a receive of an empty message has completed at to.
func (e *end) deliver(to *end, id uint64, flags uverbs.SendFlags) {
	e.Helper()
	to.receive(id, nil)
	e.run(uverbs.SendWR{Flags: flags}, uverbs.OpSend)
	// A device may acknowledge before it completes, but then it is one ahead.
	e.run(to.aim(uverbs.SendWR{Op: uverbs.OpRead, SGEs: e.span(0, 1)}, 0), uverbs.OpRead)
}
