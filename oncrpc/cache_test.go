package oncrpc

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/transport/lifetime"
)

type peerAt string

func (p peerAt) RemoteAddr() netip.AddrPort      { return netip.MustParseAddrPort(string(p)) }
func (peerAt) Call(context.Context, *Call) error { return ErrClosed }

const somePeer = peerAt("192.0.2.1:700")

// counter answers with the number of the run, and then as its handler does.
type counter struct {
	runs atomic.Uint32
	then Handler
}

func (c *counter) ServeRPC(ctx context.Context, request *Request, reply *Reply) error {
	reply.Uint32(c.runs.Add(1))
	return c.then.ServeRPC(ctx, request, reply)
}

func TestDuplicateFromANewPort(t *testing.T) {
	handler := &counter{then: echo}
	address := serve(t, &TCPServer{Handler: CacheReplies(handler, nil)})
	var replies [2][]byte
	for i := range replies {
		peer := dialRaw(t, address)
		peer.send(callMessage(echoCall([]byte("remove")), 9))
		replies[i] = peer.receive()
	}
	if !bytes.Equal(replies[0], replies[1]) || handler.runs.Load() != 1 {
		t.Errorf("%d runs gave %x", handler.runs.Load(), replies)
	}
}

func TestWhatMakesADuplicate(t *testing.T) {
	as := func(c SysCredential) func(*Call) { return func(call *Call) { call.Credential = must.Value(c.Auth()) } }
	for name, test := range map[string]struct {
		peer   peerAt
		xid    uint32
		change func(*Call)
		runs   uint32
	}{
		"port":      {"192.0.2.1:701", 1, func(*Call) {}, 1},
		"stamp":     {somePeer, 1, as(SysCredential{Stamp: 1}), 1},
		"address":   {"192.0.2.2:700", 1, func(*Call) {}, 2},
		"xid":       {somePeer, 2, func(*Call) {}, 2},
		"user":      {somePeer, 1, as(SysCredential{UID: 1}), 2},
		"program":   {somePeer, 1, func(c *Call) { c.Program++ }, 2},
		"version":   {somePeer, 1, func(c *Call) { c.Version++ }, 2},
		"procedure": {somePeer, 1, func(c *Call) { c.Procedure++ }, 2},
		"arguments": {somePeer, 1, func(c *Call) { c.Args.Items()[0].Data[999]++ }, 2},
	} {
		handler, call := &counter{then: echo}, echoCall(make([]byte, 1000))
		cache := CacheReplies(handler, nil)
		as(SysCredential{})(call)
		answer(t.Context(), cache, somePeer, callMessage(call, 1))
		test.change(call)
		if answer(t.Context(), cache, test.peer, callMessage(call, test.xid)); handler.runs.Load() != test.runs {
			t.Errorf("another %s: %d runs, want %d", name, handler.runs.Load(), test.runs)
		}
	}
}

// The transport can then place the items in the duplicate's own chunks.
func TestAReplayKeepsItsBulkItemsApart(t *testing.T) {
	cache := CacheReplies(&counter{then: echo}, nil)
	for range 2 {
		message, request, reply := callMessage(echoCall([]byte("hello")), 1), Request{Peer: somePeer}, Reply{}
		request.Parse(message)
		Serve(t.Context(), cache, &request, &reply)
		if !bytes.Equal(reply.Bytes(), words(1, 5)) || reply.Len() != 16 || !reflect.DeepEqual(reply.Items(), []Item{{8, []byte("hello")}}) {
			t.Fatalf("got %x and %v", reply.Bytes(), reply.Items())
		}
		clear(message) // the transport reuses the memory that the item lay in
		clear(reply.Bytes())
	}
}

func TestADuplicateWaitsForTheRunningCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGate()
		handler, replies := &counter{then: g}, make(chan []byte, 2)
		cache, message := CacheReplies(handler, nil), callMessage(heldCall(), 1)
		for range 2 {
			go func() { replies <- answer(t.Context(), cache, somePeer, message) }()
		}
		impatient, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		synctest.Wait()
		if answer(impatient, cache, somePeer, message); len(replies) > 0 {
			t.Fatal("a duplicate did not wait")
		}
		close(g.open)
		if first := <-replies; !bytes.Equal(first, <-replies) || !bytes.HasSuffix(first, []byte("held")) || handler.runs.Load() != 1 {
			t.Errorf("%d runs, or other replies", handler.runs.Load())
		}
	})
}

func TestADuplicateRunsIfTheFirstCallDidNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handler := new(counter)
		handler.then = HandlerFunc(func(ctx context.Context, request *Request, reply *Reply) error {
			if time.Sleep(time.Second); handler.runs.Load() == 1 {
				return ErrNotRun
			}
			return echo(ctx, request, reply)
		})
		cache, message := CacheReplies(handler, nil), callMessage(heldCall(), 1)
		go answer(t.Context(), cache, somePeer, message)
		synctest.Wait()
		for range 2 {
			if reply := answer(t.Context(), cache, somePeer, message); !bytes.HasSuffix(reply, []byte("held")) || handler.runs.Load() != 2 {
				t.Errorf("%d runs gave %x", handler.runs.Load(), reply)
			}
		}
	})
}

func TestFailuresDoNotRunAgain(t *testing.T) {
	for want, then := range map[error]HandlerFunc{
		AuthTooWeak:    func(context.Context, *Request, *Reply) error { return AuthTooWeak },
		ErrSystem:      func(context.Context, *Request, *Reply) error { panic("on purpose") },
		ErrGarbageArgs: echo,
	} {
		handler := &counter{then: then}
		cache := CacheReplies(handler, nil)
		for range 2 {
			var call Call
			call.SetReply(answer(t.Context(), cache, somePeer, callMessage(&call, 1)), nil)
			must.Match(t, call.Err, want)
		}
		if handler.runs.Load() != 1 {
			t.Errorf("%v: %d runs", want, handler.runs.Load())
		}
	}
}

func TestCacheBounds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handler := &counter{then: echo}
		cache := CacheReplies(handler, &CacheConfig{MaxBytes: 3 * (entryOverhead + 1008), Keep: func(r *Request) bool { return r.XID != 0 }})
		step := func(why string, xid uint32, size int, runs uint32, want error) {
			t.Helper()
			call, before := echoCall(make([]byte, size)), handler.runs.Load()
			call.SetReply(answer(t.Context(), cache, somePeer, callMessage(call, xid)), nil)
			if must.Match(t, call.Err, want); handler.runs.Load()-before != runs {
				t.Errorf("%s: %d runs, want %d", why, handler.runs.Load()-before, runs)
			}
		}
		for xid := range uint32(5) {
			step("new", xid, 1000, 1, nil)
		}
		step("left out", 0, 1000, 1, nil)
		step("kept", 2, 1000, 0, nil)
		step("pushed out", 1, 1000, 1, nil)
		time.Sleep(defaultCacheAge + 1)
		step("expired", 4, 1000, 1, nil)
		step("too large", 5, 5000, 1, nil)
		step("too large to replay", 5, 5000, 0, ErrSystem)
	})
}

