package nfs4_test

import (
	"bytes"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// keepBusy changes names, which must happen once each, and moves data, from eight goroutines.
func keepBusy(t *testing.T, files *nfs4.FS, rounds int) {
	var running sync.WaitGroup
	for worker := range 8 {
		running.Go(func() {
			dir, data := fmt.Sprint("connections", worker), noise(100_000+worker)
			for range rounds {
				err := errors.Join(files.Mkdir(dir, 0o755), files.WriteFile(dir+"/a", data, 0o644), files.Rename(dir+"/a", dir+"/b"))
				got, readErr := files.ReadFile(dir + "/b")
				if err := errors.Join(err, readErr, files.Remove(dir+"/b"), files.Remove(dir)); err != nil || !bytes.Equal(got, data) {
					t.Errorf("%d bytes came back: %v", len(got), err)
					return
				}
			}
		})
	}
	running.Wait()
}

func TestLosingOneOfFourConnectionsFailsNoCall(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	server := must.Value(rpcrdma.Listen(t.Context(), d.Addr.String(), nfstest.New(), nil))
	go func() { _ = server.Serve() }()
	defer server.Close()
	client := dial(t, server.Addr().String(), &nfs4.Config{Connections: 4, BlockSize: 16 << 10})
	const losses = 12
	for i := range losses {
		kernel.Inject(connectx.FlushApplied, connectx.Match{Op: connectx.OpReceive, Skip: 100 + 400*i})
	}
	keepBusy(t, client.FS(t.Context()), 20)
	if stats := client.Transport().(*rpcrdma.Client).Stats(); stats.Disconnects == 0 || stats.Resends == 0 {
		t.Errorf("nothing was lost: %+v", stats)
	}
	must.OK(t, client.Close())
}

func TestNFSDTakesOneSessionOnFourConnections(t *testing.T) {
	server := rdmatest.NFS(t)
	for _, tcp := range []bool{false, true} {
		client := dial(t, server.Device.Addr.String(), &nfs4.Config{Connections: 4, TCP: tcp})
		keepBusy(t, client.FS(t.Context()), 2)
		must.OK(t, client.Close())
	}
}
