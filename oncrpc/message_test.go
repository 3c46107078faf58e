package oncrpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

func TestCallHeader(t *testing.T) {
	call := Call{Program: 100003, Version: 4, Procedure: 1, Credential: Auth{Flavor: 9, Body: []byte{1}}}
	want := words(77, 0, 2, 100003, 4, 1, 9, 1, 1<<24, 0, 0)
	if got := call.AppendHeader(nil, 77); !bytes.Equal(got, want) || call.HeaderLen() != len(want) {
		t.Errorf("got %x (HeaderLen %d), want %x", got, call.HeaderLen(), want)
	}
}

func TestRefusalsOnTheWire(t *testing.T) {
	for _, test := range []struct {
		returned, seen error
		wire           []byte
	}{
		{nil, nil, words(0, 0, 0, 0, 42)},
		{ErrProgramUnavailable, ErrProgramUnavailable, words(0, 0, 0, 1)},
		{&VersionError{2, 4}, &VersionError{2, 4}, words(0, 0, 0, 2, 2, 4)},
		{fmt.Errorf("wrapped: %w", ErrProcedureUnavailable), ErrProcedureUnavailable, words(0, 0, 0, 3)},
		{ErrGarbageArgs, ErrGarbageArgs, words(0, 0, 0, 4)},
		{errors.New("a private detail"), ErrSystem, words(0, 0, 0, 5)},
		{AuthTooWeak, AuthTooWeak, words(1, 1, 5)},
	} {
		var call Call
		message := answer(t.Context(), HandlerFunc(func(_ context.Context, _ *Request, reply *Reply) error {
			reply.Uint32(42)
			return test.returned
		}), nil, callMessage(&call, 5))
		if want := append(words(5, 1), test.wire...); !bytes.Equal(message, want) {
			t.Errorf("%v: sent %x, want %x", test.returned, message, want)
		}
		if call.SetReply(message, nil); !reflect.DeepEqual(call.Err, test.seen) {
			t.Errorf("%v: the client saw %v", test.returned, call.Err)
		}
	}
}

func TestBadCallsAndHandlers(t *testing.T) {
	plain := callMessage(new(Call), 1)
	for name, test := range map[string]struct {
		message []byte
		handler HandlerFunc
		want    error
	}{
		"another RPC version": {words(1, 0, 3, 0, 0, 0, 0, 0, 0, 0), nil, ErrRPCVersion},
		"short header":        {words(1, 0, 2, 0), nil, ErrGarbageArgs},
		"long credential":     {append(words(1, 0, 2, 0, 0, 0, 1, 404), make([]byte, 412)...), nil, AuthBadCredential},
		"no verifier":         {plain[:32], nil, AuthBadVerifier},
		"missing arguments":   {plain, echo, ErrGarbageArgs},
		"panic":               {plain, func(context.Context, *Request, *Reply) error { panic("on purpose") }, ErrSystem},
		"ragged results": {plain, func(_ context.Context, _ *Request, reply *Reply) error {
			_, err := reply.Write([]byte{1})
			return err
		}, ErrSystem},
	} {
		t.Run(name, func(t *testing.T) {
			var call Call
			call.SetReply(answer(t.Context(), test.handler, nil, test.message), nil)
			must.Match(t, call.Err, test.want)
		})
	}
}

func TestMalformedRepliesLeaveTheOutcomeUnknown(t *testing.T) {
	for _, message := range [][]byte{words(1, 1), words(1, 1, 2), words(1, 1, 0, 0, 0, 6), words(1, 1, 1, 2), words(1, 1, 0, 0, 0, 2, 1)} {
		var call Call
		call.SetReply(message, nil)
		must.Match(t, call.Err, ErrBadXDR, ErrOutcomeUnknown)
	}
}

func TestSysCredential(t *testing.T) {
	want := SysCredential{Stamp: 1, Machine: "host5", UID: 1000, GID: 100, Groups: []uint32{4, 27}}
	auth := must.Value(want.Auth())
	if got := must.Value(auth.Sys()); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	for _, large := range []SysCredential{{Groups: make([]uint32, MaxGroups+1)}, {Machine: strings.Repeat("x", 256)}} {
		if _, err := large.Auth(); err == nil {
			t.Errorf("%+v was encoded", large)
		}
	}
	auth.Body = auth.Body[:len(auth.Body)-unit]
	_, err := auth.Sys()
	must.Match(t, err, AuthBadCredential)
	_, err = new(Auth).Sys()
	must.Match(t, err, AuthTooWeak)
}

func TestReplyBufferHidesEarlierBytes(t *testing.T) {
	reply := Reply{Allocate: func(int) []byte { return []byte("secret") }}
	if got := reply.Buffer(4); !bytes.Equal(got[:cap(got)], make([]byte, 4)) {
		t.Errorf("got %q", got[:cap(got)])
	}
}

func TestMux(t *testing.T) {
	var mux Mux
	mux.Handle(7, 1, echo)
	mux.Handle(7, 4, echo)
	for _, test := range []struct {
		program, version uint32
		want             error
	}{{7, 1, nil}, {7, 4, nil}, {7, 2, &VersionError{1, 4}}, {8, 1, ErrProgramUnavailable}} {
		call := echoCall(nil)
		call.Program, call.Version = test.program, test.version
		if call.SetReply(answer(t.Context(), &mux, nil, callMessage(call, 1)), nil); !reflect.DeepEqual(call.Err, test.want) {
			t.Errorf("%+v: got %v", test, call.Err)
		}
	}
	defer func() {
		if recover() == nil {
			t.Error("a second handler was taken")
		}
	}()
	mux.Handle(7, 1, echo)
}

// Any bytes, taken as a call, get a reply that parses; taken as a reply, they give
// results or an error.
func FuzzMessage(f *testing.F) {
	call := echoCall([]byte("hello"))
	call.Credential = must.Value((&SysCredential{Machine: "host", Groups: []uint32{1}}).Auth())
	f.Add(callMessage(call, 1), 0)
	f.Add(answer(f.Context(), echo, nil, callMessage(call, 1)), 5)
	f.Add(words(1, 1, 1, 0, 2, 2), 0)
	handler := HandlerFunc(func(ctx context.Context, request *Request, reply *Reply) error {
		if _, err := request.Credential.Sys(); errors.Is(err, AuthBadCredential) {
			return err
		}
		return echo(ctx, request, reply)
	})
	f.Fuzz(func(t *testing.T, message []byte, placed int) {
		call := Call{Buffers: [][]byte{make([]byte, 16)}}
		switch xid, direction := Peek(message); direction {
		case CallMessage:
			reply := answer(t.Context(), handler, nil, message)
			got, direction := Peek(reply)
			call.SetReply(reply, nil)
			if got != xid || direction != ReplyMessage || errors.Is(call.Err, ErrBadXDR) || errors.Is(call.Err, ErrSystem) {
				t.Fatalf("the reply %x gives %v", reply, call.Err)
			}
		case ReplyMessage:
			call.SetReply(message, []int{placed})
			if data := call.Results.Bulk(); len(data) > 0 && (call.Err != nil || call.Results.Err() != nil) {
				t.Fatalf("data %x came with an error", data)
			}
		case NotRPC:
		}
	})
}
