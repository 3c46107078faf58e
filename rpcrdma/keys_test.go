package rpcrdma_test

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

func untouched(t *testing.T, buffer []byte) {
	t.Helper()
	if !bytes.Equal(buffer, make([]byte, len(buffer))) {
		t.Fatal("the server wrote to memory that was not open to it")
	}
}

func TestAKeyIsDeadOnceItsCallHasEnded(t *testing.T) {
	// Each ends the call, and returns the connection on which to try its key.
	type ending func(listener *scriptedServer, client *rpcrdma.Client, server *peer, m message, cancel func(), ended <-chan error) *peer
	for name, end := range map[string]ending{
		"success": func(_ *scriptedServer, _ *rpcrdma.Client, server *peer, m message, _ func(), ended <-chan error) *peer {
			server.send(replyPlacing(m, 0))
			must.OK(server.t, receive(server.t, ended))
			return server
		},
		"error": func(_ *scriptedServer, _ *rpcrdma.Client, server *peer, m message, _ func(), ended <-chan error) *peer {
			server.send(words(nil, m.XID, 1, 8, 4, 2))
			must.Match(server.t, receive(server.t, ended), rpcrdma.ErrChunk)
			return server
		},
		// A second call keeps the connection up, so only the key's end protects the buffer.
		"timeout": func(_ *scriptedServer, client *rpcrdma.Client, server *peer, _ message, cancel func(), ended <-chan error) *peer {
			start(server.ctx, client, idempotent(nullCall()))
			server.receive()
			cancel()
			must.Match(server.t, receive(server.t, ended), context.Canceled, oncrpc.ErrOutcomeUnknown)
			return server
		},
		"disconnect": func(listener *scriptedServer, client *rpcrdma.Client, server *peer, _ message, _ func(), ended <-chan error) *peer {
			server.close()
			must.Match(server.t, receive(server.t, ended), oncrpc.ErrOutcomeUnknown)
			start(server.ctx, client, nullCall())
			next := listener.accept()
			next.receive()
			return next
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
				listener := listen(t, d)
				client, server := listener.connect(rpcrdma.ClientConfig{Strategy: strategy, CancelGrace: time.Millisecond})
				server.warmUp(client, 8)
				buffer := newArena(t).Alloc(8192)
				ctx, cancel := context.WithCancel(server.ctx)
				defer cancel()
				// Either way the server gets the buffer itself, and no copy.
				call := readCall(buffer)
				if call.Idempotent = name == "timeout"; !call.Idempotent {
					ctx = context.WithoutCancel(ctx)
				}
				ended := start(ctx, client, call)
				m := server.receive()
				segment := m.Writes[0][0]
				must.OK(t, server.write(segment, []byte{0}))
				must.Match(t, end(listener, client, server, m, cancel, ended).write(segment, []byte("late")), uverbs.StatusRemoteAccess)
				untouched(t, buffer)
			})
		})
	}
}

func TestByDefaultAKeyOpensOnlyItsBytesWithOnlyItsRight(t *testing.T) {
	shifted := func(s wire.Segment, by int) wire.Segment {
		s.Offset += uint64(by)
		return s
	}
	const size = 8192
	for name, trespass := range map[string]func(server *peer, read, write wire.Segment) error{
		"before":              func(server *peer, _, write wire.Segment) error { return server.write(shifted(write, -1), []byte{1}) },
		"after":               func(server *peer, _, write wire.Segment) error { return server.write(shifted(write, size), []byte{1}) },
		"write the arguments": func(server *peer, read, _ wire.Segment) error { return server.write(read, []byte{1}) },
		"read beyond them": func(server *peer, read, _ wire.Segment) error {
			_, err := server.read(shifted(read, 1))
			return err
		},
		"read the result's buffer": func(server *peer, _, write wire.Segment) error {
			_, err := server.read(write)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
				client, server := listen(t, d).connect(rpcrdma.ClientConfig{})
				memory := newArena(t).Alloc(4 * size)
				call := readCall(memory[100:][:size])
				call.Args.Bulk(memory[2*size:][:size])
				ended := start(server.ctx, client, call)
				m := server.receive()
				must.Match(t, trespass(server, m.Reads[0].Segment, m.Writes[0][0]), uverbs.StatusRemoteAccess)
				server.close()
				must.Match(t, receive(t, ended), oncrpc.ErrOutcomeUnknown)
				untouched(t, memory)
			})
		})
	}
}

func TestAKeyOpensNothingToASecondServer(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		listener := listen(t, d)
		client, server := listener.connect(rpcrdma.ClientConfig{Strategy: strategy})
		_, stranger := listener.connect(rpcrdma.ClientConfig{Strategy: strategy})
		buffer := newArena(t).Alloc(8192)
		ended := start(server.ctx, client, readCall(buffer))
		m := server.receive()
		must.Match(t, stranger.write(m.Writes[0][0], []byte("mine")), uverbs.StatusRemoteAccess)
		server.send(replyPlacing(m, 0))
		must.OK(t, receive(t, ended))
		untouched(t, buffer)
	})
}

func TestAServerOpensNoMemoryAndTakesNoReads(t *testing.T) {
	client := usualClient.dial(t, serve(t, rdmatest.Simulated(t), newProgram(t), rpcrdma.ServerConfig{}).Addr())
	if depth := client.cm.Peer().InitiatorDepth; depth != 0 && depth != rdmacm.NoReads {
		t.Fatalf("the server allows %d RDMA Reads", depth)
	}
}

func TestTheDefaultStrategyIsTheSafeOneForTheDevice(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client := dial(t, serve(t, d, newProgram(t), rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{})
		device, err := uverbs.Open(d.Name)
		must.OK(t, err)
		defer func() { must.OK(t, device.Close()) }()
		want := frwr.PerCall
		if device.Driver() == "mlx5" && device.Attr().MemoryWindows {
			want = frwr.Windows
		}
		equal(t, "the strategy", client.Terms().Strategy, want)
	})
}

func TestTheReplyToAnUploadEndsItsKey(t *testing.T) {
	d, p := rdmatest.Simulated(t), newProgram(t)
	client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{Strategy: frwr.Windows})
	for range 50 { // the later ones run on the polling goroutine
		must.OK(t, client.Call(testContext(t), uploadCall(procNull, 20000)))
	}
	stats := client.Stats()
	equal(t, "the remote and the local invalidations", [2]uint64{stats.RemoteInvalidations, stats.Revocations}, [2]uint64{50, 0})
}
