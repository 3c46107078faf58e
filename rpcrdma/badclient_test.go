package rpcrdma_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

const rpcReplyHeaderLen = 24

// offerRead opens data as one Read chunk, cut into segments of the given sizes
// and one for the rest.
func (p *peer) offerRead(position int, data []byte, cuts ...int) (reads []wire.ReadSegment) {
	for _, n := range append(cuts, len(data)) {
		if n = min(n, len(data)); n > 0 {
			reads = append(reads, wire.ReadSegment{Position: uint32(position), Segment: p.offer(slices.Clone(data[:n]))})
			data = data[n:]
		}
	}
	return reads
}

// argumentsSeen calls procRaw, and returns the arguments as the handler had them.
func (p *peer) argumentsSeen(h wire.Header, inline []byte) []byte {
	p.t.Helper()
	long := make([]byte, 64<<10)
	h.Reply, h.HasReply = wire.Chunk{p.offer(long)}, true
	m := p.exchange(h, inline)
	if m.Type == wire.NoMessage {
		m.payload = long[:m.Reply.Size()]
	}
	if m.Type == wire.Error || m.Type == wire.Message && (len(m.Reply) != 1 || m.Reply.Size() != 0) {
		p.t.Fatalf("the answer is %+v", m.Header)
	}
	var results oncrpc.Decoder
	results.Reset(m.payload[rpcReplyHeaderLen:])
	return results.Opaque()
}

func TestReadChunksRebuildTheCallAsItIsOverTCP(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client := usualClient.dial(t, serve(t, d, newProgram(t), rpcrdma.ServerConfig{}).Addr())
		const first = rpcCallHeaderLen + 4
		verify := func(what string, h wire.Header, inline []byte, want *oncrpc.Encoder) {
			t.Helper()
			h.XID = 1
			if got := client.argumentsSeen(h, inline); !bytes.Equal(got, want.AppendTo(nil)) {
				t.Fatalf("%s: the handler saw %d other bytes", what, len(got))
			}
		}
		for _, size := range []int{5, 4093, 4094, 4095, 4096} {
			// The word after the data stands for the GETATTR that follows a WRITE.
			var args oncrpc.Encoder
			data := noise(size, size)
			args.Bulk(data)
			args.Uint32(9)
			inline, padded := rpcCall(1, procRaw, args.Bytes()), slices.Concat(data, oncrpc.Padding(size))
			verify(fmt.Sprint(size, " bare"), wire.Header{Reads: client.offerRead(first, data)}, inline, &args)
			verify(fmt.Sprint(size, " padded"), wire.Header{Reads: client.offerRead(first, padded)}, inline, &args)
			verify(fmt.Sprint(size, " and its padding"), wire.Header{Reads: client.offerRead(first, padded, size)}, inline, &args)
			verify(fmt.Sprint(size, " in pieces"), wire.Header{Reads: client.offerRead(first, data, 1, 2, 1)}, inline, &args)
		}

		var args oncrpc.Encoder
		a, b := noise(1, 5001), noise(2, 3)
		args.Bulk(a)
		args.String("between")
		args.Bulk(b)
		args.Uint32(9)
		stream := rpcCall(1, procRaw, args.Bytes())
		both := slices.Concat(client.offerRead(first, a, 100), client.offerRead(first+5004+16, b))
		verify("two chunks", wire.Header{Reads: both}, stream, &args)
		verify("two chunks, interleaved", wire.Header{Reads: []wire.ReadSegment{both[0], both[2], both[1]}}, stream, &args)
		verify("position zero and two chunks", wire.Header{Type: wire.NoMessage, Reads: slices.Concat(client.offerRead(0, stream, 7, 41), both)}, nil, &args)
		verify("position zero", wire.Header{Type: wire.NoMessage, Reads: client.offerRead(0, rpcCall(1, procRaw, args.AppendTo(nil)), 33)}, nil, &args)
	})
}

func TestTheRPCMessageFollowsAReplyChunkAtByte48(t *testing.T) {
	client := usualClient.dial(t, serve(t, rdmatest.Simulated(t), newProgram(t), rpcrdma.ServerConfig{}).Addr())
	m := client.exchange(wire.Header{XID: 5, HasReply: true, Reply: wire.Chunk{client.offer(make([]byte, 512))}}, rpcCall(5, procNull, nil))
	if !bytes.Equal(m.raw[48:], rpcReply(5)) {
		t.Fatalf("the reply is %x", m.raw)
	}
}

// produce is a handler whose results are bulk items of the sizes in its arguments.
var produce = oncrpc.HandlerFunc(func(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	for len(request.Args.Rest()) > 0 {
		size := int(request.Args.Uint32())
		reply.Bulk(append(reply.Buffer(size)[:0], noise(size, size)...))
	}
	return nil
})

