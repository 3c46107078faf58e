//go:build linux

package rdmatest_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithNFS(), rdmatest.WithMLX5()) }

const eightMiB = 8 << 20

func dial(t *testing.T) *rdmanl.Conn {
	t.Helper()
	conn, err := rdmanl.Dial()
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, conn.Close()) })
	return conn
}

func find(t *testing.T, d *rdmatest.Device) rdmanl.Device {
	t.Helper()
	device, err := dial(t).Device(d.Name)
	must.OK(t, err)
	return device
}

func TestDeviceIsActiveAndRouted(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		ports, err := dial(t).Ports(find(t, d).Index)
		if err != nil || len(ports) == 0 || ports[0].State != rdmanl.PortActive {
			t.Fatalf("ports %+v, error %v", ports, err)
		}
		if route, err := sys.Current().Route(d.Addr); err != nil || route.Source != d.Addr {
			t.Fatalf("route %+v, error %v", route, err)
		}
	})
}

// The software card's port leads nowhere.
func TestGuestHasNoOtherNetworkCard(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Guest(t)
		cards, _ := filepath.Glob("/sys/class/net/*/device")
		own, _ := filepath.Glob("/sys/class/infiniband/" + d.Name + "/device/net/*")
		if len(cards) != len(own) {
			t.Fatal(cards)
		}
	})
}

func TestUnprivileged(t *testing.T) {
	rdmatest.Unprivileged(t, eightMiB, func(t *testing.T, d *rdmatest.Device) {
		if limit := sys.Current().LockLimit(); os.Geteuid() == 0 || limit != eightMiB {
			t.Fatalf("user %d may lock %d bytes", os.Geteuid(), limit)
		}
		node, err := dial(t).CharDevice(find(t, d).Index)
		must.OK(t, err)
		must.OK(t, unix.Access("/dev/infiniband/"+node.Name, unix.R_OK|unix.W_OK))
		must.OK(t, unix.Access("/dev/infiniband/rdma_cm", unix.R_OK|unix.W_OK))
		must.OK(t, os.WriteFile(filepath.Join(t.TempDir(), "file"), nil, 0o600))
	})
}

func TestBuiltCommandRunsConfined(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Guest(t)
		t.Run("confined", func(t *testing.T) {
			output, err := rdmatest.Command(t, eightMiB, rdmatest.Build(t, "./testdata/whoami")).CombinedOutput()
			if want := "user 65534, limits 8388608 8388608\n"; err != nil || string(output) != want {
				t.Fatalf("got %q and %v, want %q", output, err, want)
			}
		})
		var limit unix.Rlimit
		if must.OK(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)); limit.Cur != unix.RLIM_INFINITY {
			t.Fatalf("the limit stayed at %d", limit.Cur)
		}
	})
}

func listens(t *testing.T, d *rdmatest.Device) bool {
	t.Helper()
	ids, err := dial(t).CMIDs(find(t, d).Index)
	must.OK(t, err)
	for _, id := range ids {
		if id.State == rdmanl.CMListen && id.Local.Port() == 20049 {
			return true
		}
	}
	return false
}

func TestNFSServesItsFolderAcrossRestart(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
		server := rdmatest.NFS(t)
		must.OK(t, os.WriteFile(filepath.Join(server.Dir, "greeting"), []byte("hello"), 0o644))
		server.Stop(t)
		if listens(t, server.Device) {
			t.Fatal("a stopped server listens")
		}
		server.Start(t)
		server.EndGrace(t)

		dir, addr := t.TempDir(), server.Device.Addr.String()
		must.OK(t, unix.Mount(addr+":/", dir, "nfs", 0, "vers=4.1,proto=rdma,port=20049,addr="+addr+",clientaddr="+addr))
		defer func() { must.OK(t, unix.Unmount(dir, 0)) }()
		if text, err := os.ReadFile(filepath.Join(dir, "greeting")); err != nil || string(text) != "hello" {
			t.Fatalf("read %q, error %v", text, err)
		}
	})
}

func TestVethCarriesTraffic(t *testing.T) {
	a, b := rdmatest.Veth(t)
	stage.Netem(t, a, "delay", "1ms")
	const script = `rping -s -a $2 -C 20 -S 4000 &
		until rdma resource show cm_id | grep -q "LISTEN.*rping"; do sleep 0.1; done
		rping -c -I $1 -a $2 -C 20 -S 4000 && wait`
	if output, err := exec.CommandContext(t.Context(), "sh", "-c", script, "sh", a.Addr.String(), b.Addr.String()).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	for _, d := range []*rdmatest.Device{a, b} {
		text, err := os.ReadFile("/sys/class/net/" + d.Netdev + "/statistics/tx_bytes")
		must.OK(t, err)
		if sent, _ := strconv.Atoi(strings.TrimSpace(string(text))); sent < 20*4000 {
			t.Errorf("only %d bytes left %s", sent, d.Netdev)
		}
	}
}

func TestReloadModules(t *testing.T) {
	server := rdmatest.NFS(t)
	stage.ReloadModules(t, stage.CMFirst)
	// The list has the newest module first.
	modules, err := os.ReadFile("/proc/modules")
	must.OK(t, err)
	if text := "\n" + string(modules); strings.Index(text, "\nrdma_cm ") < strings.Index(text, "\nib_uverbs ") {
		t.Errorf("rdma_cm was loaded last:%s", text)
	}
	if !listens(t, server.Device) {
		t.Error("nfsd did not come back")
	}
}
