package rpcrdma_test

// These tests hold TCP and RDMA to the same promises: those of oncrpc.Client, Pipeline
// and Handler.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/transport/redial"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// contractRig is one server at a time, at one address, on either transport.
type contractRig struct {
	t       *testing.T
	device  *rdmatest.Device // nil for TCP
	address string
	server  interface {
		Shutdown(context.Context) error
		Close() error
	}
	sockets *breakableListener

	// Settings of the next server or client.
	maxConnections, maxMessage int
	reconnectTimeout           time.Duration
	callbacks                  oncrpc.Handler
}

func eachTransport(t *testing.T, test func(t *testing.T, r *contractRig)) {
	t.Run("tcp", func(t *testing.T) { test(t, &contractRig{t: t, address: "127.0.0.1:0"}) })
	t.Run("rdma", func(t *testing.T) {
		d := rdmatest.Simulated(t)
		test(t, &contractRig{t: t, device: d, address: anyPort(d)})
	})
}

func (r *contractRig) serve(handler oncrpc.Handler) {
	r.t.Helper()
	if r.device != nil {
		server := serveAt(r.t, r.address, handler, rpcrdma.ServerConfig{MaxConnections: r.maxConnections, MaxMessage: r.maxMessage})
		r.server, r.address = server, server.Addr().String()
		return
	}
	listener, err := net.Listen("tcp", r.address)
	must.OK(r.t, err)
	server := &oncrpc.TCPServer{Handler: handler, MaxConnections: r.maxConnections, MaxMessage: r.maxMessage}
	sockets := &breakableListener{Listener: listener}
	r.server, r.address, r.sockets = server, listener.Addr().String(), sockets
	served := make(chan error, 1)
	go func() { served <- server.Serve(sockets) }()
	r.t.Cleanup(func() {
		must.OK(r.t, server.Close())
		must.Match(r.t, receive(r.t, served), oncrpc.ErrServerClosed)
	})
}

func (r *contractRig) tryDial() (client oncrpc.Client, err error) {
	if r.device != nil {
		client, err = rpcrdma.Dial(testContext(r.t), r.address,
			&rpcrdma.ClientConfig{CM: strict, ReconnectTimeout: r.reconnectTimeout, Callbacks: r.callbacks})
	} else {
		client, err = oncrpc.DialTCP(testContext(r.t), r.address,
			&oncrpc.TCPConfig{ReconnectTimeout: r.reconnectTimeout, Callbacks: r.callbacks})
	}
	if err != nil {
		return nil, err
	}
	r.t.Cleanup(func() { _ = client.Close() })
	return client, nil
}

// dial also makes a call, since RDMA allows only one at a time until the first reply.
func (r *contractRig) dial() oncrpc.Client {
	r.t.Helper()
	client, err := r.tryDial()
	must.OK(r.t, err)
	must.OK(r.t, client.Call(testContext(r.t), nullCall()))
	return client
}

// connect serves handler for every procedure but procNull, and returns a client.
func (r *contractRig) connect(handler oncrpc.HandlerFunc) oncrpc.Client {
	r.t.Helper()
	r.serve(oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		if request.Procedure == procNull {
			return nil
		}
		return handler(ctx, request, reply)
	}))
	return r.dial()
}

func (r *contractRig) breakConnections() {
	if r.device != nil {
		r.device.BreakConnections(r.t)
	} else {
		r.sockets.breakAll()
	}
}

// stopServer returns once client has noticed, so that its next call is not sent.
func (r *contractRig) stopServer(p *program, client oncrpc.Client) {
	r.t.Helper()
	ended := start(testContext(r.t), client, gatedCall())
	receive(r.t, p.entered)
	r.breakConnections()
	must.Match(r.t, receive(r.t, ended), oncrpc.ErrOutcomeUnknown)
	must.OK(r.t, r.server.Close())
}

type breakableListener struct {
	net.Listener
	mu       sync.Mutex
	accepted []net.Conn
}

func (l *breakableListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.accepted = append(l.accepted, socket)
	}
	return socket, err
}

func (l *breakableListener) breakAll() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, socket := range l.accepted {
		_ = socket.Close()
	}
	l.accepted = nil
}

