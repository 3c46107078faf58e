//go:build linux

package main

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestKernelNFSServer(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.NFS(t)
		for _, depth := range []string{"1", "64"} {
			if o := measures(t, asUser(t, d.Addr.String(), "-c 10000 --depth", depth), 10000); o.Device != d.Name || o.Simulated || o.Version != 4 {
				t.Errorf("%+v", o)
			}
		}
		measures(t, asUser(t, "rdma", d.Addr6.String(), "-c 10 -v 3 --source", d.Addr6.String()), 10)
		measures(t, asUser(t, "tcp", d.Addr.String(), "-p 2049 -c 10"), 10)
		for args, cure := range map[string]string{
			"-v 9": "--version", "-m 12345": "--program", "--op read": "rpcping serve", "-p 7": "nothing listens",
		} {
			fails(t, asUser(t, d.Addr.String(), args), cli.ExitFailure, cure)
		}
	})
}

func TestUnreachablePeers(t *testing.T) {
	d := rdmatest.Guest(t)
	fails(t, rpcping(t, d.Addr.Next().String(), "--timeout 500ms"), cli.ExitFailure, "did not answer", "4791")
	fails(t, rpcping(t, "127.0.0.1"), cli.ExitFailure, "no RDMA device", "loopback")
}

func TestDoctorOnAHealthyHost(t *testing.T) {
	d := rdmatest.Guest(t)
	succeeds(t, asUser(t, "doctor"), "rxe, ABI version 2", "active, RoCE on "+d.Netdev, d.Addr.String(), "shared mode", "8 MiB", "RDMA is ready")
	var verdict struct {
		OK     bool
		Checks []struct{ Check, Status, Detail string }
	}
	must.OK(t, json.Unmarshal([]byte(succeeds(t, rpcping(t, "doctor --json"))), &verdict))
	if !verdict.OK || len(verdict.Checks) < 9 || verdict.Checks[0].Status != "ok" {
		t.Errorf("%+v", verdict)
	}
}

// A pod's macvlan interface has GIDs of its own, and the port's interface is not in its namespace.
func TestAPodOnAMacvlanIsHealthy(t *testing.T) {
	d := rdmatest.MLX5(t)
	succeeds(t, asUser(t, "doctor"), "mlx5, ABI version 1", "active, RoCE on "+d.Netdev, "RDMA is ready")
	stage.IP(t, "netns", "add", "pod")
	defer stage.IP(t, "netns", "delete", "pod")
	stage.IP(t, "link", "add", "link", d.Netdev, "name", "net1", "netns", "pod", "up", "type", "macvlan", "mode", "bridge")
	defer stage.IP(t, "-n", "pod", "link", "delete", "net1")
	stage.IP(t, "-n", "pod", "link", "set", "lo", "up")
	stage.IP(t, "-n", "pod", "address", "add", "192.0.2.7/24", "dev", "net1")
	inPod := func(args ...string) *exec.Cmd {
		return exec.CommandContext(t.Context(), "ip", append([]string{"netns", "exec", "pod", rdmatest.Build(t, ".")}, args...)...)
	}
	succeeds(t, inPod("doctor"), "192.0.2.7", "RDMA is ready")
	if o := measures(t, inPod("-c", "10"), 10); o.Device != d.Name || o.Simulated {
		t.Errorf("%+v", o)
	}
}

func TestTinyLockedMemoryLimit(t *testing.T) {
	rdmatest.Guest(t)
	binary := rdmatest.Build(t, ".")
	wantPhrases(t, fails(t, rdmatest.Command(t, 4<<10, binary, "doctor"), cli.ExitFailure, "1 problem"), "4 KiB", "LimitMEMLOCK", "setcap")
	fails(t, rdmatest.Command(t, 4<<10, binary), cli.ExitFailure, "locked memory", "ulimit -l")
}

// A rootless container's root has every capability, and the kernel heeds none for pinning.
func TestLockedMemoryLimitHoldsInAUserNamespace(t *testing.T) {
	rdmatest.Guest(t)
	cmd := rdmatest.Command(t, 4<<10, rdmatest.Build(t, "."), "-c", "1")
	asRoot := []syscall.SysProcIDMap{{ContainerID: 0, HostID: rdmatest.Nobody, Size: 1}}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWUSER, UidMappings: asRoot, GidMappings: asRoot, Credential: &syscall.Credential{NoSetGroups: true},
	}
	fails(t, cmd, cli.ExitFailure, "locked memory", "4 KiB")
}

