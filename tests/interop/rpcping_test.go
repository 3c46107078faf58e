package interop

import (
	"bufio"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
)

// The C client checks each reply's header and status, and exits at the first that is wrong.
func TestRpcpingServesTheCClient(t *testing.T) {
	d := rdmatest.Guest(t)
	client := stage.CC(t, "-O2", "../peers/rpc-baseline.c", "-lrdmacm", "-libverbs")
	server := exec.CommandContext(t.Context(), rdmatest.Build(t, "github.com/verbena-rdma/verbena/cmd/rpcping"),
		"serve", netip.AddrPortFrom(d.Addr, 0).String())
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
	for _, waiting := range []string{"spin", "sleep"} {
		output, err := exec.CommandContext(t.Context(), client, d.Addr.String(), fmt.Sprint(port), "null", "1000", waiting).CombinedOutput()
		if err != nil || !strings.HasPrefix(string(output), "p50_us ") {
			t.Errorf("%s: %v\n%s", waiting, err, output)
		}
	}
}
