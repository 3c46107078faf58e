package rpcrdma_test

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// resolveInTurn makes every name stand for each of the IPv4 addresses in turn, as
// that of a cluster does. No packet leaves the process.
func resolveInTurn(t *testing.T, addrs ...netip.Addr) {
	var asked atomic.Uint32
	answer := func(conn net.Conn) {
		defer conn.Close()
		var size uint16
		_ = binary.Read(conn, binary.BigEndian, &size) // an empty query ends it below
		query := make([]byte, size)
		if _, err := io.ReadFull(conn, query); err != nil || size == 0 {
			return
		}
		const headerLen, typeA = 12, 1
		nameEnd := headerLen
		for query[nameEnd] != 0 {
			nameEnd += int(query[nameEnd]) + 1
		}
		reply := append([]byte{query[0], query[1], 0x85, 0x80, 0, 1, 0, 0, 0, 0, 0, 0}, query[headerLen:nameEnd+5]...)
		if query[nameEnd+2] == typeA {
			reply[7] = 1 // one record follows
			reply = append(reply, 0xc0, headerLen, 0, typeA, 0, 1, 0, 0, 0, 0, 0, 4)
			reply = append(reply, addrs[int(asked.Add(1)-1)%len(addrs)].AsSlice()...)
		}
		_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	}
	usual := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = usual })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		go answer(far)
		return near, nil
	}}
}

func TestAReconnectStaysWithItsServer(t *testing.T) {
	_, d := simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{{}, {}}})
	resolveInTurn(t, d.Addr, d.Addr.Next())
	first := serveAt(t, d.Addr.String(), newProgram(t), rpcrdma.ServerConfig{IdleTimeout: 50 * time.Millisecond})
	second := serveAt(t, d.Addr.Next().String(), newProgram(t), rpcrdma.ServerConfig{})
	client, err := rpcrdma.Dial(testContext(t), "cluster.test.", nil)
	check(t, err)
	defer client.Close()
	call := nullCall()
	call.Idempotent = true
	check(t, client.Call(testContext(t), call))
	eventually(t, "the connection has ended", func() bool { return client.Stats().Disconnects > 0 })
	check(t, client.Call(testContext(t), call))
	if first.Stats().Connections < 2 || second.Stats().Connections > 0 {
		t.Errorf("the servers had %d and %d connections", first.Stats().Connections, second.Stats().Connections)
	}
}

func TestACachedCallOutlivesItsConnectionButNotItsServer(t *testing.T) {
	d, events := rdmatest.Simulated(t), new(journal)
	entered, release, ended := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	server := serve(t, d, oncrpc.CacheReplies(oncrpc.HandlerFunc(func(ctx context.Context, _ *oncrpc.Request, _ *oncrpc.Reply) error {
		entered <- struct{}{}
		select {
		case <-release:
		case <-ctx.Done():
		}
		ended <- ctx.Err()
		return ctx.Err()
	}), nil), rpcrdma.ServerConfig{Trace: events.trace})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
	call := &oncrpc.Call{Idempotent: true}
	answered := start(testContext(t), client, call)
	receive(t, entered)
	d.BreakConnections(t)
	eventually(t, "the call has come again", func() bool { return len(events.of(rpcrdma.CallReceived)) == 2 })
	release <- struct{}{}
	check(t, receive(t, ended))
	check(t, receive(t, answered))
	equal(t, "whether it was resent", call.Resent, true)

	call.Idempotent = false
	answered = start(testContext(t), client, call)
	receive(t, entered)
	d.BreakConnections(t)
	wantError(t, receive(t, answered), oncrpc.ErrOutcomeUnknown)
	equal(t, "whether it was resent", call.Resent, false)
	check(t, server.Close())
	wantError(t, receive(t, ended), context.Canceled)
}