func TestServerSaysWhyItRefused(t *testing.T) {
	d := rdmatest.Guest(t)
	var log strings.Builder
	t.Cleanup(func() { wantPhrases(t, log.String(), "refused a connection", "ulimit -l") })
	server := rdmatest.Command(t, 4<<10, rdmatest.Build(t, "."), "serve", "rdma", d.Addr.String()+":0")
	server.Stderr = &log
	fails(t, rpcping(t, startServer(t, server, "rdma")), cli.ExitFailure, "connection refused", "its log")
}

// A container that was given no device node sees the device, and cannot open it.
func TestWithoutDeviceNodes(t *testing.T) {
	d := rdmatest.Guest(t)
	root := rdmatest.TempDir(t)
	binary, err := os.ReadFile(rdmatest.Build(t, "."))
	must.OK(t, err)
	must.OK(t, os.WriteFile(filepath.Join(root, "rpcping"), binary, 0o755))
	jailed := func(args ...string) *exec.Cmd {
		cmd := rdmatest.Command(t, usualLimit, "/rpcping", args...)
		cmd.SysProcAttr.Chroot, cmd.Dir = root, "/"
		return cmd
	}
	wantPhrases(t, fails(t, jailed("doctor"), cli.ExitFailure, "2 problems"), "rdma_cm is missing", "uverbs0 is missing", "mknod -m 666", "device plugin")
	fails(t, jailed(d.Addr.String()), cli.ExitFailure, "rdma_cm is missing", "container")
	startServer(t, jailed("serve", "127.0.0.1:0"), "tcp")
	fails(t, jailed("serve", "rdma", d.Addr.String()+":0"), cli.ExitFailure, "node is missing")
	if o := measures(t, jailed("-c", "10"), 10); !o.Simulated {
		t.Errorf("%+v", o)
	}
}

func TestExclusiveNamespaceMode(t *testing.T) {
	rdmatest.Guest(t)
	setMode := func(mode string) {
		// The kernel refuses while another test's namespace is still being freed.
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var pause backoff.Backoff
		for exec.Command("rdma", "system", "set", "netns", mode).Run() != nil {
			must.OK(t, pause.Wait(ctx))
		}
	}
	setMode("exclusive")
	defer setMode("shared")
	if o := measures(t, rpcping(t, "-c 10"), 10); o.Simulated {
		t.Errorf("%+v", o)
	}
	succeeds(t, rpcping(t, "doctor"), "exclusive mode", "RDMA is ready")
	wantPhrases(t, fails(t, inOwnNamespace(t, "doctor"), cli.ExitFailure), "no RDMA device is in this network namespace", "rdma dev set")
}

func inOwnNamespace(t *testing.T, args string) *exec.Cmd {
	cmd := rpcping(t, args)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	return cmd
}

func TestInAnotherNetworkNamespace(t *testing.T) {
	rdmatest.Guest(t)
	const why = "only in the host's own network namespace"
	wantPhrases(t, fails(t, inOwnNamespace(t, "doctor"), cli.ExitFailure), why, "hostNetwork")
	fails(t, inOwnNamespace(t, "rxe add lo"), cli.ExitFailure, why)
}

func TestAddAndDeleteRXE(t *testing.T) {
	rdmatest.Guest(t)
	link := &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: "bare0"}}
	must.OK(t, netlink.LinkAdd(link))
	defer func() { must.OK(t, netlink.LinkDel(link)) }()

	succeeds(t, rpcping(t, "rxe add bare0"), "added rxe1 on bare0")
	succeeds(t, rpcping(t, "doctor"), "sudo ip link set bare0 up", "sudo ip address add ADDRESS/PREFIX dev bare0")
	fails(t, rpcping(t, "rxe add bare0 again"), cli.ExitFailure, "already has")
	fails(t, rpcping(t, "rxe add absent0"), cli.ExitFailure, "no network interface")
	fails(t, asUser(t, "rxe delete rxe1"), cli.ExitFailure, "sudo")
	succeeds(t, rpcping(t, "rxe delete rxe1"), "deleted rxe1")
	fails(t, rpcping(t, "rxe delete rxe1"), cli.ExitFailure, "no such RDMA device")
}
