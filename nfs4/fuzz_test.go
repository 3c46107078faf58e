package nfs4

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"os"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// tampered is a transport to a scripted server that overwrites part of one reply.
type tampered struct {
	oncrpc.Client // nfs4 needs no Pipeline
	mu            sync.Mutex
	server        *nfstest.Server
	cancel        func()
	victim        int
	offset        int
	patch         []byte
	cut           bool
	calls         int
}

func (c *tampered) Call(ctx context.Context, call *oncrpc.Call) error {
	var (
		request oncrpc.Request
		reply   oncrpc.Reply
	)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.calls++; c.calls > 200 { // the patch has started a wait or a long job
		c.cancel()
		call.SetError(context.Canceled)
		return call.Err
	}
	request.Parse(call.Args.AppendTo(call.AppendHeader(nil, 1)))
	oncrpc.Serve(ctx, c.server, &request, &reply)
	results := reply.AppendTo(nil)
	if c.calls == c.victim && c.offset <= len(results) {
		if n := copy(results[c.offset:], c.patch); c.cut {
			results = append(results[:c.offset+n], c.patch[n:]...)
		}
	}
	call.SetReply(append(reply.AppendHeader(nil, 1), results...), nil)
	return call.Err
}

func (*tampered) Close() error { return nil }

// useEveryOperation must end with no panic, whatever the replies say.
func useEveryOperation(t *testing.T, transport *tampered) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	content := bytes.Repeat([]byte("data"), MinBlockSize/2)
	transport.cancel, transport.server = cancel, nfstest.New(nfstest.File(string(content)).Named("file"), nfstest.Link("file").Named("link"))
	transport.server.Delegate = true
	c, err := newClient(&Config{BlockSize: MinBlockSize, Credential: new(oncrpc.SysCredential)})
	if err != nil {
		t.Fatal(err)
	}
	c.rpc = transport
	defer func() { _ = c.Close() }()
	if err := c.start(ctx); err != nil {
		return
	}
	files := c.FS(ctx)
	entries, _ := files.ReadDir(".")
	for _, entry := range entries {
		if name := entry.Name(); !validName(name) {
			t.Fatalf("the name %q came through", name)
		}
	}
	_ = files.Get("link", io.Discard)
	_ = files.WriteFile("small", content[:9], 0o644)
	_ = files.WriteFile("large", content, 0o644)
	_ = files.WriteFile("file", content, 0o600)
	if file, err := files.OpenFile("file", os.O_RDWR, 0); err == nil {
		if n, err := file.ReadAt(content[:10], 0); n > 10 || n < 10 && err == nil {
			t.Fatalf("ReadAt of 10 bytes gave %d and %v", n, err)
		}
		if n, err := file.WriteAt(content, 0); n > len(content) || n < len(content) && err == nil {
			t.Fatalf("WriteAt of %d bytes gave %d and %v", len(content), n, err)
		}
		_ = file.Close()
	}
}

func FuzzReplies(f *testing.F) {
	for victim := range uint8(48) {
		f.Add(victim, uint16(16+2*victim), []byte{0xff, 0xff, 0xff, 0xff}, victim%2 == 0)
	}
	f.Fuzz(func(t *testing.T, victim uint8, word uint16, patch []byte, cut bool) {
		useEveryOperation(t, &tampered{victim: int(victim), offset: 4 * int(word), patch: patch, cut: cut})
	})
}

func TestEachWordOfEachReplyMayBeWrong(t *testing.T) {
	plain := new(tampered)
	if useEveryOperation(t, plain); plain.server.Files()["large"] == "" {
		t.Fatal("the calls fail with no tampering")
	}
	step := 4
	if testing.Short() {
		step *= 11
	}
	for victim := 1; victim <= plain.calls; victim++ {
		for offset := 0; offset < 256; offset += step {
			for _, value := range []uint32{0, 0xffffffff} {
				useEveryOperation(t, &tampered{victim: victim, offset: offset, patch: binary.BigEndian.AppendUint32(nil, value)})
			}
		}
	}
}
