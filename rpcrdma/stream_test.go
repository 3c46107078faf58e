package rpcrdma_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func TestStreamPassesCredentialsVerifiersAndRefusalsUnchanged(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := newStreamRig(t, anyPort(d), rpcrdma.NFS3, rpcrdma.StreamConfig{}).connect()
		equal(t, "the client's address", server.RemoteAddr().(*net.TCPAddr).AddrPort(), client.cm.LocalAddr())
		equal(t, "the server's address", server.LocalAddr().(*net.TCPAddr).AddrPort(), client.cm.RemoteAddr())
		verified := func(status ...uint32) []byte { return words(opaque(words(nil, 0, 6), noise(1, 37)), status...) }
		xid := uint32(0)
		for _, procedure := range []uint32{nfsRead, nfsRemove} {
			for _, outcome := range [][]byte{
				verified(0, 70, 0), verified(1), verified(2, 3, 4), verified(3), verified(4), verified(5), verified(99),
				words(nil, 1, 0, 3, 7), words(nil, 1, 1, 14), nil,
			} {
				xid++
				call := opaque(words(nil, xid, 0, 2, nfsProgram, 3, procedure, 390003), noise(2, 399))
				call = words(opaque(words(call, 6), noise(3, 5)), 42)
				client.post(wire.Header{}, call)
				server.wantCall(call)
				reply := append(words(nil, xid, 1), outcome...)
				server.write(reply)
				client.wantReply(reply)
			}
		}
	})
}

func TestStreamPutsNFSResultsInWriteChunks(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := newStreamRig(t, anyPort(d), rpcrdma.NFS3, rpcrdma.StreamConfig{}).connect()
		buffer := make([]byte, 1<<20)
		chunk := wire.Chunk{client.offer(buffer[:4096]), client.offer(buffer[4096:])}
		try := func(procedure uint32, reply, data []byte) {
			t.Helper()
			clear(buffer)
			client.post(wire.Header{Writes: []wire.Chunk{chunk}}, nfsCall(1, procedure, nil))
			server.read()
			server.write(reply)
			m := client.wantReply(reply[:len(reply)-len(data)-len(oncrpc.Padding(len(data)))])
			equal(t, "the size written", m.Writes[0].Size(), int64(len(data)))
			wantBytes(t, "the chunk", buffer, append(slices.Clone(data), make([]byte, len(buffer)-len(data))...))
		}
		for _, size := range []int{0, 1, 4095, 4097, 1 << 20} {
			data := noise(size, size)
			try(nfsRead, readReply(1, data), data)
		}
		path := noise(1, 4095)
		try(nfsReadLink, opaque(attributed(1), path), path)
		try(nfsRead, opaque(rpcReply(1, 0, 0, 4095, 0), path), path) // no attributes
		try(nfsRead, rpcReply(1, 70, 0), nil)                        // NFS3ERR_STALE
		try(nfsRead, readReply(1, path)[:400], nil)                  // cut short
		try(nfsGetAttr, readReply(1, path[:9]), nil)
	})
}

func TestStreamPutsLongRepliesInTheReplyChunk(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		for _, binding := range []rpcrdma.Binding{nil, rpcrdma.NFS3} {
			client, server := newStreamRig(t, anyPort(d), binding, rpcrdma.StreamConfig{}).connect()
			buffer := make([]byte, 100_000)
			chunk := wire.Chunk{client.offer(buffer)}
			for xid, procedure := range []uint32{nfsRead, nfsGetAttr, nfsRemove} {
				reply := readReply(uint32(xid), noise(xid, 99_001))
				client.post(wire.Header{HasReply: true, Reply: chunk}, nfsCall(uint32(xid), procedure, nil))
				server.read()
				server.write(reply)
				m := client.wantReply(nil)
				wantBytes(t, "the Reply chunk", buffer[:m.Reply.Size()], reply)
			}
		}
	})
}

