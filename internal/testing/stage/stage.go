// Package stage sets the guest up for Verbena's own tests of faults and peers.
// A function that changes the machine does so only in the guest, and undoes its
// change when the test ends.
package stage

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func tool(t testing.TB, program string, args ...string) {
	t.Helper()
	// Cleanups call this too, when the test's context has ended.
	must.OK(t, guest.Tool(context.Background(), program, args...))
}

// NeedGuest is for a test that starts guests of its own. It skips if they are
// left out, or if the host can have none and this is not CI.
func NeedGuest(t testing.TB) {
	t.Helper()
	if os.Getenv("VERBENA_DEVICE") != "" {
		t.Skip("VERBENA_DEVICE leaves the guest out")
	}
	_, err := guest.Prepare(t.Context(), guest.Settings(), t.Output())
	if errors.Is(err, guest.ErrUnavailable) && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	must.OK(t, err)
}

// Modules loads kernel modules, which stay loaded. Those for NFS, veth and
// netem are there from the start, and the kernel loads most others on demand.
func Modules(t testing.TB, names ...string) {
	t.Helper()
	rdmatest.Guest(t)
	tool(t, "modprobe", append([]string{"-a"}, names...)...)
}

// Order is an order of loading rdma_cm and ib_uverbs.
type Order string

const (
	// UverbsFirst is the guest's usual order. Connections hear of a device's removal.
	UverbsFirst Order = "ib_uverbs"
	// CMFirst is what a plain `modprobe rdma_ucm` gives. They hear nothing.
	CMFirst Order = "rdma_cm"
)

// ReloadModules unloads the RDMA modules and loads them in the given order. Call
// it before anything opens a device. It makes rxe0 anew, and restarts nfsd.
func ReloadModules(t testing.TB, order Order) {
	t.Helper()
	rdmatest.Guest(t)
	reload(t, order)
	if order != UverbsFirst {
		t.Cleanup(func() { reload(t, UverbsFirst) })
	}
}

func reload(t testing.TB, order Order) {
	t.Helper()
	if guest.HasNFS() {
		must.OK(t, guest.StopNFS())
	}
	must.OK(t, guest.Main.DeleteDevice())
	tool(t, "rmmod", "rpcrdma", "rdma_ucm", "rdma_cm", "rdma_rxe", "ib_uverbs")
	tool(t, "modprobe", "-a", string(order), "rdma_rxe", "rdma_ucm", "rpcrdma")
	must.OK(t, guest.Main.AddDevice())
	if guest.HasNFS() {
		must.OK(t, guest.StartNFS(context.Background()))
		must.OK(t, guest.EndNFSGrace())
	}
}

// SpareDevice adds an rxe device, with addresses of its own, for a test to delete.
func SpareDevice(t testing.TB) *rdmatest.Device {
	t.Helper()
	rdmatest.Guest(t)
	spare := guest.Spare
	must.OK(t, spare.Create())
	t.Cleanup(func() { must.OK(t, guest.Remove(spare)) })
	rdmatest.Guest(t) // its leak check now covers the new device
	return &rdmatest.Device{Name: spare.Device, Netdev: spare.Netdev, Addr: spare.Addr, Addr6: spare.Addr6}
}

// Delete deletes an rxe device. It blocks until every user has closed it.
func Delete(d *rdmatest.Device) error { return guest.Link{Device: d.Name}.DeleteDevice() }

// Add brings back a device that Delete deleted.
func Add(d *rdmatest.Device) error { return guest.Link{Device: d.Name, Netdev: d.Netdev}.AddDevice() }

// Netem impairs what one end of rdmatest.Veth sends, until the test ends. It
// takes tc-netem's arguments, such as "loss", "2%"; none lifts the impairment.
func Netem(t testing.TB, d *rdmatest.Device, args ...string) {
	t.Helper()
	if !guest.Inside() {
		t.Fatal("Netem needs a device from rdmatest.Veth")
	}
	tool(t, "tc", append([]string{"qdisc", "replace", "dev", d.Netdev, "root", "netem"}, args...)...)
}

// CC has the host's gcc build a program, in the test's folder, and returns the
// path of the binary in the guest.
func CC(t testing.TB, args ...string) string {
	t.Helper()
	rdmatest.Guest(t)
	dir, err := os.Getwd()
	must.OK(t, err)
	binary, err := guest.Program{C: args, Dir: dir}.Fetch(t.Context())
	must.OK(t, err)
	return binary
}

// ExcuseWarnings is an option of rdmatest.Main, for tests that meet a fault of the
// kernel's own. Warnings of any other function still fail the run.
func ExcuseWarnings(function string) rdmatest.Option {
	return func(c *guest.Config) { c.Excused = function }
}

// DiskDir returns a folder whose files have pages to write back, as those on a
// disk do. Linux pins no shared mapping of such a file for writing. The guest's
// own folders are all in memory, so there it is an ext4 image.
func DiskDir(t testing.TB) string {
	t.Helper()
	dir := t.TempDir()
	if guest.Inside() {
		image := filepath.Join(t.TempDir(), "image")
		tool(t, "mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", image, "8M")
		tool(t, "modprobe", "-a", "loop", "crc32c_generic", "ext4")
		tool(t, "mount", "-o", "loop", image, dir)
		t.Cleanup(func() { tool(t, "umount", dir) })
	}
	return dir
}

// OldKernel tells whether this is the older of the guests' kernels, Linux 6.1.
func OldKernel() bool {
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease") // other systems have none
	return bytes.HasPrefix(release, []byte("6.1."))
}
