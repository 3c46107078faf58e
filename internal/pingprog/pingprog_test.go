package pingprog

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// wire passes messages straight to a handler, through hooks that may damage them.
type wire struct {
	oncrpc.Client
	handler      oncrpc.Handler
	toward, back func([]byte) []byte
}

func intact(message []byte) []byte { return message }

func newWire(t *testing.T) *wire {
	handler := NewHandler()
	t.Cleanup(func() { _ = handler.Close() })
	return &wire{handler: handler, toward: intact, back: intact}
}

func (w *wire) Call(ctx context.Context, call *oncrpc.Call) error {
	var request oncrpc.Request
	var reply oncrpc.Reply
	request.Parse(w.toward(call.Args.AppendTo(call.AppendHeader(nil, 1))))
	oncrpc.Serve(ctx, w.handler, &request, &reply)
	call.SetReply(w.back(reply.AppendTo(reply.AppendHeader(nil, 1))), nil)
	return call.Err
}

func (w *wire) run(t *testing.T, spec Spec, times int) (err error) {
	workload := NewWorkload(spec)
	defer workload.Close()
	call := workload.NewCall()
	for ; times > 0 && err == nil; times-- {
		_ = w.Call(t.Context(), &call.Call)
		err = call.Finish()
	}
	return err
}

func TestIntactDataPasses(t *testing.T) {
	w := newWire(t)
	for _, op := range []Op{Null, Echo, Read, Write} {
		for _, size := range []int{0, 1, 4095, 1 << 16, 1<<16 + 1} {
			for _, verify := range []bool{false, true} {
				if err := w.run(t, Spec{Op: op, Size: size, Verify: verify}, 5); err != nil {
					t.Errorf("%v of %d bytes: %v", op, size, err)
				}
			}
		}
	}
}

func TestOneWrongBitIsFound(t *testing.T) {
	flip := func(message []byte) []byte { message[len(message)-1] ^= 1; return message }
	for op, want := range map[Op]string{Echo: "byte 999 of 1000", Read: "byte 999 of 1000", Write: "first 999 of 1000"} {
		w := newWire(t)
		if op == Write {
			w.toward = flip
		} else {
			w.back = flip
		}
		if err := w.run(t, Spec{Op: op, Size: 1000, Verify: true}, 1); !errors.Is(err, ErrWrongData) || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: %v", op, err)
		}
	}
}

func TestStaleDataIsFound(t *testing.T) {
	for _, op := range []Op{Echo, Read} {
		w := newWire(t)
		var first []byte
		w.back = func(message []byte) []byte {
			if first == nil {
				first = message
			}
			return first
		}
		if err := w.run(t, Spec{Op: op, Size: 8, Verify: true}, 2); !errors.Is(err, ErrWrongData) {
			t.Errorf("%v: %v", op, err)
		}
	}
}

func TestReadsBeyondThePatternAreRefused(t *testing.T) {
	w := newWire(t)
	for _, args := range [][]uint32{{offsets, 1}, {0, MaxSize + 1}, {1 << 31, 1 << 31}, {0}} {
		call := &oncrpc.Call{Program: Program, Version: Version, Procedure: uint32(Read)}
		for _, word := range args {
			call.Args.Uint32(word)
		}
		if err := w.Call(t.Context(), call); !errors.Is(err, oncrpc.ErrGarbageArgs) {
			t.Errorf("READ%v: %v", args, err)
		}
	}
}

func TestProbeVersion(t *testing.T) {
	const program, fallback = 100003, 9
	w := newWire(t)
	if got, err := ProbeVersion(t.Context(), w, program, fallback); got != fallback || err != nil {
		t.Errorf("a server of every version: %d, %v", got, err)
	}
	for _, offered := range [][]uint32{{2, 4}, {0, 1}} {
		var mux oncrpc.Mux
		for _, version := range offered {
			mux.Handle(program, version, w.handler)
		}
		narrow := &wire{handler: &mux, toward: intact, back: intact}
		if got, err := ProbeVersion(t.Context(), narrow, program, fallback); got != offered[1] || err != nil {
			t.Errorf("a server of %v: %d, %v", offered, got, err)
		}
		if _, err := ProbeVersion(t.Context(), narrow, program+1, fallback); !errors.Is(err, oncrpc.ErrProgramUnavailable) {
			t.Errorf("another program: %v", err)
		}
	}
}
