package interop

import (
	"bufio"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
)

const rpcpingPackage = "github.com/verbena-rdma/verbena/cmd/rpcping"

// startServing makes an rpcping command a server, and returns its port.
func startServing(t *testing.T, d *rdmatest.Device, server *exec.Cmd) int {
	t.Helper()
	server.Args = append(server.Args, "serve", netip.AddrPortFrom(d.Addr, 0).String())
	server.Stderr = t.Output()
	server.Cancel = func() error { return server.Process.Signal(os.Interrupt) }
	stdout, err := server.StdoutPipe()
	if err == nil {
		err = server.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := server.Wait(); !server.ProcessState.Success() {
			t.Errorf("the server ended with %v", err)
		}
	})
	var port int
	if _, err := fmt.Fscanf(bufio.NewReader(stdout), "listening on "+d.Addr.String()+":%d", &port); err != nil {
		t.Fatal(err)
	}
	return port
}

func TestWith8MiBAServerProcessServes32BusyConnections(t *testing.T) {
	d := rdmatest.Guest(t)
	rpcping := rdmatest.Build(t, rpcpingPackage)
	port := startServing(t, d, rdmatest.Command(t, 8<<20, rpcping))
	// The client is root, so the limit is the server's alone. Any failure is its exit status.
	for _, load := range []string{"--depth 64 -c 200", "--op write --size 64k --depth 4 -c 8 --verify", "--op read --size 1M -c 1 --verify"} {
		args := strings.Fields(fmt.Sprintf("%v -p %d -t 32 --timeout 2m %s", d.Addr, port, load))
		if output, err := exec.CommandContext(t.Context(), rpcping, args...).CombinedOutput(); err != nil {
			t.Errorf("%s: %v\n%s", load, err, output)
		}
	}
}

// The C client checks each reply's header and status, and exits at the first that is wrong.
func TestRpcpingServesTheCClient(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Guest(t)
		client := stage.CC(t, "-O2", "../peers/rpc-baseline.c", "-lrdmacm", "-libverbs")
		port := startServing(t, d, exec.CommandContext(t.Context(), rdmatest.Build(t, rpcpingPackage)))
		for _, waiting := range []string{"spin", "sleep"} {
			calls := "1000"
			if waiting == "spin" && guest.HasCard() {
				calls = "50" // that guest's processors take turns, and one that spins uses all of its turn
			}
			output, err := exec.CommandContext(t.Context(), client, d.Addr.String(), fmt.Sprint(port), "null", calls, waiting).CombinedOutput()
			if err != nil || !strings.HasPrefix(string(output), "p50_us ") {
				t.Errorf("%s: %v\n%s", waiting, err, output)
			}
		}
	})
}
