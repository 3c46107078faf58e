package nfs4_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithNFS(), rdmatest.WithMLX5()) }

func noise(size int) []byte {
	data := make([]byte, size)
	must.Value(rand.NewChaCha8([32]byte{byte(size)}).Read(data))
	return data
}

func dial(t *testing.T, address string, config *nfs4.Config) *nfs4.Client {
	t.Helper()
	client, err := nfs4.Dial(t.Context(), address, config)
	must.OK(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// testBlock is small, so that small files take many calls.
const testBlock = 4096

// connect serves a scripted server over TCP, and returns its files.
func connect(t *testing.T, server *nfstest.Server) *nfs4.FS {
	t.Helper()
	return dial(t, server.Listen(t), &nfs4.Config{TCP: true, BlockSize: testBlock}).FS(t.Context())
}

// serveRDMA serves a scripted server on the simulated adapter.
func serveRDMA(t *testing.T, scripted *nfstest.Server, config *rpcrdma.ServerConfig) *rpcrdma.Server {
	server := must.Value(rpcrdma.Listen(t.Context(), rdmatest.Simulated(t).Addr.String(), scripted, config))
	go func() { _ = server.Serve() }()
	t.Cleanup(func() { must.OK(t, server.Close()) })
	return server
}

// wantFiles checks all that the server has committed, temporary files included.
func wantFiles(t *testing.T, server *nfstest.Server, want map[string]string) {
	t.Helper()
	if got := server.Files(); !maps.Equal(got, want) {
		t.Fatalf("the server has %q, and should have %q; or their contents differ", slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want)))
	}
}

// at returns a hook that acts at the nth operation of one kind.
func at(op uint32, n int, act func()) func(uint32, int) {
	return func(gotOp uint32, gotN int) {
		if gotOp == op && gotN == n {
			act()
		}
	}
}

// refuse returns a hook that fails the operations of one kind, from first to last.
func refuse(op uint32, first, last int, status uint32) func(uint32, int) uint32 {
	return func(gotOp uint32, n int) uint32 {
		if gotOp == op && n >= first && n <= last {
			return status
		}
		return 0
	}
}
