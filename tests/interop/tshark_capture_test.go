//go:build linux

package interop

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// tsharkCall is one call in the capture. Its procedure is its place in tsharkCalls.
type tsharkCall struct {
	name                     string
	plainArg, bulkArg        int
	plainResult, bulkResult  int
	callsBack, leavesNoSpace bool
	// frames is what tshark must see. It shows a call with a Read chunk once the
	// last byte has been fetched.
	frames []string
}

const (
	tsharkInlineCall  = "client: RDMA_MSG call"
	tsharkInlineReply = "server: RDMA_MSG reply"
)

// Each chunk spans several packets, and its data needs XDR padding.
var tsharkCalls = []tsharkCall{
	{name: "inline", plainArg: 101, bulkArg: 102, plainResult: 103, bulkResult: 105,
		frames: []string{tsharkInlineCall, tsharkInlineReply}},
	{name: "Read chunk", plainArg: 5, bulkArg: 20001,
		frames: []string{"client: RDMA_MSG Read(20001 at 56)", "client: call", tsharkInlineReply}},
	{name: "Write chunk", plainResult: 5, bulkResult: 20002,
		frames: []string{"client: RDMA_MSG Write(20002) call", "server: RDMA_MSG Write(20002) reply"}},
	{name: "position-zero chunk", plainArg: 20003,
		frames: []string{"client: RDMA_NOMSG Read(20052 at 0)", "client: call", tsharkInlineReply}},
	{name: "Reply chunk", plainResult: 20005,
		frames: []string{"client: RDMA_MSG Reply(20941) call", "server: RDMA_NOMSG Reply(20040) reply"}},
	{name: "RDMA_ERROR", plainResult: 20006, leavesNoSpace: true,
		frames: []string{tsharkInlineCall, "server: RDMA_ERROR ERR_CHUNK"}},
	{name: "callback", callsBack: true,
		frames: []string{tsharkInlineCall, "server: RDMA_MSG call", "client: RDMA_MSG reply", tsharkInlineReply}},
}

const (
	tsharkProgram         = 0x20000a5c
	tsharkCallbackProgram = 0x40000a5c
)

func tsharkCapturePath(dir string, strategy frwr.Strategy) string {
	return filepath.Join(dir, strategy.String()+".pcap")
}

// tsharkData is not periodic at any power of two, so a misplaced packet shows.
func tsharkData(size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte((i + size) % 251)
	}
	return data
}

func tsharkEncode(e *oncrpc.Encoder, plain, bulk int) {
	e.Opaque(tsharkData(plain))
	e.Bulk(tsharkData(bulk))
}

func tsharkServe(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	c := tsharkCalls[request.Procedure]
	tsharkEncode(&reply.Encoder, c.plainResult, c.bulkResult)
	if c.callsBack {
		return request.Peer.Call(ctx, &oncrpc.Call{Program: tsharkCallbackProgram, Version: 1})
	}
	return nil
}

// tsharkCapture runs in the guest, and leaves a capture for each strategy in
// the folder that the host sees.
func tsharkCapture(t *testing.T) {
	tsharkCheck(t, guest.Setup(t.Context(), false))
	near, far := rdmatest.Veth(t)
	server, err := rpcrdma.Listen(t.Context(), far.Addr.String(), oncrpc.HandlerFunc(tsharkServe), nil)
	tsharkCheck(t, err)
	defer server.Close()
	go func() { _ = server.Serve() }()
	for _, strategy := range tsharkStrategies {
		stop := tsharkRecord(t, near, tsharkCapturePath(guest.Shared, strategy))
		tsharkMakeCalls(t, far.Addr, &rpcrdma.ClientConfig{
			// A packet that is sent again would be decoded twice.
			CM:        rdmacm.Config{Source: near.Addr, AckTimeout: time.Minute},
			Strategy:  strategy,
			Callbacks: oncrpc.HandlerFunc(func(context.Context, *oncrpc.Request, *oncrpc.Reply) error { return nil }),
		})
		stop()
	}
	tsharkCheck(t, server.Close())
	stop := tsharkRecord(t, near, filepath.Join(guest.Shared, tsharkControlCapture))
	tsharkCauseControlMessages(t, near.Addr, far.Addr)
	stop()
}

