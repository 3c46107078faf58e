package rpcrdma_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// answerAll is the least that a server behind the adapter can do: it reads each
// call into one buffer, and writes one prepared reply.
func answerAll(listener net.Listener, reply []byte) {
	conn, err := listener.Accept()
	if err != nil {
		return
	}
	defer conn.Close()
	record, call := marked(reply), make([]byte, 2<<20)
	for err == nil {
		if _, err = io.ReadFull(conn, call[:4]); err == nil {
			_, err = io.ReadFull(conn, call[:binary.BigEndian.Uint32(call)<<1>>1])
		}
		if copy(record[4:8], call); err == nil {
			_, err = conn.Write(record)
		}
	}
}

// BenchmarkStream sets the adapter beside a handler that answers the same, on
// the simulated adapter. The difference is the adapter's software cost.
func BenchmarkStream(b *testing.B) {
	for _, load := range []struct {
		name          string
		procedure     uint32
		read, written int
	}{{"GETATTR", nfsGetAttr, 0, 0}, {"READ-1MiB", nfsRead, 1 << 20, 0}, {"WRITE-1MiB", nfsWrite, 0, 1 << 20}} {
		for _, adapted := range []bool{false, true} {
			b.Run(fmt.Sprintf("%s/adapter=%v", load.name, adapted), func(b *testing.B) {
				d, arena, ctx := rdmatest.Simulated(b), newArena(b), context.Background()
				data := arena.Alloc(load.read)
				reply := readReply(0, data)
				var address netip.AddrPort
				if adapted {
					listener, err := rpcrdma.ListenStream(ctx, anyPort(d), rpcrdma.NFS3, nil)
					check(b, err)
					b.Cleanup(func() { check(b, listener.Shutdown(ctx)) })
					go answerAll(listener, reply)
					address = listener.Addr().(*net.TCPAddr).AddrPort()
				} else {
					results := reply[len(rpcReply(0)) : len(reply)-len(data)-4]
					address = serveExactly(b, anyPort(d), oncrpc.HandlerFunc(func(_ context.Context, _ *oncrpc.Request, reply *oncrpc.Reply) error {
						reply.FixedOpaque(results)
						reply.Bulk(data)
						return nil
					}), nil).Addr()
				}
				client := dialExactly(b, address, nil)
				call := &oncrpc.Call{Program: nfsProgram, Version: 3, Procedure: load.procedure}
				if load.read > 0 {
					call.Buffers = [][]byte{arena.Alloc(load.read)}
				}
				if args := writeArgs(nil); load.written > 0 {
					call.Args.FixedOpaque(args[:len(args)-4])
					call.Args.Bulk(arena.Alloc(load.written))
				}
				b.SetBytes(int64(load.read + load.written))
				b.ReportAllocs()
				for b.Loop() {
					check(b, client.Call(ctx, call))
				}
			})
		}
	}
}
