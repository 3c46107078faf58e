package nfs4_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// The second copy is never sent, but the server has seen the first, and would
// answer the slot's next call from its cache.
func TestTheSlotOfACallThatCouldNotBeResent(t *testing.T) {
	server := nfstest.New(nfstest.File("").Named("a"), nfstest.File("").Named("b"))
	serve := func(tcp *oncrpc.TCPServer, address string) string {
		listener := must(new(net.ListenConfig).Listen(t.Context(), "tcp", address))
		go func() { _ = tcp.Serve(listener) }()
		t.Cleanup(func() { check(t, tcp.Close()) })
		return listener.Addr().String()
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	first := &oncrpc.TCPServer{Handler: server}
	server.Slots, server.After = 1, at(nfstest.Remove, 1, func() {
		_ = first.Close()
		time.AfterFunc(100*time.Millisecond, cancel)
	})
	address := serve(first, "127.0.0.1:0")
	files := dial(t, address, &nfs4.Config{TCP: true}).FS(t.Context())
	wantError(t, files.WithContext(ctx).Remove("a"), oncrpc.ErrOutcomeUnknown)

	serve(&oncrpc.TCPServer{Handler: server}, address)
	check(t, files.Remove("b"))
	wantFiles(t, server, map[string]string{})
}

func TestACallIsNotResentAfterERRCHUNK(t *testing.T) {
	files := nfstest.New()
	server := must(rpcrdma.Listen(t.Context(), rdmatest.Simulated(t).Addr.String(), files, &rpcrdma.ServerConfig{MaxMessage: 4096}))
	go func() { _ = server.Serve() }()
	t.Cleanup(func() { check(t, server.Close()) })
	wantError(t, dial(t, server.Addr().String(), nil).FS(t.Context()).WriteFile("file", noise(8192), 0o644), rpcrdma.ErrChunk)
	if n := server.Stats().ErrorsSent; n != 1 {
		t.Errorf("the server refused the call %d times", n)
	}
}