func TestWriteChunksAreFilledAndEchoed(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		hello := peerHello
		hello.RemoteInvalidation = true
		script := usualClient
		script.params.PrivateData = hello.Bytes()
		client := script.dial(t, serve(t, d, produce, rpcrdma.ServerConfig{}).Addr())

		// Linux's form for a count that is no multiple of 4: the last segment is
		// shared, and must be neither written nor invalidated.
		data, pad, unused := make([]byte, 8193), []byte{1, 2, 3, 4}, make([]byte, 16)
		chunk := wire.Chunk{client.offer(data[:4096]), client.offer(data[4096:]), client.offer(pad)}
		m := client.exchange(wire.Header{XID: 1, Writes: []wire.Chunk{{}, chunk, {client.offer(unused)}}}, rpcCall(1, 1, words(nil, 4, 8193)))
		lengths := [][]uint32{}
		for _, chunk := range m.Writes {
			lengths = append(lengths, nil)
			for _, s := range chunk {
				lengths[len(lengths)-1] = append(lengths[len(lengths)-1], s.Len)
			}
		}
		equal(t, "the lengths", fmt.Sprint(lengths), "[[] [4096 4097 0] [0]]")
		equal(t, "the key invalidated", m.invalidated, 0)
		// The chunk with no segment asks for its item inline.
		if want := words(append(rpcReply(1, 4), noise(4, 4)...), 8193); !bytes.Equal(m.payload, want) {
			t.Fatalf("the inline part is %x; want %x", m.payload, want)
		}
		if !bytes.Equal(data, noise(8193, 8193)) || !bytes.Equal(pad, []byte{1, 2, 3, 4}) {
			t.Fatal("the chunk holds other bytes")
		}
		equal(t, "the type with an empty Reply chunk", client.exchange(wire.Header{XID: 2, HasReply: true}, rpcCall(2, 1, nil)).Type, wire.Message)
	})
}

func TestAReplyThatDoesNotFitIsAnErrorAndWritesNothing(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client := usualClient.dial(t, serve(t, d, produce, rpcrdma.ServerConfig{MaxMessage: 1 << 20}).Addr())
		memory := make([]byte, 2*8192)
		fits, short := wire.Chunk{client.offer(memory[:8192])}, wire.Chunk{client.offer(memory[8192:])}
		vast := wire.Chunk{{Key: fits[0].Key, Len: 1 << 31, Offset: fits[0].Offset}}
		for _, test := range []struct {
			header wire.Header
			sizes  []uint32
		}{
			{wire.Header{Writes: []wire.Chunk{fits, short}}, []uint32{8192, 8196}},
			{wire.Header{Writes: []wire.Chunk{fits}, HasReply: true, Reply: short}, []uint32{8192, 8192}},
			{wire.Header{HasReply: true}, []uint32{8192}},
			{wire.Header{}, []uint32{4096}},
			{wire.Header{Writes: []wire.Chunk{vast}}, []uint32{1 << 20}},
		} {
			m := client.exchange(test.header, rpcCall(0, 1, words(nil, test.sizes...)))
			if !bytes.Equal(m.raw, words(nil, 0, 1, m.Credits, 4, 2)) || !bytes.Equal(memory, make([]byte, len(memory))) {
				t.Fatalf("%v into %+v gave %x, or wrote to the chunks", test.sizes, test.header, m.raw)
			}
		}
	})
}

