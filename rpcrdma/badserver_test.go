package rpcrdma_test

import (
	"bytes"
	"math"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

// readCall offers buffer for a result.
func readCall(buffer []byte) *oncrpc.Call {
	call := nullCall()
	call.Buffers = [][]byte{buffer}
	return call
}

func TestAResultHasTheLengthThatWasWritten(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		client, server := listen(t, d).connect(rpcrdma.ClientConfig{Strategy: strategy})
		call := readCall(make([]byte, 64<<10))
		for _, data := range []string{"hello", ""} {
			ended := start(server.ctx, client, call)
			m := server.receive()
			must.OK(t, server.write(m.Writes[0][0], []byte(data)))
			server.send(replyPlacing(m, uint32(len(data))))
			must.OK(t, receive(t, ended))
			equal(t, "the result", string(call.Results.Bulk()), data)
			stats := client.Stats()
			equal(t, "the number of keys ended", stats.Revocations, stats.WriteChunks)
		}
	})
}

func TestDataIsRightWhateverTheLengthOfTheHeaderBeforeIt(t *testing.T) {
	client, server := listen(t, rdmatest.Simulated(t)).connect(rpcrdma.ClientConfig{})
	for _, verifier := range []int{0, 1, 8, 400} {
		for _, attributes := range []int{0, 84} {
			call, data := readCall(make([]byte, 8192)), noise(verifier, 8191)
			ended := start(server.ctx, client, call)
			m := server.receive()
			must.OK(t, server.write(m.Writes[0][0], data))
			m.Writes[0][0].Len = uint32(len(data))
			var body oncrpc.Encoder
			_, _ = body.Write(words(m.Append(nil), m.XID, 1, 0, 2))
			body.Opaque(make([]byte, verifier))
			body.Uint32(0)
			body.Opaque(make([]byte, attributes))
			body.Uint32(uint32(len(data)))
			server.send(body.Bytes())
			must.OK(t, receive(t, ended))
			if len(call.Results.Opaque()) != attributes || !bytes.Equal(call.Results.Bulk(), data) {
				t.Fatalf("wrong results behind a verifier of %d bytes and attributes of %d", verifier, attributes)
			}
		}
	}
}

func TestAnErrorOrAFalseReplyFailsOnlyItsCall(t *testing.T) {
	changed := func(change func(*message)) func(message) []byte {
		return func(m message) []byte {
			change(&m)
			return append(m.Append(nil), rpcReply(m.XID, 8)...)
		}
	}
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		client, server := listen(t, d).connect(rpcrdma.ClientConfig{Strategy: strategy})
		for _, test := range []struct {
			answer func(message) []byte
			want   error
		}{
			{func(m message) []byte { return words(nil, m.XID, 1, 8, 4, 2) }, rpcrdma.ErrChunk},
			{func(m message) []byte { return words(nil, m.XID, 1, 8, 4, 1, 2, 3) }, rpcrdma.ErrVersion},
			{func(m message) []byte { return replyPlacing(m, 8193) }, rpcrdma.ErrProtocol},
			{changed(func(m *message) { m.Writes[0][0].Key++ }), rpcrdma.ErrProtocol},
			{changed(func(m *message) { m.Writes[0][0].Offset++ }), rpcrdma.ErrProtocol},
			{changed(func(m *message) { m.Writes = append(m.Writes, m.Writes[0]) }), rpcrdma.ErrProtocol},
			{changed(func(m *message) { m.HasReply = true }), rpcrdma.ErrProtocol},
			{changed(func(m *message) { m.Type = wire.NoMessage }), rpcrdma.ErrProtocol},
			{changed(func(m *message) { m.Reads = []wire.ReadSegment{{}} }), rpcrdma.ErrProtocol},
		} {
			ended := start(server.ctx, client, readCall(make([]byte, 8192)))
			server.send(test.answer(server.receive()))
			must.Match(t, receive(t, ended), test.want, oncrpc.ErrOutcomeUnknown)
			stats := client.Stats()
			equal(t, "the number of keys ended", stats.Revocations, stats.WriteChunks)
			server.warmUp(client, 8)
		}
	})
}

func TestJunkIsDroppedAndUsesUpNothing(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		callbacks := newProgram(t)
		client, server := listen(t, d).connect(rpcrdma.ClientConfig{Callbacks: callbacks})
		// Every receive buffer gets to hold a callback, for a short message to uncover.
		callback := append(plainHeader(7, 1), rpcCall(7, procNull, nil)...)
		const laps = 40
		for range laps {
			server.send(callback)
			equal(t, "the XID of the callback's reply", server.receive().XID, 7)
		}
		pinned := sys.Current().Ledger().Pinned()
		ended := start(server.ctx, client, nullCall())
		m := server.receive()
		junk := [][]byte{
			replyTo(message{Header: wire.Header{XID: m.XID + 1}}, math.MaxUint32),
			append(words(nil, m.XID, 2, 8, 0, 0, 0, 0), rpcReply(m.XID)...),
			append(words(nil, m.XID, 1, 8, 0, 5, 0, 0), rpcReply(m.XID)...),
			append(plainHeader(m.XID, 8), rpcReply(m.XID+1)...),
			words(nil, m.XID, 1, 8, 4, 3),
			words(nil, m.XID, 1, 8, 3, 0, 0, 0),
		}
		for n := range 36 {
			junk = append(junk, callback[:n])
		}
		for i, each := range junk {
			server.send(each)
			must.Eventually(t, "the message is dropped", func() bool { return client.Stats().Dropped == uint64(i+1) })
		}
		server.send(replyTo(m, 8))
		must.OK(t, receive(t, ended))
		equal(t, "the number of callbacks", callbacks.runs.Load(), laps)
		if now := sys.Current().Ledger().Pinned(); now-pinned > int64(len(junk)+2)*2*4096 {
			t.Fatalf("pinned memory grew from %d to %d, more than the scripted server's own", pinned, now)
		}
	})
}