func gatedCall() *oncrpc.Call { return &newMirrorCall(heap, 0, 4).gated().Call }

func bulkCall(size int) *oncrpc.Call {
	return &oncrpc.Call{Program: testProgram, Version: 1, Procedure: procMirror, Buffers: [][]byte{heap(size)}}
}

// wantNotSent also checks that the error does not leave the outcome open.
func wantNotSent(t *testing.T, err error, wanted ...error) {
	t.Helper()
	if err == nil || errors.Is(err, oncrpc.ErrOutcomeUnknown) {
		t.Fatalf("the error is %v; want that of a call that was never sent", err)
	}
	must.Match(t, err, wanted...)
}

// waitForAll returns the calls that a pipeline has outstanding, and fails if one comes twice.
func waitForAll(t *testing.T, pipeline oncrpc.Pipeline) map[*oncrpc.Call]bool {
	t.Helper()
	ctx, ended, done := testContext(t), map[*oncrpc.Call]bool{}, make([]*oncrpc.Call, 7)
	for {
		n, err := pipeline.Wait(ctx, done)
		must.OK(t, err)
		if n == 0 {
			return ended
		}
		for _, call := range done[:n] {
			equal(t, "whether the call had come back before", ended[call], false)
			ended[call] = true
		}
	}
}

// capturedLog holds what the default logger is given until the test ends.
type capturedLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func captureLog(t *testing.T) *capturedLog {
	logger, writer, flags := slog.Default(), log.Writer(), log.Flags()
	t.Cleanup(func() {
		slog.SetDefault(logger)
		log.SetOutput(writer) // SetDefault redirects package log, and does not undo that
		log.SetFlags(flags)
	})
	l := new(capturedLog)
	slog.SetDefault(slog.New(slog.NewTextHandler(l, nil)))
	return l
}

func (l *capturedLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *capturedLog) take() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.text.Reset()
	return l.text.String()
}

var errContractCause = errors.New("the test's own cause")

func TestContractCallsCarryTheirData(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		client := r.connect(newProgram(t).ServeRPC)
		for seed, sizes := range [][]int{{0}, {5, 0, 3}, {1, 101, 2}, {70_001}, {3, 200_001, 9000, 7, 1}} {
			call := newMirrorCall(heap, seed, sizes...)
			call.roundTrip(testContext(t), t, client)
			call.roundTrip(testContext(t), t, client) // an ended call can be made again
			equal(t, "Resent", call.Resent, false)
		}
	})
}

func TestContractHandlerSeesTheCall(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		client := r.connect(func(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
			who, err := request.Credential.Sys()
			reply.String(fmt.Sprint(request.Program, request.Version, request.Procedure, who.UID, request.Peer.RemoteAddr().IsValid()))
			return err
		})
		credential, err := (&oncrpc.SysCredential{UID: 4}).Auth()
		must.OK(t, err)
		call := &oncrpc.Call{Program: 1, Version: 2, Procedure: 3, Credential: credential}
		must.OK(t, client.Call(testContext(t), call))
		equal(t, "what the handler saw", call.Results.Text(), "1 2 3 4 true")
	})
}

func TestContractSlowCallDelaysNoOther(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		client := r.connect(p.ServeRPC)
		slow := start(testContext(t), client, gatedCall())
		receive(t, p.entered)
		must.OK(t, client.Call(testContext(t), nullCall()))
		p.open()
		must.OK(t, receive(t, slow))
	})
}

func TestContractCallback(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		r.callbacks = p
		client := r.connect(p.ServeRPC)
		ended := start(testContext(t), client, gatedCall())
		peer := receive(t, p.entered)
		p.open()
		must.OK(t, receive(t, ended))

		call := newMirrorCall(heap, 1, 100) // the Peer outlives its handler
		must.OK(t, peer.Call(testContext(t), &call.Call))
		call.verify(t)
		must.OK(t, client.Close())
		if err := peer.Call(testContext(t), nullCall()); err == nil || errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("a call to a client that has gone gave %v", err)
		}
	})
}