func TestBadCallsGetErrorsAndTheConnectionStays(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		p := newProgram(t)
		const limit = 16 << 10
		server := serve(t, d, p, rpcrdma.ServerConfig{MaxMessage: limit})
		client := usualClient.dial(t, server.Addr())
		call, segment := rpcCall(1, procRaw, words(nil, 1, 2)), client.offer(make([]byte, limit))
		reading := func(kind wire.Type, reads ...[2]uint32) []byte {
			h := wire.Header{XID: 1, Version: 1, Type: kind}
			for _, read := range reads {
				h.Reads = append(h.Reads, wire.ReadSegment{Position: read[0], Segment: wire.Segment{Key: segment.Key, Len: read[1], Offset: segment.Offset}})
			}
			return append(h.Append(nil), call...)
		}
		for what, bad := range map[string][]byte{
			"MSGP":                      append(words(nil, 1, 1, 1, 2, 0, 0, 0), call...),
			"an unknown type":           append(words(nil, 1, 1, 1, 9, 0, 0, 0), call...),
			"a cut list":                words(nil, 1, 1, 1, 0, 1, 44, 7),
			"a vast count":              words(nil, 1, 1, 1, 0, 0, 1, 1<<32-1, 0, 0),
			"no RPC message":            plainHeader(1, 1),
			"another XID inside":        append(plainHeader(1, 1), rpcCall(2, procNull, nil)...),
			"NOMSG with no chunk":       words(nil, 1, 1, 1, 1, 0, 0, 0),
			"NOMSG with no stream":      reading(wire.NoMessage, [2]uint32{44, 8}),
			"a stream that is no call":  reading(wire.NoMessage, [2]uint32{0, 64}),
			"MSG with position zero":    reading(wire.Message, [2]uint32{0, 64}),
			"an odd position":           reading(wire.Message, [2]uint32{42, 8}),
			"a position past the end":   reading(wire.Message, [2]uint32{52, 8}),
			"overlapping chunks":        reading(wire.Message, [2]uint32{44, 8}, [2]uint32{48, 8}),
			"a word too many":           reading(wire.Message, [2]uint32{44, 8}, [2]uint32{56, limit - 52}),
			"lengths that wrap 32 bits": reading(wire.Message, [2]uint32{44, 1 << 31}, [2]uint32{44, 1 << 31}),
		} {
			client.send(bad)
			if m := client.receive(); m.Credits == 0 || !bytes.Equal(m.raw, words(nil, 1, 1, m.Credits, 4, 2)) {
				t.Fatalf("%s gave %x", what, m.raw)
			}
		}
		client.send(append(words(nil, 1, 7, 1, 0, 0, 0, 0), call...))
		if m := client.receive(); m.Credits == 0 || !bytes.Equal(m.raw, words(nil, 1, 7, m.Credits, 4, 1, 1, 1)) {
			t.Fatalf("another version gave %x", m.raw)
		}
		discarded := [][]byte{nil, words(nil, 1, 1, 1, 0, 0, 0), words(nil, 1, 1, 1, 3, 0, 0, 0), words(nil, 1, 1, 1, 4, 2), replyTo(message{}, 1)}
		for i := range 3 * len(discarded) {
			client.send(discarded[i%len(discarded)])
			must.Eventually(t, "the message is dropped", func() bool { return server.Stats().Dropped == uint64(i+1) })
		}
		equal(t, "the number of calls that ran", p.runs.Load(), 0)

		atLimit := wire.Header{XID: 1, Reads: slices.Concat(client.offerRead(44, noise(1, 8)), client.offerRead(56, noise(2, limit-56)))}
		equal(t, "the type at the limit", client.exchange(atLimit, rpcCall(1, procNull, words(nil, 1, 2))).Type, wire.Message)
	})
}

func TestAReadDepthOfOneFetchesManySegments(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		script := usualClient
		script.params.ResponderResources = 1
		client := script.dial(t, serve(t, d, newProgram(t), rpcrdma.ServerConfig{}).Addr())
		equal(t, "the depth that the server agreed to", client.cm.Peer().ResponderResources, 1)
		var args oncrpc.Encoder
		data := noise(1, 9*4096)
		args.Bulk(data)
		h := wire.Header{XID: 1, Reads: client.offerRead(rpcCallHeaderLen+4, data, slices.Repeat([]int{4096}, 8)...)}
		if !bytes.Equal(client.argumentsSeen(h, rpcCall(1, procRaw, args.Bytes())), args.AppendTo(nil)) {
			t.Fatal("the handler saw other bytes")
		}
	})
}

func TestACachedReplyUsesTheKeysOfTheCallThatWasResent(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		runs := 0
		server := serve(t, d, oncrpc.CacheReplies(oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
			runs++
			return produce(ctx, request, reply)
		}), nil), rpcrdma.ServerConfig{})
		// Each connection comes from a new port.
		for range 2 {
			client, data := usualClient.dial(t, server.Addr()), make([]byte, 5001)
			m := client.exchange(wire.Header{XID: 77, Writes: []wire.Chunk{{client.offer(data)}}}, rpcCall(77, 1, words(nil, 5001)))
			if !bytes.Equal(m.payload, rpcReply(77, 5001)) || !bytes.Equal(data, noise(5001, 5001)) {
				t.Fatalf("the reply is %x, or its chunk holds other bytes", m.raw)
			}
			client.close()
		}
		equal(t, "the number of runs", runs, 1)
	})
}

func TestABufferForAReplyHoldsNothingOfEarlierCalls(t *testing.T) {
	const size = 8192
	server := serve(t, rdmatest.Simulated(t), oncrpc.HandlerFunc(func(_ context.Context, _ *oncrpc.Request, reply *oncrpc.Reply) error {
		reply.Bulk(reply.Buffer(size))
		return nil
	}), rpcrdma.ServerConfig{})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
	for i := range 4 {
		call := readCall(make([]byte, size))
		call.Args.Bulk(noise(i, size-64))
		must.OK(t, client.Call(testContext(t), call))
		if !bytes.Equal(call.Results.Bulk(), make([]byte, size)) {
			t.Fatal("the reply carries stale bytes")
		}
	}
}
