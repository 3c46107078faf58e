package oncrpc

import (
	"bytes"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/transport/redial"
)

func TestCallsAreResentInTheirOrder(t *testing.T) {
	listener := listen(t)
	p := dial(t, listener.Addr().String(), nil).Pipeline()
	first := newRawPeer(t, must.Value(listener.Accept()))
	var sent [][]byte
	for range 50 {
		p.Start(&Call{Idempotent: true})
		sent = append(sent, first.receive())
	}
	_ = first.Close()
	second := newRawPeer(t, must.Value(listener.Accept()))
	for i, want := range sent {
		if !bytes.Equal(second.receive(), want) {
			t.Fatalf("another call took the place of call %d", i)
		}
	}
}

// The server answers other calls, so ReconnectTimeout never passes.
func TestACallThatBreaksEveryConnectionEnds(t *testing.T) {
	listener := listen(t)
	client := dial(t, listener.Addr().String(), nil)
	p, other := client.Pipeline(), client.Pipeline()
	p.Start(&Call{Idempotent: true})
	for range redial.MaxLosses {
		server := newRawPeer(t, must.Value(listener.Accept()))
		server.receive()
		other.Start(echoCall(nil))
		server.send(answer(t.Context(), echo, nil, server.receive()))
		finishAll(t, other, 1)
		_ = server.Close()
	}
	must.Match(t, finishAll(t, p, 1)[0].Err, ErrOutcomeUnknown)
}