const tsharkControlCapture = "control.pcap"

// tsharkCauseControlMessages has a connection grow, cancel its calls, shrink and go away.
func tsharkCauseControlMessages(t *testing.T, near, far netip.Addr) {
	const calls = 20
	entered := make(chan struct{}, calls)
	server, err := rpcrdma.Listen(t.Context(), far.String()+":0", oncrpc.HandlerFunc(func(ctx context.Context, _ *oncrpc.Request, _ *oncrpc.Reply) error {
		entered <- struct{}{}
		<-ctx.Done()
		return ctx.Err()
	}), nil)
	tsharkCheck(t, err)
	go func() { _ = server.Serve() }()
	client, err := rpcrdma.Dial(t.Context(), server.Addr().String(), &rpcrdma.ClientConfig{CM: rdmacm.Config{Source: near, AckTimeout: time.Minute}, CancelGrace: time.Minute})
	tsharkCheck(t, err)
	defer client.Close()
	small, pipeline := server.Stats().Pinned, client.Pipeline()
	for range calls {
		pipeline.Start(&oncrpc.Call{Program: tsharkProgram, Version: 1})
		<-entered
	}
	large := server.Stats().Pinned
	pipeline.Cancel(nil)
	for begin := time.Now(); server.Stats().Pinned >= large; time.Sleep(20 * time.Millisecond) {
		if time.Since(begin) > time.Minute {
			t.Fatalf("the server went from %d to %d bytes, and has not shrunk", small, large)
		}
	}
	tsharkCheck(t, server.Shutdown(t.Context()))
}

func tsharkMakeCalls(t *testing.T, server netip.Addr, config *rpcrdma.ClientConfig) {
	client, err := rpcrdma.Dial(t.Context(), server.String(), config)
	tsharkCheck(t, err)
	defer client.Close()
	for procedure, c := range tsharkCalls {
		call := &oncrpc.Call{Program: tsharkProgram, Version: 1, Procedure: uint32(procedure)}
		tsharkEncode(&call.Args, c.plainArg, c.bulkArg)
		if c.bulkResult > 0 {
			call.Buffers = [][]byte{make([]byte, c.bulkResult)}
		}
		want := rpcrdma.ErrChunk
		if !c.leavesNoSpace {
			call.MaxResults, want = c.plainResult+oncrpc.DefaultMaxResults, nil
		}
		if err := client.Call(t.Context(), call); !errors.Is(err, want) {
			t.Fatalf("%s: got %v, want %v", c.name, err, want)
		}
	}
}

// tsharkRecord runs tcpdump on one end of the wire.
func tsharkRecord(t *testing.T, d *rdmatest.Device, path string) (stop func()) {
	cmd := exec.CommandContext(t.Context(), "tcpdump", "-i", d.Netdev, "-Z", "root", "-s", "9100", "-B", "16384", "--immediate-mode", "-U", "-w", path, "udp")
	messages, err := cmd.StderrPipe()
	tsharkCheck(t, errors.Join(err, cmd.Start()))
	if line, err := bufio.NewReader(messages).ReadString('\n'); !strings.Contains(line, "listening on") {
		t.Fatalf("tcpdump said %q: %v", line, err)
	}
	return func() {
		// Once this datagram is in the file, so is everything before it.
		marker, discard := []byte("end of the capture"), netip.AddrPortFrom(netip.IPv6LinkLocalAllNodes().WithZone(d.Netdev), 9)
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(discard))
		tsharkCheck(t, err)
		defer conn.Close()
		_, err = conn.Write(marker)
		tsharkCheck(t, err)
		for begin := time.Now(); ; time.Sleep(20 * time.Millisecond) {
			if capture, _ := os.ReadFile(path); bytes.Contains(capture, marker) {
				break
			}
			if time.Since(begin) > time.Minute {
				t.Fatal("tcpdump did not write the last packet")
			}
		}
		tsharkCheck(t, errors.Join(cmd.Process.Signal(os.Interrupt), cmd.Wait()))
	}
}

func tsharkCheck(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