func TestContractClose(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		client := r.connect(p.ServeRPC)
		call := newMirrorCall(heap, 0, 4, 100_000, 4).gated()
		call.Idempotent = true
		ended := start(testContext(t), client, &call.Call)
		receive(t, p.entered)

		must.OK(t, client.Close())
		must.Match(t, receive(t, ended), oncrpc.ErrClosed, oncrpc.ErrOutcomeUnknown)
		must.Match(t, client.Close(), oncrpc.ErrClosed)
		wantNotSent(t, client.Call(testContext(t), nullCall()), oncrpc.ErrClosed)
		pipeline, late := client.Pipeline(), nullCall()
		pipeline.Start(late)
		equal(t, "the number of calls", len(waitForAll(t, pipeline)), 1)
		wantNotSent(t, late.Err, oncrpc.ErrClosed)
	})
}

func TestContractContextCause(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		client := r.connect(p.ServeRPC)
		for _, call := range []*oncrpc.Call{gatedCall(), &newMirrorCall(heap, 0, 4, 100_000, 4).gated().Call} {
			ctx, cancel := context.WithCancelCause(testContext(t))
			ended := start(ctx, client, call)
			receive(t, p.entered)
			cancel(errContractCause)
			err := receive(t, ended)
			must.Match(t, err, context.Canceled, errContractCause, oncrpc.ErrOutcomeUnknown)
			equal(t, "Call.Err", call.Err, err)
			wantNotSent(t, client.Call(ctx, call), context.Canceled, errContractCause)
		}
		equal(t, "the number of runs", p.runs.Load(), 2)

		r.stopServer(p, client)
		ctx, cancel := context.WithTimeoutCause(testContext(t), 30*time.Millisecond, errContractCause)
		defer cancel()
		wantNotSent(t, client.Call(ctx, nullCall()), context.DeadlineExceeded, errContractCause)
	})
}

func TestContractCancelSparesOtherCalls(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		client := r.connect(p.ServeRPC)
		cancelled, other := newMirrorCall(heap, 1, 4, 100_000, 4).gated(), newMirrorCall(heap, 2, 4, 100_000, 4).gated()
		ctx, cancel := context.WithCancel(testContext(t))
		cancelledEnded, otherEnded := start(ctx, client, &cancelled.Call), start(testContext(t), client, &other.Call)
		peer := receive(t, p.entered)
		receive(t, p.entered)
		cancel()
		must.Match(t, receive(t, cancelledEnded), context.Canceled)
		clear(cancelled.Buffers[0])

		p.open()
		must.OK(t, receive(t, otherEnded))
		other.verify(t)
		must.OK(t, client.Call(testContext(t), gatedCall()))
		equal(t, "the connection", receive(t, p.entered), peer)
		must.OK(t, r.server.Shutdown(testContext(t)))
		equal(t, "whether the cancelled call's buffer is untouched", bytes.Equal(cancelled.Buffers[0], heap(100_000)), true)
	})
}

func TestContractNoReconnect(t *testing.T) {
	for _, timeout := range []time.Duration{-1, -time.Hour} {
		t.Run(timeout.String(), func(t *testing.T) {
			eachTransport(t, func(t *testing.T, r *contractRig) {
				p := newProgram(t)
				r.reconnectTimeout = timeout
				client, call := r.connect(p.ServeRPC), gatedCall()
				call.Idempotent = true
				ended := start(testContext(t), client, call)
				receive(t, p.entered)
				r.breakConnections()
				must.Match(t, receive(t, ended), oncrpc.ErrOutcomeUnknown)
				equal(t, "Resent", call.Resent, false)

				ctx := testContext(t)
				wantNotSent(t, client.Call(ctx, nullCall())) // although the server is there
				must.OK(t, ctx.Err())
				must.OK(t, client.Close())
				must.Match(t, client.Close(), oncrpc.ErrClosed)
			})
		})
	}
}

