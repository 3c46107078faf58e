//go:build linux

package rdmatest

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// watched is a test whose failures are recorded instead.
type watched struct {
	testing.TB
	cleanups []func()
	failures string
}

func (w *watched) Cleanup(f func())                  { w.cleanups = append(w.cleanups, f) }
func (w *watched) Error(args ...any)                 { w.failures += fmt.Sprintln(args...) }
func (w *watched) Errorf(format string, args ...any) { w.Error(fmt.Sprintf(format, args...)) }

// leakOf returns what the check says of a test that does not undo what it did.
func leakOf(t *testing.T, device func(testing.TB) *Device, do func(*Device) (undo func() error)) string {
	t.Helper()
	defer func(old time.Duration) { settleTime = old }(settleTime)
	settleTime = 0
	w := &watched{TB: t}
	undo := do(device(w))
	for _, cleanup := range slices.Backward(w.cleanups) {
		cleanup()
	}
	_ = undo()
	return w.failures
}

func mentions(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("no %q in %q", word, text)
		}
	}
}

func TestLeakedDescriptorAndGoroutine(t *testing.T) {
	mentions(t, leakOf(t, Simulated, func(*Device) func() error {
		file, err := os.Open(os.DevNull)
		must(t, err)
		done := make(chan struct{})
		go func() { <-done }()
		return func() error {
			close(done)
			return file.Close()
		}
	}), os.DevNull, "created by github.com/verbena-rdma/verbena/rdmatest.TestLeakedDescriptorAndGoroutine")
}

func TestLeakedRegistration(t *testing.T) {
	register := func(t *testing.T) func(*Device) func() error {
		return func(d *Device) func() error {
			device, err := uverbs.Open(d.Name)
			must(t, err)
			pd, err := device.AllocPD()
			must(t, err)
			_, err = pd.Register(make([]byte, 1<<16), uverbs.LocalWrite)
			must(t, err)
			return device.Close
		}
	}
	t.Run("sim", func(t *testing.T) { mentions(t, leakOf(t, Simulated, register(t)), "pinned bytes") })
	RunReal(t, func(t *testing.T, d *Device) {
		Guest(t)
		mentions(t, leakOf(t, Real, register(t)), "pinned bytes", "KiB pinned", "count of mr on "+d.Name+": 1, was 0", "/dev/infiniband/uverbs")
	})
}

// The guest stands in for a host that has a device of its own.
func TestHostDeviceIsFoundWithItsAddresses(t *testing.T) {
	RunReal(t, func(t *testing.T, _ *Device) {
		want := Guest(t)
		for _, choice := range []string{anyHostDevice, want.Name} {
			if got, err := hostDevice(choice); err != nil || *got != *want {
				t.Errorf("%s: got %+v and %v, want %+v", choice, got, err, want)
			}
		}
	})
}

func TestHostDeviceIsFoundUnderAVLAN(t *testing.T) {
	d := MLX5(t)
	ip := func(args string) { must(t, guest.Tool(context.Background(), "ip", strings.Fields(args)...)) }
	defer d.Restore(t)
	defer d.Remove(t) // with its interfaces
	ip("link add link " + d.Netdev + " name tagged up type vlan id 7")
	ip("address add 203.0.113.7/24 dev tagged")
	ip("address delete " + d.Addr.String() + "/24 dev " + d.Netdev)

	want := Device{Name: d.Name, Netdev: "tagged", Addr: netip.MustParseAddr("203.0.113.7")}
	// The kernel changes its table of addresses a moment later.
	began := time.Now()
	for got, err := hostDevice(d.Name); err != nil || *got != want; got, err = hostDevice(d.Name) {
		if time.Since(began) > time.Minute {
			t.Fatalf("got %+v and %v, want %+v", got, err, want)
		}
		time.Sleep(10 * time.Millisecond)
	}
}