// go-nfs takes a link's target with one Read of a 4 KiB bufio.Reader, and
// ignores the count.
func TestStreamBeginsAReadAtEachCallAndEachBulkArgument(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		rig := newStreamRig(t, anyPort(d), rpcrdma.NFS3, rpcrdma.StreamConfig{})
		client, server := rig.connect()
		data, buffer := noise(1, 4095), make([]byte, 1<<16)
		for i, call := range [][]byte{nfsCall(1, nfsSymLink, symLinkArgs(data)), nfsCall(2, nfsWrite, writeArgs(data))} {
			position := len(call) - 4096
			client.post(wire.Header{Reads: client.offerRead(position, data)}, call[:position])
			n, err := server.Read(buffer)
			must.OK(t, err)
			wantBytes(t, "the first Read", buffer[:n], marked(call)[:4+position])
			next := nfsCall(uint32(10+i), nfsGetAttr, nil)
			client.post(wire.Header{}, next)
			rig.awaitCalls(3 + 2*i)
			n, err = server.Read(buffer)
			must.OK(t, err)
			wantBytes(t, "the second Read", buffer[:n], call[position:])
			server.wantCall(next)
		}
	})
}

// inPieces calls use on consecutive pieces of data, some of which are empty.
func inPieces(t *rapid.T, data []byte, use func(piece []byte, last bool)) {
	for len(data) > 0 {
		n := min(len(data), rapid.OneOf(rapid.IntRange(0, 9), rapid.IntRange(1, 40_000)).Draw(t, "piece"))
		use(data[:n], n == len(data))
		data = data[n:]
	}
}

func TestStreamTakesRepliesInAnyOrderAndCutAnywhere(t *testing.T) {
	client, server := newStreamRig(t, anyPort(rdmatest.Simulated(t)), rpcrdma.NFS3, rpcrdma.StreamConfig{}).connect()
	var buffers [3][]byte
	var chunks [3]wire.Chunk
	for i := range buffers {
		buffers[i] = make([]byte, 50_000)
		chunks[i] = wire.Chunk{client.offer(buffers[i])}
	}
	rapid.Check(t, func(t *rapid.T) {
		var data [3][]byte
		var stream []byte
		// All is drawn before a call is made, so that each run leaves none behind.
		for _, xid := range rapid.Permutation([]uint32{0, 1, 2}).Draw(t, "order") {
			size := rapid.IntRange(0, 50_000).Draw(t, "size")
			data[xid] = noise(size, size)
			emptyEnd := rapid.Bool().Draw(t, "empty last fragment")
			inPieces(t, readReply(xid, data[xid]), func(fragment []byte, last bool) {
				if last && !emptyEnd {
					stream = append(stream, marked(fragment)...)
				} else {
					stream = append(words(stream, uint32(len(fragment))), fragment...)
				}
			})
			if emptyEnd {
				stream = append(stream, marked(nil)...)
			}
		}
		var writes [][]byte
		inPieces(t, stream, func(piece []byte, _ bool) { writes = append(writes, piece) })

		for xid := range uint32(3) {
			client.post(wire.Header{Writes: chunks[xid : xid+1]}, nfsCall(xid, nfsRead, nil))
		}
		must.OK(server.t, server.SetDeadline(time.Now().Add(waitLimit)))
		for range 3 {
			server.read()
		}
		for _, piece := range writes {
			if n, err := server.Write(piece); n != len(piece) || err != nil {
				t.Fatalf("Write took %d of %d bytes: %v", n, len(piece), err)
			}
			clear(piece) // it is the caller's again
		}
		for range 3 {
			m := client.receive()
			wantBytes(t, "the data", buffers[m.XID][:m.Writes[0].Size()], data[m.XID])
		}
	})
}

func TestStreamOutlivesBadReplies(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		rig := newStreamRig(t, anyPort(d), nil, rpcrdma.StreamConfig{ServerConfig: rpcrdma.ServerConfig{MaxMessage: 8192}})
		client, server := rig.connect()
		call := func() {
			client.post(wire.Header{}, rpcCall(1, 1, nil))
			server.read()
		}
		call()
		for _, stray := range [][]byte{nil, words(nil, 1), rpcReply(2), rpcCall(1, 1, nil)} {
			server.write(stray)
		}
		equal(t, "the number of records dropped", rig.Stats().Dropped, 4)
		server.write(append(rpcReply(1), 0))
		client.wantReply(words(nil, 1, 1, 0, 0, 0, 5)) // SYSTEM_ERR

		// Just beyond the room offered, far beyond it, and beyond only MaxMessage.
		roomy := wire.Header{HasReply: true, Reply: wire.Chunk{client.offer(make([]byte, 20_000))}}
		for size, h := range map[int]wire.Header{4060: {}, 1 << 20: {}, 10_000: roomy} {
			client.post(h, rpcCall(1, 1, nil))
			server.read()
			server.write(append(rpcReply(1), make([]byte, size)...))
			equal(t, fmt.Sprint("the answer to a reply of ", size), client.receive().Code, wire.ErrChunk)
		}
		call()
		server.write(rpcReply(1, 7))
		client.wantReply(rpcReply(1, 7))
	})
}