func TestContractOnlyIdempotentCallsAreResent(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p, xids := newProgram(t), make(chan uint32, 8)
		client := r.connect(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
			xids <- request.XID
			return p.ServeRPC(ctx, request, reply)
		})
		again, once := newMirrorCall(heap, 1, 4, 100_000, 4).gated(), gatedCall()
		again.Idempotent = true
		againEnded := start(testContext(t), client, &again.Call)
		xid := receive(t, xids)
		onceEnded := start(testContext(t), client, once)
		receive(t, xids)

		r.breakConnections()
		must.Match(t, receive(t, onceEnded), oncrpc.ErrOutcomeUnknown)
		equal(t, "Resent of the call that failed", once.Resent, false)
		equal(t, "the XID of the second copy", receive(t, xids), xid)
		p.open()
		must.OK(t, receive(t, againEnded))
		again.verify(t)
		equal(t, "Resent", again.Resent, true)

		again.roundTrip(testContext(t), t, client)
		equal(t, "Resent of the next use", again.Resent, false)
		equal(t, "the number of runs", p.runs.Load(), 4)
	})
}

func TestContractResendsAreBounded(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		client, call := r.connect(p.ServeRPC), gatedCall()
		call.Idempotent = true
		for range 2 { // each use of a call has its own count
			ended := start(testContext(t), client, call)
			for range redial.MaxLosses {
				receive(t, p.entered)
				// A reply ends the outage, which keeps the pauses short.
				must.OK(t, client.Call(testContext(t), nullCall()))
				r.breakConnections()
			}
			must.Match(t, receive(t, ended), oncrpc.ErrOutcomeUnknown)
			equal(t, "Resent", call.Resent, true)
		}
		equal(t, "the number of runs", p.runs.Load(), 2*redial.MaxLosses)
	})
}

func TestContractGivesUpAndTriesAgain(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		r.reconnectTimeout = 300 * time.Millisecond
		client := r.connect(p.ServeRPC)
		r.stopServer(p, client)
		for range 2 { // each call gets the whole timeout
			call, began := nullCall(), time.Now()
			err := client.Call(testContext(t), call)
			wantNotSent(t, err)
			if took := time.Since(began); took < r.reconnectTimeout || !strings.Contains(err.Error(), "no new connection within 300ms") {
				t.Fatalf("the call failed after %v: %v", took, err)
			}
			equal(t, "whether the error passes for the caller's deadline", errors.Is(err, context.DeadlineExceeded), false)
			equal(t, "Resent", call.Resent, false)
		}
		r.serve(p)
		call := nullCall()
		must.OK(t, client.Call(testContext(t), call))
		equal(t, "Resent of a call that only waited", call.Resent, false)
	})
}

func TestContractGivesUpOnACallThatWasSent(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		r.reconnectTimeout = 100 * time.Millisecond
		client := r.connect(func(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
			return p.ServeRPC(context.Background(), request, reply) // no reply may race with Close
		})
		call := gatedCall()
		call.Idempotent = true
		ended := start(testContext(t), client, call)
		receive(t, p.entered)
		must.OK(t, r.server.Close())
		must.Match(t, receive(t, ended), oncrpc.ErrOutcomeUnknown)
		equal(t, "Resent of a call that had no second connection", call.Resent, false)
		p.open()
	})
}

func TestContractMaxConnections(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		r.maxConnections, r.reconnectTimeout = 2, oncrpc.NoReconnect
		first, second := r.connect(newProgram(t).ServeRPC), r.dial()
		// TCP's kernel completes the handshake, so there only the first call fails.
		admitted := func() bool {
			client, err := r.tryDial()
			if err != nil {
				return false
			}
			defer client.Close()
			ctx := testContext(t)
			err = client.Call(ctx, nullCall())
			must.OK(t, ctx.Err())
			return err == nil
		}
		equal(t, "whether a third client is served", admitted(), false)
		must.OK(t, first.Call(testContext(t), nullCall()))
		must.OK(t, first.Close())
		must.Eventually(t, "a client takes the free place", admitted)
		must.OK(t, second.Call(testContext(t), nullCall()))
	})
}

func TestContractShutdownFinishesCalls(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		client, call := r.connect(p.ServeRPC), newMirrorCall(heap, 0, 4, 100_000, 4).gated()
		ended := start(testContext(t), client, &call.Call)
		receive(t, p.entered)
		ctx, cancel := context.WithTimeout(testContext(t), 20*time.Millisecond)
		defer cancel()
		must.Match(t, r.server.Shutdown(ctx), context.DeadlineExceeded)
		p.open()
		must.OK(t, r.server.Shutdown(testContext(t)))
		must.OK(t, receive(t, ended))
		call.verify(t)
	})
}