func TestACallOutlivesItsConnection(t *testing.T) {
	const long = 3 * defaultCacheAge
	for name, test := range map[string]struct {
		then  func(resend, closeServer func())
		ended bool
	}{
		"a resend comes late":   {func(_, _ func()) { time.Sleep(defaultCacheAge - 1) }, false},
		"a resend waits long":   {func(resend, _ func()) { resend(); time.Sleep(long) }, false},
		"no resend comes":       {func(_, _ func()) { time.Sleep(defaultCacheAge) }, true},
		"the server has closed": {func(_, closeServer func()) { closeServer() }, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			server, closeServer := context.WithCancel(t.Context())
			defer closeServer()
			connection, disconnect := context.WithCancel(server)
			g := newGate()
			handler := &counter{then: g}
			cache, message := CacheReplies(handler, nil), callMessage(heldCall(), 1)
			go answer(lifetime.With(connection, server), cache, somePeer, message)
			<-g.entered
			disconnect()
			test.then(func() { go answer(t.Context(), cache, somePeer, message) }, closeServer)
			synctest.Wait()
			close(g.open)
			if got := bytes.HasSuffix(answer(t.Context(), cache, somePeer, message), []byte("held")); got == test.ended || handler.runs.Load() != 1 {
				t.Errorf("%s: %d runs, and the resend got the result: %v", name, handler.runs.Load(), got)
			}
		})
	}
}

func TestAnOuterHandlerStillEndsACachedCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(lifetime.With(t.Context(), t.Context()))
		start := time.Now()
		time.AfterFunc(time.Second, cancel)
		if answer(ctx, CacheReplies(newGate(), nil), somePeer, callMessage(heldCall(), 1)); time.Since(start) != time.Second {
			t.Errorf("the call ran for %v", time.Since(start))
		}
	})
}

func TestCallsWithNoConnectionAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, running := newGate(), atomic.Int32{}
		defer close(g.open)
		cache := CacheReplies(g, &CacheConfig{MaxBytes: 10*handlerOverhead + 1000})
		lost, disconnect := context.WithCancel(t.Context())
		disconnect()
		for xid := range uint32(100) {
			running.Add(1)
			go func() {
				answer(lost, cache, somePeer, callMessage(heldCall(), xid))
				running.Add(-1)
			}()
			synctest.Wait()
		}
		if running.Load() != 10 {
			t.Errorf("%d calls still run, want 10", running.Load())
		}
	})
}

func TestAResendOverTCPGetsTheRealResult(t *testing.T) {
	g := newGate()
	handler := &counter{then: g}
	server := &TCPServer{Handler: CacheReplies(handler, nil)}
	address := serve(t, server)
	first := dialRaw(t, address)
	first.send(callMessage(heldCall(), 1))
	<-g.entered
	first.send([]byte("not RPC, so the server hangs up"))
	first.wantClosed(t)
	second := dialRaw(t, address)
	second.send(callMessage(heldCall(), 1))
	close(g.open)
	if reply := second.receive(); !bytes.HasSuffix(reply, []byte("held")) || handler.runs.Load() != 1 {
		t.Errorf("%d runs gave %x", handler.runs.Load(), reply)
	}
}

func TestBusyClientsDoNotPushOutAnothersReply(t *testing.T) {
	handler := &counter{then: echo}
	cache, lost := CacheReplies(handler, &CacheConfig{MaxBytes: 100 * entryOverhead}), callMessage(echoCall(nil), 0)
	answer(t.Context(), cache, somePeer, lost)
	for xid := range uint32(1000) {
		answer(t.Context(), cache, peerAt(fmt.Sprint("192.0.2.1:", 800+xid%7)), callMessage(echoCall(nil), xid+1))
	}
	if answer(t.Context(), cache, peerAt("192.0.2.1:701"), lost); handler.runs.Load() != 1001 {
		t.Error("the resend ran again")
	}
}

func TestACallWithNoConnectionTakesNoPlaceAndDelaysNoShutdown(t *testing.T) {
	g := newGate()
	server := &TCPServer{Handler: CacheReplies(g, nil), MaxConnections: 1}
	address := serve(t, server)
	first := dialRaw(t, address)
	first.send(callMessage(heldCall(), 1))
	<-g.entered
	_ = first.Close()
	call := echoCall(nil)
	call.Idempotent = true // its first connection may come too early
	must.Match(t, dial(t, address, nil).Call(t.Context(), call), nil)
	must.Match(t, server.Shutdown(t.Context()), nil)
}