func TestStreamBuffersNoReplyThatCannotBeSent(t *testing.T) {
	client, server := newStreamRig(t, anyPort(rdmatest.Simulated(t)), nil, rpcrdma.StreamConfig{}).connect()
	client.post(wire.Header{}, rpcCall(1, 1, nil))
	server.read()
	const size = 32 << 20
	record := marked(append(rpcReply(1), make([]byte, size)...))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := server.Write(record)
	must.OK(t, err)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > size/4 {
		t.Errorf("Write allocated %d bytes", allocated)
	}
	equal(t, "the answer", client.receive().Code, wire.ErrChunk)
}

func TestStreamKeepsACallThatIsAnsweredBeforeItIsRead(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := newStreamRig(t, anyPort(d), nil, rpcrdma.StreamConfig{}).connect()
		call, got := rpcCall(1, 1, noise(1, 2000)), make([]byte, 2044)
		client.post(wire.Header{}, call)
		_, err := io.ReadFull(server, got[:12])
		must.OK(t, err)
		server.write(rpcReply(1))
		_, err = io.ReadFull(server, got[12:])
		must.OK(t, err)
		wantBytes(t, "the call", got, marked(call))
		client.wantReply(rpcReply(1))
	})
}

func TestStreamShowsCallsWithOneXIDInTurn(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		rig := newStreamRig(t, anyPort(d), nil, rpcrdma.StreamConfig{})
		client, server := rig.connect()
		client.post(wire.Header{}, rpcCall(1, 1, nil))
		server.read()
		client.post(wire.Header{}, rpcCall(1, 2, nil))
		rig.awaitCalls(3)
		server.wantNothing()
		server.write(rpcReply(1, 1))
		client.wantReply(rpcReply(1, 1))
		server.wantCall(rpcCall(1, 2, nil))
		server.write(rpcReply(1, 2))
		client.wantReply(rpcReply(1, 2))
	})
}

func TestStreamCarriesTheTCPServerUnderLoad(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		// Calls must wait for memory, as they do behind a slow server.
		rig := newStreamRig(t, anyPort(d), nil, rpcrdma.StreamConfig{ServerConfig: rpcrdma.ServerConfig{MaxBuffered: 2 << 20}})
		serveTCP(t, rig, newProgram(t))
		client, ctx := dial(t, rig.address(), rpcrdma.ClientConfig{}), testContext(t)
		var callers sync.WaitGroup
		for i := range 32 {
			callers.Go(func() {
				for _, size := range []int{0, 4 * i, 4000 + 4*i, 60_000} {
					args := noise(i, size)
					call := &oncrpc.Call{Program: testProgram, Version: 1, Procedure: procRaw, MaxResults: size + 4}
					call.Args.FixedOpaque(args)
					if err := client.Call(ctx, call); err != nil || !bytes.Equal(call.Results.Opaque(), args) {
						t.Errorf("%d bytes did not come back: %v", size, err)
					}
				}
			})
		}
		callers.Wait()
		equal(t, "the number of connections", rig.Stats().Connections, 1)
	})
}

func serveTCP(t testing.TB, listener net.Listener, handler oncrpc.Handler) {
	server, ended := &oncrpc.TCPServer{Handler: handler}, make(chan error, 1)
	go func() { ended <- server.Serve(listener) }()
	t.Cleanup(func() {
		must.OK(t, server.Close())
		must.Match(t, receive(t, ended), oncrpc.ErrServerClosed)
	})
}