func TestContractPipelineReturnsEachCallOnce(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		pipeline := r.connect(newProgram(t).ServeRPC).Pipeline()
		equal(t, "the number of calls", len(waitForAll(t, pipeline)), 0)

		invalid := nullCall()
		invalid.Credential.Body = heap(1000)
		calls := []*oncrpc.Call{invalid}
		for seed := range 300 { // more than either transport runs at once
			calls = append(calls, &newMirrorCall(heap, seed, 4, seed*40, 4).Call)
		}
		pipeline.Start(calls...)
		equal(t, "the number of calls", len(waitForAll(t, pipeline)), len(calls))
		wantNotSent(t, invalid.Err)
		for _, call := range calls[1:] {
			call.Tag.(*mirrorCall).verify(t)
		}
	})
}

func TestContractPipelineWaitLeavesCallsRunning(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		pipeline, call := r.connect(p.ServeRPC).Pipeline(), gatedCall()
		pipeline.Start(call)
		receive(t, p.entered) // Start alone sends it
		ctx, cancel := context.WithTimeout(testContext(t), 10*time.Millisecond)
		defer cancel()
		n, err := pipeline.Wait(ctx, make([]*oncrpc.Call, 1))
		must.Match(t, err, context.DeadlineExceeded)
		equal(t, "the number of calls", n, 0)
		n, err = pipeline.Wait(testContext(t), nil)
		must.OK(t, err)
		equal(t, "the number of calls", n, 0)

		p.open()
		equal(t, "the number of calls", len(waitForAll(t, pipeline)), 1)
		must.OK(t, call.Err)
	})
}

func TestContractPipelineCancel(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		p := newProgram(t)
		client := r.connect(p.ServeRPC)
		pipeline, other, spared := client.Pipeline(), client.Pipeline(), gatedCall()
		other.Start(spared)
		receive(t, p.entered)
		for cause, want := range map[error]error{errContractCause: errContractCause, nil: context.Canceled} {
			small, large := gatedCall(), &newMirrorCall(heap, 0, 4, 100_000, 4).gated().Call
			pipeline.Start(small, large)
			receive(t, p.entered)
			receive(t, p.entered)
			pipeline.Cancel(cause)
			equal(t, "the number of calls", len(waitForAll(t, pipeline)), 2)
			must.Match(t, small.Err, want, oncrpc.ErrOutcomeUnknown)
			must.Match(t, large.Err, want, oncrpc.ErrOutcomeUnknown)
		}
		p.open()
		equal(t, "the number of calls", len(waitForAll(t, other)), 1)
		must.OK(t, spared.Err)
	})
}

