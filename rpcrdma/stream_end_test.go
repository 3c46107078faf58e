package rpcrdma_test

import (
	"context"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func (s *served) readError() error {
	_, err := s.Read(make([]byte, 1))
	return err
}

func (s *served) startRead() <-chan error {
	ended := make(chan error, 1)
	go func() { ended <- s.readError() }()
	return ended
}

// wantNothing checks that, for a moment, there is neither a call nor an end to read.
func (s *served) wantNothing() {
	s.t.Helper()
	must.OK(s.t, s.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	must.Match(s.t, s.readError(), os.ErrDeadlineExceeded)
	must.OK(s.t, s.SetReadDeadline(time.Now().Add(waitLimit)))
}

// leave ends a client's connection, and waits until the listener has noticed.
func (r *streamRig) leave(client *peer) {
	before := r.Stats().Disconnects
	client.close()
	must.Eventually(r.t, "the connection has ended", func() bool { return r.Stats().Disconnects > before })
}

func TestStreamHonoursDeadlines(t *testing.T) {
	client, server := newStreamRig(t, anyPort(rdmatest.Simulated(t)), nil, rpcrdma.StreamConfig{}).connect()
	server.wantNothing()

	must.OK(t, server.SetDeadline(time.Time{}))
	first, second := server.startRead(), server.startRead()
	must.OK(t, server.SetReadDeadline(time.Now().Add(5*time.Millisecond)))
	for _, read := range []<-chan error{first, second} {
		if err := receive(t, read); !os.IsTimeout(err) {
			t.Fatalf("a waiting Read ended with %v; want a timeout", err)
		}
	}

	// A deadline that has passed fails even what could go on, and harms nothing.
	client.post(wire.Header{}, rpcCall(1, 1, nil))
	must.OK(t, server.SetDeadline(time.Unix(1, 0)))
	must.Match(t, server.readError(), os.ErrDeadlineExceeded)
	must.OK(t, server.SetReadDeadline(time.Time{}))
	server.read()
	n, err := server.Write(marked(rpcReply(1, 1)))
	must.Match(t, err, os.ErrDeadlineExceeded)
	equal(t, "the bytes written too late", n, 0)
	must.OK(t, server.SetWriteDeadline(time.Time{}))
	server.write(rpcReply(1, 2))
	client.wantReply(rpcReply(1, 2))
}

func TestStreamCloseDeliversWrittenRepliesAndNoOthers(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := newStreamRig(t, anyPort(d), rpcrdma.NFS3, rpcrdma.StreamConfig{}).connect()
		data, buffer := noise(1, 1<<20), make([]byte, 1<<20)
		client.post(wire.Header{Writes: []wire.Chunk{{client.offer(buffer)}}}, nfsCall(1, nfsRead, nil))
		client.post(wire.Header{}, nfsCall(2, nfsGetAttr, nil))
		server.read()
		server.read()
		waiting := server.startRead()
		server.write(readReply(1, data))
		_, err := server.Write(marked(rpcReply(2))[:20])
		must.OK(t, err)
		must.OK(t, server.Close())

		must.Match(t, receive(t, waiting), net.ErrClosed)
		_, err = server.Write([]byte{0})
		for _, err := range []error{err, server.readError(), server.SetDeadline(time.Time{}), server.Close()} {
			must.Match(t, err, net.ErrClosed)
		}
		equal(t, "the XID answered", client.receive().XID, 1)
		wantBytes(t, "the data", buffer, data)
		client.wantSilentEnd()
	})
}

func TestStreamClosesTheConnectionWhenNoReplyComes(t *testing.T) {
	for _, never := range []string{"accepted", "read", "answered"} {
		t.Run("never "+never, func(t *testing.T) {
			rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
				rig := newStreamRig(t, anyPort(d), nil, rpcrdma.StreamConfig{ReplyTimeout: 500 * time.Millisecond})
				// The server waits from the start, so that it cannot miss the connection.
				ended := make(chan error, 1)
				go func() {
					if never == "accepted" {
						return
					}
					conn, err := rig.Accept()
					if err == nil && never == "answered" {
						_, err = io.Copy(io.Discard, conn)
					}
					ended <- err
				}()
				client := usualClient.dial(t, rig.address())
				client.post(wire.Header{}, rpcCall(1, 1, nil))
				client.wantSilentEnd()
				if never != "answered" {
					return
				}
				if err := receive(t, ended); err == nil || !strings.Contains(err.Error(), "ReplyTimeout") {
					t.Errorf("Read ended with %v; want it to name ReplyTimeout", err)
				}
			})
		})
	}
}

