package oncrpc

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/transport/recordmark"
)

func TestSlowAndFailingHandlersHarmNoOther(t *testing.T) {
	g := newGate()
	client := dial(t, serve(t, &TCPServer{MaxCalls: 2, MaxMessage: 100, Handler: HandlerFunc(func(ctx context.Context, request *Request, reply *Reply) error {
		switch request.Procedure {
		case 3:
			panic("on purpose")
		case 4:
			runtime.Goexit()
		case 5:
			reply.Bulk(reply.Buffer(200))
			return nil
		}
		return g.ServeRPC(ctx, request, reply)
	})}), nil)
	client.Pipeline().Start(heldCall())
	<-g.entered
	for procedure := uint32(3); procedure <= 5; procedure++ {
		must.Match(t, client.Call(t.Context(), &Call{Procedure: procedure}), ErrSystem)
	}
	must.Match(t, client.Call(t.Context(), echoCall(nil)), nil)
}

// The replies to the callbacks queue behind calls for which there is no room yet.
func TestCallbacksAtTheLimitOfCalls(t *testing.T) {
	var running atomic.Int32
	server := &TCPServer{MaxCalls: 2, Handler: HandlerFunc(func(ctx context.Context, request *Request, reply *Reply) error {
		defer running.Add(-1)
		if running.Add(1) > 2 {
			t.Error("more calls run than MaxCalls")
		}
		back := echoCall(request.Args.Bulk())
		err := request.Peer.Call(ctx, back)
		reply.Bulk(back.Results.Bulk())
		return err
	})}
	p := dial(t, serve(t, server), &TCPConfig{Callbacks: echo}).Pipeline()
	for range 50 {
		p.Start(echoCall([]byte("there and back")))
	}
	for _, call := range finishAll(t, p, 50) {
		if got := call.Results.Bulk(); string(got) != "there and back" {
			t.Fatalf("got %q, %v", got, call.Err)
		}
	}
}

func TestShutdownWaitsForCalls(t *testing.T) {
	g := newGate()
	server := &TCPServer{Handler: g}
	address := serve(t, server)
	idle, p := dialRaw(t, address), dial(t, address, nil).Pipeline()
	p.Start(heldCall())
	<-g.entered
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	must.Match(t, server.Shutdown(ended), context.Canceled)
	idle.wantClosed(t)
	_ = idle.Close()

	close(g.open)
	must.Match(t, server.Shutdown(t.Context()), nil)
	must.Match(t, finishAll(t, p, 1)[0].Err, nil)
	must.Match(t, server.Serve(listen(t)), ErrServerClosed)
}

func TestCloseEndsHandlers(t *testing.T) {
	g := newGate()
	server := &TCPServer{Handler: g}
	p := dial(t, serve(t, server), nil).Pipeline()
	p.Start(heldCall())
	<-g.entered
	must.Match(t, server.Close(), nil)
	must.Match(t, finishAll(t, p, 1)[0].Err, ErrOutcomeUnknown)
	must.Match(t, server.Shutdown(t.Context()), nil)
}

func TestBadPeersAreDroppedAndOthersServed(t *testing.T) {
	const short = 50 * time.Millisecond
	served := func(p rawPeer) {
		p.send(callMessage(echoCall(nil), 1))
		p.receive()
	}
	for name, test := range map[string]struct {
		server    *TCPServer
		misbehave func(rawPeer)
	}{
		"oversized call": {&TCPServer{}, func(p rawPeer) { must.Value(p.Write(words(recordmark.Last|(DefaultMaxMessage+1), 1, 0))) }},
		"not RPC":        {&TCPServer{}, func(p rawPeer) { p.send([]byte("what is this")) }},
		"silent":         {&TCPServer{StallTimeout: short}, func(rawPeer) {}},
		"half a call":    {&TCPServer{StallTimeout: short}, func(p rawPeer) { _, _ = p.Write(words(recordmark.Last|40, 1)) }},
		"idle":           {&TCPServer{IdleTimeout: short}, served},
	} {
		t.Run(name, func(t *testing.T) {
			test.server.Handler = echo
			address := serve(t, test.server)
			peer := dialRaw(t, address)
			test.misbehave(peer)
			peer.wantClosed(t)
			must.Match(t, dial(t, address, nil).Call(t.Context(), &Call{Idempotent: true}), ErrGarbageArgs)
		})
	}
	t.Run("one connection too many", func(t *testing.T) {
		address := serve(t, &TCPServer{Handler: echo, MaxConnections: 1})
		first := dialRaw(t, address)
		served(first)
		dialRaw(t, address).wantClosed(t)
		served(first)
	})
}

func TestALongCallIsNotIdleness(t *testing.T) {
	g := newGate()
	p := dial(t, serve(t, &TCPServer{Handler: g, IdleTimeout: time.Millisecond}), nil).Pipeline()
	p.Start(heldCall())
	<-g.entered
	time.Sleep(30 * time.Millisecond)
	close(g.open)
	must.Match(t, finishAll(t, p, 1)[0].Err, nil)
}
