package rdmatest

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/rdmanl"
)

// Device is the device that a test may use.
type Device struct {
	Name      string     // for uverbs.Open
	Netdev    string     // the network interface under it
	Addr      netip.Addr // its IPv4 address, to listen on and to dial
	Addr6     netip.Addr // zero if a device of the host has none
	Simulated bool
}

func deviceOf(l guest.Link) *Device {
	return &Device{Name: l.Device, Netdev: l.Netdev, Addr: l.Addr, Addr6: l.Addr6}
}

// Run runs test as two subtests: "sim" on the simulated adapter, and "rxe" on
// the real device. With a device of the host, the second is named "host".
func Run(t *testing.T, test func(t *testing.T, d *Device)) {
	t.Helper()
	t.Run("sim", func(t *testing.T) { test(t, Simulated(t)) })
	name := "host"
	if choice := deviceChoice(); choice == inGuest || choice == noDevice {
		name = "rxe"
	}
	t.Run(name, func(t *testing.T) { test(t, Real(t)) })
}

// Real gives the test a real device: rxe in the guest, or the device that
// VERBENA_DEVICE names. Call it first, since on the way to the guest the test
// starts again from its first line. If there can be no guest, Real skips the
// test with the command that cures it, or fails it under CI.
func Real(t testing.TB) *Device {
	t.Helper()
	device := deviceOf(guest.Main)
	switch choice := deviceChoice(); {
	case guest.Inside():
		announce(t)
	case choice == noDevice:
		t.Skipf("needs a real device, and %s is %s", deviceSetting, noDevice)
	case choice == inGuest:
		moveToGuest(t)
	default:
		var err error
		if device, err = hostDevice(choice); err != nil {
			t.Fatalf("rdmatest: %s=%s: %v", deviceSetting, choice, err)
		}
	}
	t.Cleanup(sys.Use(sys.Host()))
	checkLeaks(t, sys.Host())
	return device
}

// Guest is Real for a test that needs root, or changes the machine. It skips
// the test on a device of the host.
func Guest(t testing.TB) *Device {
	t.Helper()
	device := Real(t)
	if !guest.Inside() {
		t.Skipf("runs only in the guest, and %s is %s", deviceSetting, deviceChoice())
	}
	return device
}

func announce(t testing.TB) {
	if process.report != nil {
		_, _ = fmt.Fprintln(process.report, wantsDevice+t.Name())
	}
}

// moveToGuest does not return.
func moveToGuest(t testing.TB) {
	t.Helper()
	switch {
	case !process.started:
		t.Fatal("rdmatest: this package needs: func TestMain(m *testing.M) { rdmatest.Main(m) }")
	case fuzzing():
		t.Skip("-fuzz runs on the host only; without it, the seeds run in the guest")
	case process.report == nil:
		t.Fatal("rdmatest: a test started this process on the host; call Real in that test first")
	}
	switch _, err := prepareGuest(); {
	case errors.Is(err, guest.ErrUnavailable) && !underCI():
		t.Skip(err)
	case err != nil:
		t.Fatal("rdmatest:", err)
	}
	announce(t)
	t.SkipNow()
}

// hostDevice finds the chosen device, or the first that has an active port.
func hostDevice(choice string) (*Device, error) {
	conn, err := rdmanl.Dial()
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	devices, err := conn.Devices()
	if choice != anyHostDevice {
		devices = make([]rdmanl.Device, 1)
		devices[0], err = conn.Device(choice)
	}
	if err != nil {
		return nil, err
	}
	for _, device := range devices {
		ports, err := conn.Ports(device.Index)
		if err != nil {
			return nil, err
		}
		for _, port := range ports {
			if port.State == rdmanl.PortActive {
				return withAddresses(device.Name, port.Netdev)
			}
		}
	}
	return nil, errors.New("no such device has an active port; `rpcping doctor` tells why")
}

func withAddresses(name, netdev string) (*Device, error) {
	device := &Device{Name: name, Netdev: netdev}
	if netdev == "" {
		device.Netdev = ipoibInterface(name)
	}
	link, err := net.InterfaceByName(device.Netdev)
	if err != nil {
		return nil, fmt.Errorf("%s has no network interface: %w", name, err)
	}
	networks, err := link.Addrs()
	for _, network := range networks {
		prefix, _ := netip.ParsePrefix(network.String())
		switch addr := prefix.Addr(); {
		case addr.Is4() && !device.Addr.IsValid():
			device.Addr = addr
		case addr.Is6() && addr.IsGlobalUnicast() && !device.Addr6.IsValid():
			device.Addr6 = addr
		}
	}
	if err == nil && !device.Addr.IsValid() {
		err = fmt.Errorf("%s has no IPv4 address; run: sudo ip address add ADDRESS/BITS dev %[1]s", device.Netdev)
	}
	return device, err
}

// ipoibInterface asks sysfs, since an InfiniBand port names no interface.
func ipoibInterface(device string) string {
	if netdevs, _ := os.ReadDir("/sys/class/infiniband/" + device + "/device/net"); len(netdevs) > 0 {
		return netdevs[0].Name()
	}
	return ""
}

// Veth gives the test two more rxe devices, joined by a veth pair, where
// packets can be captured, delayed and dropped. Traffic crosses it only if the
// client binds to its own end's address. It calls Guest.
func Veth(t testing.TB) (a, b *Device) {
	t.Helper()
	Guest(t)
	must(t, guest.CreatePair())
	t.Cleanup(func() { must(t, guest.Remove(guest.Pair[:]...)) })
	checkLeaks(t, sys.Host())
	return deviceOf(guest.Pair[0]), deviceOf(guest.Pair[1])
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal("rdmatest:", err)
	}
}
