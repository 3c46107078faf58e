package rdmatest

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/internal/sys"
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

// Run runs test as subtests: "sim" on the simulated adapter, and then those of RunReal.
func Run(t *testing.T, test func(t *testing.T, d *Device)) {
	t.Helper()
	t.Run("sim", func(t *testing.T) { test(t, Simulated(t)) })
	RunReal(t, test)
}

// RunReal runs test as a subtest for each real driver: "rxe" and, with
// [WithMLX5], "mlx5". With a device of the host, there is only "host". Within
// such a subtest, [NFS], [Unprivileged] and the rest use its device.
func RunReal(t *testing.T, test func(t *testing.T, d *Device)) {
	t.Helper()
	for _, kind := range realKinds() {
		t.Run(string(kind), func(t *testing.T) { test(t, realDevice(t, kind)) })
	}
}

// realKinds are the devices that a test can have from here, the usual one first.
func realKinds() []guest.Device {
	switch choice := deviceChoice(); {
	case guest.HasCard():
		return []guest.Device{guest.MLX5}
	case guest.Inside():
		return []guest.Device{guest.RXE}
	case choice != noDevice && !choosesGuest(choice):
		return []guest.Device{anyHostDevice}
	case process.mlx5:
		return []guest.Device{guest.RXE, guest.MLX5}
	}
	return []guest.Device{guest.RXE}
}

// Real gives the test a real device: rxe in the guest, or the device that
// VERBENA_DEVICE names. Call it first, since on the way to the guest the test
// starts again from its first line. If there can be no guest, Real skips the
// test with the command that cures it, or fails it under CI.
func Real(t testing.TB) *Device {
	t.Helper()
	return realDevice(t, realKinds()[0])
}

// MLX5 is Guest for a guest whose device is the software card: a ConnectX-5
// under Linux's own mlx5 driver. Later calls of Real, Guest and NFS in the test
// give the card too.
func MLX5(t testing.TB) *Device {
	t.Helper()
	switch {
	case guest.Inside() && !guest.HasCard():
		t.Fatal("rdmatest: this test is in the guest that has rxe; call MLX5 before Real, Guest or NFS")
	case !guest.Inside() && !choosesGuest(deviceChoice()):
		t.Skipf("runs only in the guest, and %s is %s", deviceSetting, deviceChoice())
	}
	return realDevice(t, guest.MLX5)
}

func realDevice(t testing.TB, kind guest.Device) *Device {
	t.Helper()
	device := deviceOf(guest.Main)
	switch choice := deviceChoice(); {
	case guest.Inside():
		if announce(t, kind); kind == guest.MLX5 {
			device = deviceOf(guest.Card)
		}
	case choice == inGuest || choice == guestWith(kind):
		moveToGuest(t, kind)
	case choice == noDevice || choosesGuest(choice):
		t.Skipf("needs a real device with %s, and %s is %s", kind, deviceSetting, choice)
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

func announce(t testing.TB, kind guest.Device) {
	if process.report != nil {
		_, _ = fmt.Fprintln(process.report, wantsDevice+string(kind), t.Name())
	}
}

// moveToGuest does not return.
func moveToGuest(t testing.TB, kind guest.Device) {
	t.Helper()
	switch {
	case !process.started:
		t.Fatal("rdmatest: this package needs: func TestMain(m *testing.M) { rdmatest.Main(m) }")
	case fuzzing():
		t.Skip("-fuzz runs on the host only; without it, the seeds run in the guest")
	case process.report == nil:
		t.Fatal("rdmatest: a test started this process on the host; call Real in that test first")
	}
	switch _, err := prepareGuest[kind](); {
	case errors.Is(err, guest.ErrUnavailable) && !underCI():
		t.Skip(err)
	case err != nil:
		t.Fatal("rdmatest:", err)
	}
	announce(t, kind)
	t.SkipNow()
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