// TestContractHandlerOutcomes checks what the client sees, what is logged, and Reply.Defer.
func TestContractHandlerOutcomes(t *testing.T) {
	type handler = func(*oncrpc.Request, *oncrpc.Reply) error
	returns := func(err error) handler { return func(*oncrpc.Request, *oncrpc.Reply) error { return err } }
	for _, c := range []struct {
		name    string
		handler handler
		want    error
		logged  string
	}{
		{"reply", returns(nil), nil, ""},
		{"no program", returns(oncrpc.ErrProgramUnavailable), oncrpc.ErrProgramUnavailable, ""},
		{"no procedure", returns(fmt.Errorf("wrapped: %w", oncrpc.ErrProcedureUnavailable)), oncrpc.ErrProcedureUnavailable, ""},
		{"no version", returns(&oncrpc.VersionError{Low: 2, High: 3}), &oncrpc.VersionError{Low: 2, High: 3}, ""},
		{"credential", returns(oncrpc.AuthTooWeak), oncrpc.AuthTooWeak, ""},
		{"system", returns(oncrpc.ErrSystem), oncrpc.ErrSystem, ""},
		{"not run", returns(oncrpc.ErrNotRun), oncrpc.ErrSystem, ""},
		{"short arguments", func(request *oncrpc.Request, _ *oncrpc.Reply) error {
			request.Args.Uint32()
			return nil
		}, oncrpc.ErrGarbageArgs, ""},
		{"unexpected error", returns(errContractCause), oncrpc.ErrSystem, errContractCause.Error()},
		{"another context's error", returns(context.DeadlineExceeded), oncrpc.ErrSystem, "deadline exceeded"},
		{"panic", func(*oncrpc.Request, *oncrpc.Reply) error { panic("on purpose") }, oncrpc.ErrSystem, "panic: on purpose"},
		{"Goexit", func(*oncrpc.Request, *oncrpc.Reply) error {
			runtime.Goexit()
			return nil
		}, oncrpc.ErrSystem, "Goexit"},
		{"broken results", func(_ *oncrpc.Request, reply *oncrpc.Reply) error {
			_, err := reply.Write([]byte{1})
			return err
		}, oncrpc.ErrSystem, "4-byte words"},
	} {
		t.Run(c.name, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, r *contractRig) {
				logged, value := captureLog(t), newDeferredValue(t, 100_000)
				client := r.connect(func(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
					value.addTo(reply)
					return c.handler(request, reply)
				})
				call := bulkCall(100_000)
				err := client.Call(testContext(t), call)
				if want, ok := errors.AsType[*oncrpc.VersionError](c.want); ok {
					got, ok := errors.AsType[*oncrpc.VersionError](err)
					equal(t, fmt.Sprintf("whether %q names the versions", err), ok && *got == *want, true)
				} else {
					must.Match(t, err, c.want)
				}
				equal(t, "whether the outcome is unknown", errors.Is(err, oncrpc.ErrOutcomeUnknown), false)
				if err == nil {
					equal(t, "whether the data is right", bytes.Equal(call.Results.Bulk(), noise(0, 100_000)), true)
				}
				value.wantReleasedOnce(r, client)

				text, lines := logged.take(), min(len(c.logged), 1)
				if strings.Count(text, "\n") != lines || strings.Count(text, "procedure=1") != lines || !strings.Contains(text, c.logged) {
					t.Fatalf("the log has %q; want %d line, with %q", text, lines, c.logged)
				}
			})
		})
	}
}

// deferredValue is bulk data that is wiped on release, so that an early one shows.
type deferredValue struct {
	data          []byte
	first, second atomic.Int32
}

func newDeferredValue(t *testing.T, size int) *deferredValue {
	return &deferredValue{data: append(newArena(t).Alloc(size)[:0], noise(0, size)...)}
}

func (v *deferredValue) addTo(reply *oncrpc.Reply) {
	reply.Defer(func() {
		clear(v.data)
		v.first.Add(1)
	})
	reply.Bulk(v.data)
	reply.Defer(func() { v.second.Add(1) })
}

// wantReleasedOnce goes on to reuse the server's replies and to shut it down, since either
// could release the value again.
func (v *deferredValue) wantReleasedOnce(r *contractRig, client oncrpc.Client) {
	r.t.Helper()
	must.Eventually(r.t, "the value is released", func() bool { return v.second.Load() > 0 })
	if client != nil {
		for range 4 {
			call := nullCall()
			call.Idempotent = true // the client may not have noticed a lost connection yet
			must.OK(r.t, client.Call(testContext(r.t), call))
		}
		must.OK(r.t, client.Close())
	}
	must.OK(r.t, r.server.Shutdown(testContext(r.t)))
	equal(r.t, "the number of releases", [2]int32{v.first.Load(), v.second.Load()}, [2]int32{1, 1})
}

// The transports refuse an oversized reply with different errors.
func TestContractDeferOfOversizedReply(t *testing.T) {
	for _, c := range []struct {
		name               string
		maxMessage, buffer int
	}{{"for the server", 64 << 10, 100_000}, {"for the buffer", 0, 50_000}} {
		t.Run(c.name, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, r *contractRig) {
				captureLog(t)
				value := newDeferredValue(t, 100_000)
				r.maxMessage = c.maxMessage
				client := r.connect(func(_ context.Context, _ *oncrpc.Request, reply *oncrpc.Reply) error {
					value.addTo(reply)
					return nil
				})
				call := bulkCall(c.buffer)
				call.Idempotent = true // and yet it must not be sent again
				err := client.Call(testContext(t), call)
				if err == nil {
					call.Results.Bulk()
					err = call.Results.Err()
				}
				if err == nil {
					t.Fatal("the call succeeded")
				}
				value.wantReleasedOnce(r, client)
			})
		})
	}
}

