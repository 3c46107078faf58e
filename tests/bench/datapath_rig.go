package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/fakemlx5"
	"github.com/verbena-rdma/verbena/internal/testing/oracle"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// requestsPerLoop is how many one timed loop posts or polls.
	requestsPerLoop = 256

	connectedSlot, datagramSlot = 0, 1
)

// timedLoop does an operation turns times, and returns how long that took and
// how many requests it posted and polled.
type timedLoop func(op *operation, turns int) (elapsed time.Duration, requests int)

// rig is a library on a fake device. The adapter is played between the timed loops.
type rig struct {
	kernel  *fakemlx5.Kernel
	library oracle.Library
	loop    timedLoop
	// polled has room for every completion of a loop.
	polled [2 * requestsPerLoop]uverbs.Completion
}

func (r *rig) setUp() error {
	path := uverbs.AHAttr{Port: 1, GID: netip.MustParseAddr("2001:db8::2"), GIDIndex: fakemlx5.GIDIndex, HopLimit: 64}
	if _, err := r.library.CreateCQ(len(r.polled)); err != nil {
		return err
	}
	for slot, transport := range []uverbs.QPType{connectedSlot: uverbs.RC, datagramSlot: uverbs.UD} {
		sizes := oracle.Sizes{SendDepth: requestsPerLoop, RecvDepth: requestsPerLoop, SendSGEs: 2, RecvSGEs: 1, MaxInline: 64}
		if _, _, err := r.library.CreateQP(slot, oracle.QPSpec{Type: transport, Sizes: sizes}); err != nil {
			return err
		}
		if err := oracle.Connect(r.library, slot, transport, oracle.Peer{Path: path}); err != nil {
			return err
		}
	}
	return r.library.CreateAH(path)
}

func (r *rig) close() error { return errors.Join(r.library.Close(), r.kernel.Close()) }

func (op *operation) slot() int {
	if op.send != nil && op.send.To != nil {
		return datagramSlot
	}
	return connectedSlot
}

func (op *operation) sends() []uverbs.SendWR {
	if op.send == nil {
		return nil
	}
	return slices.Repeat([]uverbs.SendWR{*op.send}, op.batch)
}

func (r *rig) measurement(op operation) measurement {
	return func() (float64, error) {
		figures := make([]float64, loopsPerFigure())
		for i := range figures {
			elapsed, err := r.timeOnce(&op)
			if err != nil {
				return 0, err
			}
			figures[i] = float64(elapsed.Nanoseconds()) / requestsPerLoop
		}
		return median(figures), nil
	}
}

func (r *rig) timeOnce(op *operation) (time.Duration, error) {
	qp := r.kernel.QPs[op.slot()]
	firstRecv, firstBlock := uint16(qp.Record.Word(0)), uint16(qp.Record.Word(1))
	posts := *cmp.Or(op.backlog, op)
	perRequest := 0
	if posts.send != nil {
		perRequest++
	}
	if posts.recv {
		perRequest++
	}
	want := perRequest * requestsPerLoop
	if op.backlog != nil {
		posts.batch = 1
		r.loop(&posts, requestsPerLoop)
	} else if op.polls > 0 {
		want *= 2
	}
	if op.polls > 0 {
		// A round's completions are written ahead; it polls each after its post.
		r.complete(qp, &posts, firstRecv, firstBlock, 1)
	}
	elapsed, requests := r.loop(op, requestsPerLoop/op.batch)
	if requests != want {
		return 0, fmt.Errorf("the loop handled %d requests, not %d", requests, want)
	}
	if op.polls > 0 {
		return elapsed, nil
	}
	r.complete(qp, &posts, firstRecv, firstBlock, (uint16(qp.Record.Word(1))-firstBlock)/requestsPerLoop)
	_, err := r.library.Poll(0, r.polled[:])
	return elapsed, err
}

// complete writes the completions of one loop's posts, each send of so many blocks.
func (r *rig) complete(qp *fakemlx5.QP, posts *operation, firstRecv, firstBlock, blocks uint16) {
	const opSend = 0x0a
	entry := fakemlx5.Entry{fakemlx5.EntryOpcode: opSend, fakemlx5.EntryByteCount + 3: 64}
	for i := range uint16(requestsPerLoop) {
		if posts.send != nil {
			r.kernel.CQs[0].Produce(qp, fakemlx5.Sent, firstBlock+i*blocks, &entry)
		}
		if posts.recv {
			r.kernel.CQs[0].Produce(qp, fakemlx5.Recv, firstRecv+i, &entry)
		}
	}
}

func verbenaRig() (*rig, error) {
	kernel := fakemlx5.New(fakemlx5.Shape{})
	library, err := oracle.OpenVerbena(kernel)
	if err != nil {
		return nil, err
	}
	r := &rig{kernel: kernel, library: library, loop: func(op *operation, turns int) (time.Duration, int) {
		var recvs []uverbs.RecvWR
		if op.recv {
			recvs = slices.Repeat([]uverbs.RecvWR{{SGEs: []uverbs.SGE{{Addr: 0x10000, Len: 64, LKey: 0x1234}}}}, op.batch)
		}
		return verbenaLoop(library.QPs[op.slot()], library.CQs[0], library.Resolve(op.sends()), recvs, make([]uverbs.Completion, op.batch), op.polls, turns)
	}}
	return r, r.setUp()
}

// verbenaLoop drops errors, since the count that it returns would show any.
func verbenaLoop(qp *uverbs.QP, cq *uverbs.CQ, sends []uverbs.SendWR, recvs []uverbs.RecvWR, into []uverbs.Completion, polls, turns int) (_ time.Duration, requests int) {
	var watch stopwatch
	watch.start()
	switch {
	case polls == 2:
		for range turns {
			sent, _ := qp.PostSend(sends)
			offered, _ := qp.PostRecv(recvs)
			first, _ := cq.Poll(into)
			second, _ := cq.Poll(into)
			requests += sent + offered + first + second
		}
	case polls == 1:
		for range turns {
			n, _ := cq.Poll(into)
			requests += n
		}
	case sends != nil:
		for range turns {
			n, _ := qp.PostSend(sends)
			requests += n
		}
	default:
		for range turns {
			n, _ := qp.PostRecv(recvs)
			requests += n
		}
	}
	watch.stop()
	return watch.read(), requests
}
