package rdmatest

import (
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// Simulated gives the test a simulated ConnectX adapter of its own, which needs
// no guest. Until the test ends, it is the only device that the process sees.
// It pins no more than the process may: see [Device.LimitLockedMemory].
func Simulated(t testing.TB) *Device {
	t.Helper()
	device, stop := Simulate()
	t.Cleanup(func() {
		if err := stop(); err != nil {
			t.Error("rdmatest: the test leaked:", err)
		}
	})
	checkLeaks(t, sys.Current())
	return device
}

// Simulate is Simulated for code that has no testing.TB, such as an example.
// The error of stop lists what was left open.
func Simulate() (d *Device, stop func() error) {
	kernel := sim.New(nil)
	kernel.SetLockLimit(sys.Host().LockLimit())
	restore := sys.Use(kernel)
	d = &Device{Name: "mlx5_0", Addr: netip.MustParseAddr("192.0.2.1"), Addr6: netip.MustParseAddr("2001:db8::1"), Simulated: true}
	if route, err := kernel.Route(d.Addr); err == nil {
		d.Netdev = route.Interface
	}
	return d, func() error {
		restore()
		return kernel.Close()
	}
}

// simulatedAdapter is one device of a simulated host, as an adapter.
type simulatedAdapter struct {
	kernel *sim.Kernel
	name   string
}

func (a simulatedAdapter) breakConnections() error {
	a.kernel.FailConnections()
	return nil
}

func (a simulatedAdapter) setLink(up bool) error {
	a.kernel.SetLink(a.name, up)
	return nil
}

func (a simulatedAdapter) remove() error {
	a.kernel.RemoveDevice(a.name)
	return nil
}

func (a simulatedAdapter) restore() error {
	a.kernel.RestoreDevice(a.name)
	return nil
}

func (a simulatedAdapter) limitLockedMemory(bytes int64) (undo func() error, err error) {
	old := a.kernel.LockLimit()
	a.kernel.SetLockLimit(bytes)
	return func() error {
		a.kernel.SetLockLimit(old)
		return nil
	}, nil
}

func (a simulatedAdapter) counts() ([]connectx.QPCounts, error) { return a.kernel.Counts(), nil }