func TestACallbackIsNotTakenForAReply(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := listen(t, d).connect(rpcrdma.ClientConfig{})
		call := nullCall()
		ended := start(server.ctx, client, call)
		m := server.receive()
		server.send(append(plainHeader(m.XID, 1), rpcCall(m.XID, procNull, nil)...))
		server.send(replyTo(m, 1, 42))
		must.OK(t, receive(t, ended))
		equal(t, "the result", call.Results.Uint32(), 42)
		equal(t, "the number of messages dropped", client.Stats().Dropped, 1)
	})
}

func TestACallbackWithChunksGetsAnError(t *testing.T) {
	callbacks := newProgram(t)
	_, server := listen(t, rdmatest.Simulated(t)).connect(rpcrdma.ClientConfig{Callbacks: callbacks})
	segment := server.offer(make([]byte, 64))
	equal(t, "the code", server.exchange(wire.Header{XID: 1, Writes: []wire.Chunk{{segment}}}, rpcCall(1, procNull, nil)).Code, wire.ErrChunk)
	equal(t, "the code", server.exchange(wire.Header{XID: 2, Type: wire.NoMessage, Reads: []wire.ReadSegment{{Segment: segment}}}, nil).Code, wire.ErrChunk)
	equal(t, "the number of callbacks", callbacks.runs.Load(), 0)
}

// The server's next message proves how many calls the client had sent before it:
// the client answers a callback only after it has acted on the replies before.
func TestCallsInFlightFollowTheGrant(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := listen(t, d).connect(rpcrdma.ClientConfig{Callbacks: newProgram(t), Credits: 32})
		pipeline := client.Pipeline()
		for range 100 {
			pipeline.Start(nullCall())
		}
		var held []message
		settle := func(want int) {
			t.Helper()
			for len(held) < want {
				held = append(held, server.receive())
			}
			server.exchange(wire.Header{XID: 0}, rpcCall(0, procNull, nil))
		}
		answer := func(grant uint32) {
			server.send(replyTo(held[0], grant))
			held = held[1:]
		}
		settle(1)
		answer(5)
		settle(5)
		answer(2)
		settle(4)
		answer(0) // read as 1
		answer(0)
		answer(0)
		settle(1)
		answer(math.MaxUint32)
		settle(32)
		pipeline.Cancel(nil)
		equal(t, "the number of calls back", len(drain(server.ctx, pipeline)), 100)
	})
}

func TestAServerWithNoPrivateDataGetsTheSmallestThreshold(t *testing.T) {
	listener := listen(t, rdmatest.Simulated(t))
	listener.hello = nil
	client, server := listener.connect(rpcrdma.ClientConfig{})
	terms := client.Terms()
	equal(t, "the thresholds", [2]int{terms.InlineCall, terms.InlineReply}, [2]int{1024, 1024})
	equal(t, "the client's private data", string(server.cm.Peer().PrivateData[:8]), "\xf6\xab\x0e\x18\x01\x01\x03\x03")
}

func TestRemoteInvalidationIsOfferedOnlyWithWindows(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		client := dial(t, serve(t, d, newProgram(t), rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{Strategy: strategy})
		oneKey := readCall(make([]byte, 8192))
		must.OK(t, client.Call(testContext(t), oneKey))
		newMirrorCall(heap, 0, 0, 8192, 0).roundTrip(testContext(t), t, client) // two keys
		want := [2]uint64{0, 3}
		if strategy == frwr.Windows {
			want = [2]uint64{1, 2}
		}
		stats := client.Stats()
		equal(t, "the keys ended remotely and locally", [2]uint64{stats.RemoteInvalidations, stats.Revocations}, want)
	})
}

func TestInvalidatingAnotherCallsKeyEndsTheConnection(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := listen(t, d).connect(rpcrdma.ClientConfig{Strategy: frwr.Windows})
		server.warmUp(client, 8)
		victim := start(server.ctx, client, readCall(make([]byte, 8192)))
		key := server.receive().Writes[0][0].Key
		other := start(server.ctx, client, nullCall())
		// The client may break the connection before it acknowledges this.
		_ = server.do(uverbs.SendWR{Op: uverbs.OpSendInvalidate, RKey: key}, replyTo(server.receive(), 8))
		must.Match(t, receive(t, victim), rpcrdma.ErrProtocol, oncrpc.ErrOutcomeUnknown)
		must.OK(t, receive(t, other))
	})
}
