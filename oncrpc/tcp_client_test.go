package oncrpc

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

func TestTCPCarriesEverySize(t *testing.T) {
	client := dial(t, serve(t, &TCPServer{Handler: echo}), nil)
	var callers sync.WaitGroup
	for _, size := range []int{0, 1, 2, 3, 4, 5, 4095, recordStep - 44, recordStep + 1, 1 << 20, 16 << 20} {
		callers.Go(func() {
			data := bytes.Repeat([]byte("1234567"), size/7+1)[:size]
			call := echoCall(data)
			if err := client.Call(t.Context(), call); err != nil || !bytes.Equal(call.Results.Bulk(), data) {
				t.Errorf("%d bytes: error %v, or other bytes", size, err)
			}
		})
	}
	callers.Wait()
}

func TestPipelineReturnsEachCallOnce(t *testing.T) {
	p := dial(t, serve(t, &TCPServer{Handler: echo, MaxCalls: 3}), &TCPConfig{MaxMessage: 100}).Pipeline()
	ragged := echoCall(nil)
	must.Value(ragged.Args.Write([]byte{1}))
	want := map[*Call]error{ragged: ErrBadXDR, echoCall(make([]byte, 100)): ErrTooLarge}
	for i := range 500 {
		want[echoCall(words(uint32(i)))] = nil
	}
	for call := range want {
		p.Start(call)
	}
	for _, call := range finishAll(t, p, len(want)) {
		wantErr, expected := want[call]
		if !expected || !errors.Is(call.Err, wantErr) || errors.Is(call.Err, ErrOutcomeUnknown) ||
			call.Err == nil && !bytes.Equal(call.Results.Bulk(), call.Args.Items()[0].Data) {
			t.Fatalf("a call came twice, with other bytes or with %v", call.Err)
		}
		delete(want, call)
	}
	if n := must.Value(p.Wait(t.Context(), make([]*Call, 1))); n != 0 {
		t.Error("an idle pipeline returned a call")
	}
}

func TestCancellingSparesTheNeighboursAndTheBuffer(t *testing.T) {
	g := newGate()
	client := dial(t, serve(t, &TCPServer{Handler: g}), nil)
	neighbour, cancelled, timedOut := client.Pipeline(), client.Pipeline(), heldCall()
	neighbour.Start(heldCall())
	cancelled.Start(heldCall())
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		for range 3 {
			<-g.entered
		}
		cancel()
	}()
	must.Match(t, client.Call(ctx, timedOut), context.Canceled, ErrOutcomeUnknown)
	_, err := cancelled.Wait(ctx, make([]*Call, 1))
	must.Match(t, err, context.Canceled)
	cancelled.Cancel(os.ErrClosed)
	must.Match(t, finishAll(t, cancelled, 1)[0].Err, os.ErrClosed, ErrOutcomeUnknown)
	if err := client.Call(ctx, echoCall(nil)); errors.Is(err, ErrOutcomeUnknown) || err == nil {
		t.Errorf("a call that was never sent gives %v", err)
	}

	close(g.open)
	must.Match(t, finishAll(t, neighbour, 1)[0].Err, nil)
	must.Match(t, client.Call(t.Context(), echoCall(nil)), nil)
	if timedOut.Results.Bulk(); !bytes.Equal(timedOut.Buffers[0], make([]byte, 4)) {
		t.Error("a late reply reached the buffer of a cancelled call")
	}
}