func TestContractDeferWhenNobodyWaits(t *testing.T) {
	type ends struct {
		rig    *contractRig
		client oncrpc.Client
		cancel func()
	}
	for _, c := range []struct {
		name      string
		interrupt func(ends)
		usable    bool // the client and the server, afterwards
	}{
		{"cancelled call", func(e ends) { e.cancel() }, true},
		{"lost connection", func(e ends) { e.rig.breakConnections() }, true},
		{"closed client", func(e ends) { must.OK(e.rig.t, e.client.Close()) }, false},
		{"closed server", func(e ends) { must.OK(e.rig.t, e.rig.server.Close()) }, false},
	} {
		for _, outcome := range []string{"results", "error", "cause"} {
			t.Run(c.name+"/"+outcome, func(t *testing.T) {
				eachTransport(t, func(t *testing.T, r *contractRig) {
					logged, value, p := captureLog(t), newDeferredValue(t, 100_000), newProgram(t)
					// TCP has no message that tells the server of a cancellation.
					contextEnds := r.device != nil || c.name != "cancelled call"
					client := r.connect(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
						value.addTo(reply)
						p.entered <- request.Peer
						if contextEnds {
							<-ctx.Done()
						}
						<-p.gate
						return map[string]error{"error": ctx.Err(), "cause": context.Cause(ctx)}[outcome]
					})
					ctx, cancel := context.WithCancel(testContext(t))
					defer cancel()
					ended := start(ctx, client, bulkCall(100_000))
					receive(t, p.entered)
					c.interrupt(ends{r, client, cancel})
					must.Match(t, receive(t, ended), oncrpc.ErrOutcomeUnknown)
					equal(t, "the number of releases while the handler runs", value.first.Load(), 0)

					p.open()
					if !c.usable {
						client = nil
					}
					value.wantReleasedOnce(r, client)
					equal(t, "the log", logged.take(), "")
				})
			})
		}
	}
}

// Here the interruptions fall anywhere, also while a reply is on its way.
func TestContractDeferUnderInterruptions(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		const size = 200_000
		arena, want := newArena(t), noise(0, size)
		var held atomic.Int64
		client := r.connect(func(_ context.Context, _ *oncrpc.Request, reply *oncrpc.Reply) error {
			data := arena.Alloc(size)
			copy(data, want)
			held.Add(1)
			reply.Bulk(data)
			reply.Defer(func() {
				clear(data)
				if err := arena.Free(data); err != nil {
					t.Error(err)
				}
				held.Add(-1)
			})
			return nil
		})
		pipeline := client.Pipeline()
		for round := range 40 {
			for range 8 {
				call := bulkCall(size)
				call.Idempotent = true
				pipeline.Start(call)
			}
			time.Sleep(time.Duration(round) * 20 * time.Microsecond)
			if round%2 == 0 {
				r.breakConnections()
			} else {
				pipeline.Cancel(errContractCause)
			}
			for call := range waitForAll(t, pipeline) {
				if !errors.Is(call.Err, errContractCause) {
					must.OK(t, call.Err)
					equal(t, "whether the data is right", bytes.Equal(call.Results.Bulk(), want), true)
				}
			}
		}
		must.OK(t, client.Close())
		must.OK(t, r.server.Shutdown(testContext(t)))
		must.Eventually(t, "every value is released", func() bool { return held.Load() == 0 })
	})
}

// The first reply's value is released, so the second reply must not refer to it.
func TestContractDeferUnderCacheReplies(t *testing.T) {
	eachTransport(t, func(t *testing.T, r *contractRig) {
		value, p := newDeferredValue(t, 100_000), newProgram(t)
		client := r.connect(oncrpc.CacheReplies(oncrpc.HandlerFunc(func(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
			value.addTo(reply)
			p.entered <- request.Peer
			<-p.gate
			return nil
		}), nil).ServeRPC)
		call := bulkCall(100_000)
		call.Idempotent = true
		ended := start(testContext(t), client, call)
		receive(t, p.entered)
		r.breakConnections()
		p.open()
		must.OK(t, receive(t, ended))
		equal(t, "whether the data is right", bytes.Equal(call.Results.Bulk(), noise(0, 100_000)), true)
		value.wantReleasedOnce(r, client)
	})
}
