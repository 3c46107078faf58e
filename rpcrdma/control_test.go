package rpcrdma_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func uploadCall(procedure uint32, n int) *oncrpc.Call {
	call := &oncrpc.Call{Program: testProgram, Version: 1, Procedure: procedure}
	call.Args.Bulk(make([]byte, n))
	return call
}

func gatedOrNull(p *program) oncrpc.Handler {
	return oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, _ *oncrpc.Reply) error {
		if request.Procedure == procGated {
			p.entered <- request.Peer
			<-p.gate
		}
		return nil
	})
}

func TestACancelledCallGivesUpItsTurnForMemory(t *testing.T) {
	d, p := rdmatest.Simulated(t), newProgram(t)
	server := serve(t, d, gatedOrNull(p), rpcrdma.ServerConfig{MaxBuffered: 1 << 20})
	a, b := dial(t, server.Addr(), rpcrdma.ClientConfig{}), dial(t, server.Addr(), rpcrdma.ClientConfig{})
	holder := start(testContext(t), a, uploadCall(procGated, 700<<10))
	receive(t, p.entered)
	ctx, cancel := context.WithCancel(testContext(t))
	waiting := start(ctx, b, uploadCall(procNull, 700<<10))
	must.Eventually(t, "it waits", func() bool { return server.Stats().Served == 2 })
	read := start(testContext(t), b, readCall(make([]byte, 8192)))
	must.Eventually(t, "the read has come", func() bool { return server.Stats().Served == 3 })
	cancel()
	must.Match(t, receive(t, waiting), context.Canceled)
	must.OK(t, receive(t, read))
	p.open()
	must.OK(t, receive(t, holder))
	must.OK(t, a.Call(testContext(t), uploadCall(procNull, 20000)))
}

func TestARestartAfterALongPollGetsTheWholeReconnectTimeout(t *testing.T) {
	d, p := rdmatest.Simulated(t), newProgram(t)
	server := serve(t, d, gatedOrNull(p), rpcrdma.ServerConfig{})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{ReconnectTimeout: time.Second})
	must.OK(t, client.Call(testContext(t), nullCall()))
	must.OK(t, server.Shutdown(testContext(t)))
	server = serveAt(t, server.Addr().String(), gatedOrNull(p), rpcrdma.ServerConfig{})
	start(testContext(t), client, uploadCall(procGated, 0))
	receive(t, p.entered)
	time.Sleep(1100 * time.Millisecond)
	gone, cancel := context.WithTimeout(testContext(t), 100*time.Millisecond)
	defer cancel()
	_ = server.Shutdown(gone)
	serveAt(t, server.Addr().String(), gatedOrNull(p), rpcrdma.ServerConfig{})
	must.OK(t, client.Call(testContext(t), nullCall()))
}

func TestAControlMessageAvoidsTheXIDOfALongCall(t *testing.T) {
	d, p := rdmatest.Simulated(t), newProgram(t)
	client := dial(t, serve(t, d, gatedOrNull(p), rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{})
	client.SetNextXID(100)
	long := start(testContext(t), client, uploadCall(procGated, 0))
	receive(t, p.entered)
	client.SetNextXID(99) // come round
	ctx, cancel := context.WithCancel(testContext(t))
	other := start(ctx, client, uploadCall(procGated, 0))
	receive(t, p.entered)
	cancel()
	must.Match(t, receive(t, other), context.Canceled)
	select {
	case err := <-long:
		t.Fatalf("the long call ended with %v while its handler runs", err)
	case <-time.After(100 * time.Millisecond):
	}
}

func TestACallToTheControlProgramIsRefusedAndMakesNoOtherRunTwice(t *testing.T) {
	d, p := rdmatest.Simulated(t), newProgram(t)
	var runs atomic.Int32
	handler := oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		runs.Add(1)
		return gatedOrNull(p).ServeRPC(ctx, request, reply)
	})
	server := serve(t, d, handler, rpcrdma.ServerConfig{})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
	must.Match(t, client.Call(testContext(t), &oncrpc.Call{Program: 0x3f565242, Version: 1}), oncrpc.ErrProgramUnavailable)
	ended := start(testContext(t), client, uploadCall(procGated, 0))
	receive(t, p.entered)
	gone, cancel := context.WithTimeout(testContext(t), 100*time.Millisecond)
	defer cancel()
	_ = server.Shutdown(gone)
	serveAt(t, server.Addr().String(), handler, rpcrdma.ServerConfig{})
	p.open()
	must.OK(t, receive(t, ended))
	equal(t, "the number of runs", runs.Load(), 1)
}

// The scripted server takes Cancel, and is as silent as one whose link is full.
func TestALargeTransferGetsALongerGrace(t *testing.T) {
	const grace = 40 * time.Millisecond
	_, d := simtest.Use(t, nil)
	listener, hello := listen(t, d), peerHello
	hello.Control, hello.Grant = true, 8
	listener.hello = hello.Bytes()
	client, server := listener.connect(rpcrdma.ClientConfig{CancelGrace: grace})
	ctx, cancel := context.WithCancel(server.ctx)
	ended := start(ctx, client, readCall(make([]byte, 32<<20)))
	server.receive()
	began := time.Now()
	cancel()
	must.Match(t, receive(t, ended), context.Canceled)
	if took := time.Since(began); took < 4*grace {
		t.Errorf("the buffer was taken back after %v", took)
	}
}
