package rdmatest

import (
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// Simulated gives the test a simulated ConnectX adapter of its own, which needs
// no guest. Until the test ends, it is the only device that the process sees.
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
