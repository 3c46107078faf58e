package nfs4_test

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// Linux's server accepts a path whose packets its interface cannot carry.
func TestAServerWithASmallerMTUStillMovesData(t *testing.T) {
	rdmatest.NFS(t)
	jumbo, plain := rdmatest.Veth(t)
	stage.IP(t, "link", "set", jumbo.Netdev, "mtu", "9000")
	stage.IP(t, "link", "set", plain.Netdev, "mtu", "1500")
	config := &nfs4.Config{RDMA: rpcrdma.ClientConfig{CM: rdmacm.Config{Source: jumbo.Addr}}}
	client := dial(t, netip.AddrPortFrom(plain.Addr, rpcrdma.DefaultPort).String(), config)
	transport, _ := client.Transport().(*rpcrdma.Client)
	first, files, data := transport.Terms().Path.MTU, client.FS(t.Context()), noise(200_000)
	must.OK(t, files.WriteFile("mtu", data, 0o600))
	defer func() { must.OK(t, files.Remove("mtu")) }()
	if !bytes.Equal(must.Value(files.ReadFile("mtu")), data) || first != 4096 || transport.Terms().Path.MTU != 1024 {
		t.Errorf("the bytes differ, or the MTU went from %d to %d", first, transport.Terms().Path.MTU)
	}
}