func TestStreamRunsAResentCallOnce(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		rig := newStreamRig(t, anyPort(d), rpcrdma.NFS3, rpcrdma.StreamConfig{})
		answered, running, unread := nfsCall(1, nfsRemove, nil), nfsCall(2, nfsWrite, writeArgs(noise(1, 99))), nfsCall(3, nfsRemove, nil)
		harmless := nfsCall(4, nfsGetAttr, nil)
		client, first := rig.connect()
		for _, call := range [][]byte{answered, harmless, running} {
			client.post(wire.Header{}, call)
			first.wantCall(call)
		}
		first.write(rpcReply(1, 11))
		first.write(rpcReply(4, 44))
		client.post(wire.Header{}, unread)
		rig.awaitCalls(5)
		rig.leave(client)

		client, second := rig.connect()
		client.post(wire.Header{}, answered)
		client.wantReply(rpcReply(1, 11))
		for xid, call := range map[uint32][]byte{3: unread, 4: harmless} {
			client.post(wire.Header{}, call)
			second.wantCall(call)
			second.write(rpcReply(xid, 5))
			client.wantReply(rpcReply(xid, 5))
		}

		// The old connection stays open for the reply that the new one waits for.
		client.post(wire.Header{}, running)
		second.wantNothing()
		first.wantNothing()
		first.write(rpcReply(2, 22))
		client.wantReply(rpcReply(2, 22))
		equal(t, "the old connection's end", first.readError(), io.EOF)
		_, err := first.Write([]byte{0})
		must.Match(t, err, io.ErrClosedPipe)
	})
}

// A hard mount sends the call again for as long as it takes.
func TestStreamPassesOnAReplyThatComesAfterTheTimeout(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		const timeout = 500 * time.Millisecond
		rig := newStreamRig(t, anyPort(d), rpcrdma.NFS3, rpcrdma.StreamConfig{ReplyTimeout: timeout})
		write := nfsCall(1, nfsWrite, writeArgs(noise(1, 99)))
		client := usualClient.dial(t, rig.address())
		client.post(wire.Header{}, write)
		server := rig.accept()
		server.wantCall(write)
		client.wantSilentEnd()

		client = usualClient.dial(t, rig.address())
		client.post(wire.Header{}, write)
		time.Sleep(2 * timeout)
		server.write(rpcReply(1, 11))
		client.wantReply(rpcReply(1, 11))
		equal(t, "the old connection's end", server.readError(), io.EOF)
	})
}

func TestStreamDoesNotRepeatACallThatMayHaveRun(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		rig := newStreamRig(t, anyPort(d), rpcrdma.NFS3, rpcrdma.StreamConfig{})
		client, server := rig.connect()
		client.post(wire.Header{}, nfsCall(1, nfsRemove, nil))
		server.read()
		must.OK(t, server.Close())
		client.wantSilentEnd()

		client, server = rig.connect()
		client.post(wire.Header{}, nfsCall(1, nfsRemove, nil))
		client.wantReply(words(nil, 1, 1, 0, 0, 0, 5)) // SYSTEM_ERR
		server.wantNothing()
	})
}

func TestStreamListenerCloseSparesAcceptedConnections(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		rig := newStreamRig(t, anyPort(d), nil, rpcrdma.StreamConfig{})
		client, server := rig.connect()
		waiting := usualClient.dial(t, rig.address())
		waiting.post(wire.Header{}, rpcCall(1, 1, nil))
		rig.awaitCalls(2)
		must.OK(t, rig.Close())
		must.OK(t, rig.Close())
		_, err := rig.Accept()
		must.Match(t, err, net.ErrClosed)
		waiting.wantSilentEnd()

		client.post(wire.Header{}, rpcCall(1, 1, nil))
		server.read()
		server.write(rpcReply(1))
		client.wantReply(rpcReply(1))
	})
}

func TestStreamShutdownWaitsForRepliesUntilItsContextEnds(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		rig := newStreamRig(t, anyPort(d), nil, rpcrdma.StreamConfig{})
		quickClient, quick := rig.connect()
		stuckClient, stuck := rig.connect()
		quickClient.post(wire.Header{}, rpcCall(1, 1, nil))
		stuckClient.post(wire.Header{}, rpcCall(1, 1, nil))
		quick.read()
		stuck.read()

		ctx, cancel := context.WithCancel(testContext(t))
		defer cancel()
		ended := make(chan error, 1)
		go func() { ended <- rig.Shutdown(ctx) }()
		_, err := rig.Accept()
		must.Match(t, err, net.ErrClosed)
		quick.write(rpcReply(1))
		quickClient.wantReply(rpcReply(1))
		equal(t, "the end of a drained connection", quick.readError(), io.EOF)

		cancel()
		must.Match(t, receive(t, ended), context.Canceled)
		must.Match(t, stuck.readError(), oncrpc.ErrServerClosed)
		stuckClient.wantSilentEnd()
	})
}

func TestListenStreamRefusesNegativeLimits(t *testing.T) {
	d := rdmatest.Simulated(t)
	for name, config := range map[string]rpcrdma.StreamConfig{
		"ReplyTimeout": {ReplyTimeout: -1}, "CacheBytes": {CacheBytes: -1}, "Credits": {ServerConfig: rpcrdma.ServerConfig{Credits: -1}},
	} {
		if _, err := rpcrdma.ListenStream(testContext(t), anyPort(d), nil, &config); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("the error is %v; want it to name %s", err, name)
		}
	}
}