func TestOnlyIdempotentCallsAreSentAgain(t *testing.T) {
	listener := listen(t)
	p := dial(t, listener.Addr().String(), nil).Pipeline()
	safe, unsafe := echoCall([]byte("safe")), echoCall([]byte("unsafe"))
	safe.Idempotent = true
	p.Start(safe, unsafe)
	first := newRawPeer(t, must.Value(listener.Accept()))
	sent := first.receive()
	first.receive()
	_ = first.Close()
	must.Match(t, finishAll(t, p, 1)[0].Err, ErrOutcomeUnknown)

	second := newRawPeer(t, must.Value(listener.Accept()))
	if again := second.receive(); !bytes.Equal(again, sent) {
		t.Fatalf("sent %x, and then %x", sent, again)
	}
	xid, _ := Peek(sent)
	second.send(words(xid+1, 1, 0, 0, 0, 0))     // a reply to the call that has ended
	second.send(callMessage(echoCall(nil), xid)) // a callback, with no handler for it
	second.send(answer(t.Context(), echo, nil, sent))
	if call := finishAll(t, p, 1)[0]; call != safe || !safe.Resent || unsafe.Resent || string(call.Results.Bulk()) != "safe" {
		t.Fatalf("the call ended with %v", call.Err)
	}
	p.Start(echoCall([]byte("next")))
	if next := second.receive(); !bytes.HasSuffix(next, []byte("next")) {
		t.Errorf("then came %q", next)
	}
}

func TestGivingUpOnAServerAndFindingItAgain(t *testing.T) {
	listener := listen(t)
	client := dial(t, listener.Addr().String(), &TCPConfig{ReconnectTimeout: 300 * time.Millisecond})
	accepted := 0
	var dropper sync.WaitGroup
	dropper.Go(func() {
		for ; ; accepted++ {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			_ = conn.Close()
		}
	})
	call := echoCall(nil)
	call.Idempotent = true
	if err := client.Call(t.Context(), call); err == nil {
		t.Fatal("a server that drops every connection answered")
	}
	_ = listener.Close()
	if dropper.Wait(); accepted > 12 {
		t.Errorf("%d connections show no back-off", accepted)
	}

	server := &TCPServer{Handler: echo}
	again := must.Value(new(net.ListenConfig).Listen(t.Context(), "tcp", listener.Addr().String()))
	dropper.Go(func() { _ = server.Serve(again) })
	defer dropper.Wait()
	defer func() { _ = server.Close() }()
	for tries := 0; client.Call(t.Context(), call) != nil; tries++ { // a loaded machine may outlast the timeout
		if tries == 20 {
			t.Fatal(call.Err)
		}
	}
}

func TestAnOversizedReplyFailsItsCall(t *testing.T) {
	client := dial(t, serve(t, &TCPServer{Handler: HandlerFunc(func(_ context.Context, _ *Request, reply *Reply) error {
		reply.Bulk(reply.Buffer(200))
		return nil
	})}), &TCPConfig{MaxMessage: 100})
	must.Match(t, client.Call(t.Context(), &Call{Idempotent: true}), ErrTooLarge, ErrOutcomeUnknown)
}

func TestCloseEndsCalls(t *testing.T) {
	g := newGate()
	client := dial(t, serve(t, &TCPServer{Handler: g}), nil)
	p := client.Pipeline()
	p.Start(heldCall())
	<-g.entered
	must.Match(t, client.Close(), nil)
	must.Match(t, finishAll(t, p, 1)[0].Err, ErrClosed, ErrOutcomeUnknown)
	must.Match(t, client.Call(t.Context(), echoCall(nil)), ErrClosed)
}

func TestReservedPort(t *testing.T) {
	address := serve(t, &TCPServer{Handler: HandlerFunc(func(_ context.Context, request *Request, reply *Reply) error {
		reply.Uint32(uint32(request.Peer.RemoteAddr().Port()))
		return nil
	})})
	client, err := DialTCP(t.Context(), address, &TCPConfig{ReservedPort: true})
	if err != nil && os.Geteuid() != 0 {
		must.Match(t, err, syscall.EACCES)
		return
	}
	must.Match(t, err, nil)
	defer func() { _ = client.Close() }()
	var call Call
	must.Match(t, client.Call(t.Context(), &call), nil)
	if port := call.Results.Uint32(); port < firstReserved || port > lastReserved {
		t.Errorf("the source port is %d", port)
	}
	for range lastReserved - firstReserved + 10 { // a closed connection frees its port at once
		must.Match(t, must.Value(DialTCP(t.Context(), address, &TCPConfig{ReservedPort: true})).Close(), nil)
	}
}
