package rpcrdma_test

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

// withWaitingCall runs a test, on a clock of its own, once a call with no deadline
// has reached its handler. cut then takes the peers from each other without a
// word, as a power cut does.
func withWaitingCall(t *testing.T, test func(t *testing.T, b *bench, ended <-chan error, cut func())) {
	synctest.Test(t, func(t *testing.T) {
		kernel, d := simtest.Use(t, nil)
		b := &bench{Kernel: kernel, program: newProgram(t)}
		b.server = serve(t, d, b.program, rpcrdma.ServerConfig{Polling: uverbs.Sleep})
		b.client = dial(t, b.server.Addr(), rpcrdma.ClientConfig{Polling: uverbs.Sleep})
		ended := start(context.Background(), b.client, &newMirrorCall(heap, 1, 8).gated().Call)
		receive(t, b.program.entered)
		synctest.Wait()
		test(t, b, ended, func() {
			b.OnCMEvent(func(sim.CMEvent) connectx.Fault { return connectx.Drop })
			b.Break(b.QPs()[0].Num)
		})
	})
}

func TestBothSidesNoticeAPeerThatVanished(t *testing.T) {
	withWaitingCall(t, func(t *testing.T, b *bench, ended <-chan error, cut func()) {
		cut()
		time.Sleep(15 * time.Second)
		if len(ended) == 0 {
			t.Fatal("the call still waits")
		}
		must.Match(t, <-ended, uverbs.StatusRetryExceeded, oncrpc.ErrOutcomeUnknown)
		equal(t, "the server's disconnects", b.server.Stats().Disconnects, 1)

		// The attempt to connect again has not failed yet.
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := b.client.Call(ctx, nullCall())
		if must.Match(t, err, context.DeadlineExceeded); !strings.Contains(err.Error(), "the connection was down") {
			t.Errorf("the error names no cause: %v", err)
		}
	})
}

func TestABareFlushSaysWhichSideFailed(t *testing.T) {
	withWaitingCall(t, func(t *testing.T, b *bench, ended <-chan error, _ func()) {
		b.FailQP(b.QPs()[0].Num)
		err := receive(t, ended)
		if must.Match(t, err, rdmacm.ErrDisconnected); !strings.Contains(err.Error(), "this side's device") {
			t.Errorf("the error names no side: %v", err)
		}
	})
}

func TestASlowPeerKeepsItsConnection(t *testing.T) {
	withWaitingCall(t, func(t *testing.T, b *bench, ended <-chan error, _ func()) {
		time.Sleep(time.Hour)
		b.program.open()
		must.OK(t, receive(t, ended))
		equal(t, "the disconnects", b.client.Stats().Disconnects, 0)
	})
}

func TestProbingResumesAfterAnIdleSpell(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		kernel, d := simtest.Use(t, nil)
		p := newProgram(t)
		client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{Polling: uverbs.Sleep}).Addr(), rpcrdma.ClientConfig{Polling: uverbs.Sleep})
		must.OK(t, client.Call(t.Context(), nullCall()))
		time.Sleep(time.Minute)
		ended := start(context.Background(), client, &newMirrorCall(heap, 1, 8).gated().Call)
		receive(t, p.entered)
		synctest.Wait()
		kernel.OnCMEvent(func(sim.CMEvent) connectx.Fault { return connectx.Drop })
		kernel.Break(kernel.QPs()[0].Num)
		time.Sleep(15 * time.Second)
		equal(t, "the calls that have ended", len(ended), 1)
	})
}
