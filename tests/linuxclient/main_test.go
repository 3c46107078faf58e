// Package linuxclient has the Linux kernel's NFS client mount examples/nfsserver
// over RDMA, in the guest.
package linuxclient

import (
	"bufio"
	"bytes"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithMLX5()) }

// lockedMemory is the default of most systems.
const lockedMemory = 8 << 20

func run(t testing.TB, name string, args ...string) []byte {
	t.Helper()
	cmd := exec.Command(name, args...)
	var failure bytes.Buffer
	cmd.Stderr = &failure
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, output, &failure)
	}
	return output
}

// mount is a folder as the example's server has it, and as the kernel shows it.
type mount struct{ served, mounted string }

// mountExample runs the example as an ordinary user, and mounts it with the
// command that it prints. When the test ends, the transport
// must have had no trouble, and Ctrl-C must end the server cleanly.
func mountExample(t *testing.T, address string) mount {
	t.Helper()
	stage.Modules(t, "rpcrdma", "nfsv3")
	m := mount{served: rdmatest.TempDir(t), mounted: t.TempDir()}
	t.Chdir(exampleDir)
	server := rdmatest.Command(t, lockedMemory, rdmatest.Build(t, "."), address, m.served)
	// The test's context ends before its cleanups, and the unmount needs the server.
	server.Cancel, server.Dir = nil, "/"
	var complaints bytes.Buffer
	server.Stderr = &complaints
	output, err := server.StdoutPipe()
	must.OK(t, err)
	must.OK(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Signal(os.Interrupt) // Wait tells if it had died
		if err := server.Wait(); err != nil || t.Failed() {
			t.Errorf("the server ended with %v, and wrote:\n%s", err, &complaints)
		}
	})

	var command []string
	for lines := bufio.NewScanner(output); len(command) == 0 || command[0] != "mount"; command = strings.Fields(lines.Text()) {
		if !lines.Scan() {
			t.Fatal("the server printed no mount command")
		}
	}
	command[len(command)-1] = m.mounted
	// A soft mount turns a server's silence into a failure, where it would be a hang.
	run(t, command[0], append(command[1:], "-o", "soft,retry=0")...)
	t.Cleanup(func() {
		defer func() { must.OK(t, syscall.Unmount(m.mounted, syscall.MNT_FORCE)) }()
		m.stats(t).wantNoTrouble(t)
	})
	return m
}
