package rdmatest

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// The methods in this file work on the simulated adapter and on the software
// card. On rxe, or on a device of the host, they skip the test. What they
// change is undone when the test ends.

// adapter is a ConnectX that tests can do harm to.
type adapter interface {
	breakConnections() error
	setLink(up bool) error
	remove() error
	restore() error
	limitLockedMemory(bytes int64) (undo func() error, err error)
	counts() ([]connectx.QPCounts, error)
}

func (d *Device) adapter(t testing.TB) adapter {
	t.Helper()
	switch kernel, simulated := sys.Current().(*sim.Kernel); {
	case d.Simulated && simulated:
		return simulatedAdapter{kernel, d.Name}
	case d.Simulated:
		t.Fatal("rdmatest: this simulated adapter is no longer in use")
	case !guest.HasCard() || d.Name != guest.Card.Device:
		t.Skipf("needs the simulated adapter or the software card, and has %s", d.Name)
	}
	return softwareCard{}
}

// BreakConnections puts both ends of every connection in the error state, as a
// fatal error of the adapter does. Listeners stay, and new connections work.
func (d *Device) BreakConnections(t testing.TB) {
	t.Helper()
	must(t, d.adapter(t).breakConnections())
}

// LinkDown takes the port's link down, until LinkUp. Nothing leaves or arrives,
// and a request that is sent meanwhile fails within a quarter of a second.
func (d *Device) LinkDown(t testing.TB) {
	t.Helper()
	a := d.adapter(t)
	t.Cleanup(func() { must(t, a.setLink(true)) })
	must(t, a.setLink(false))
}

// LinkUp brings the link back, and returns once the port is active.
func (d *Device) LinkUp(t testing.TB) {
	t.Helper()
	must(t, d.adapter(t).setLink(true))
}

// Remove takes the device away, until Restore. Its users get
// uverbs.ErrDeviceRemoved. On the software card this needs root, so it does not
// work inside Unprivileged.
func (d *Device) Remove(t testing.TB) {
	t.Helper()
	a := d.adapter(t)
	t.Cleanup(func() { must(t, a.restore()) })
	must(t, a.remove())
}

// Restore brings a removed device back, with its name and addresses and its link up.
func (d *Device) Restore(t testing.TB) {
	t.Helper()
	must(t, d.adapter(t).restore())
}

// Unlimited lifts the limit in LimitLockedMemory.
const Unlimited = sys.Unlimited

// LimitLockedMemory sets how many bytes this process may pin, as ulimit -l
// does. What is pinned stays so. Call it before connecting, since a connection
// plans its buffers by the limit that it finds.
func (d *Device) LimitLockedMemory(t testing.TB, bytes int64) {
	t.Helper()
	if bytes < 0 {
		t.Fatalf("rdmatest: locked memory cannot be limited to %d bytes; rdmatest.Unlimited lifts the limit", bytes)
	}
	undo, err := d.adapter(t).limitLockedMemory(bytes)
	must(t, err)
	t.Cleanup(func() { must(t, undo()) })
}

// Counts is the work that one queue pair has caused across the bus. On
// hardware, these decide the speed.
type Counts struct {
	// Doorbells counts every ring, and BlueFlameBursts those that brought their entry
	// along. The simulated adapter misses a ring that races with another on one register.
	Doorbells, BlueFlameBursts uint64
	// The adapter fetches send entries in blocks of 64 bytes, unless a burst brought them.
	SendEntryBytes, ReceiveEntryBytes uint64
	// DataBytes are those read from memory, for its own requests and for its peer's Reads.
	DataBytes   uint64
	Completions uint64
	// Interrupts counts the completion events that its entries raised.
	Interrupts uint64
}

// Counts returns those of each queue pair, by number: the open ones, and at
// least the last 256 that were closed. On the card they include the kernel's.
func (d *Device) Counts(t testing.TB) map[uint32]Counts {
	t.Helper()
	list, err := d.adapter(t).counts()
	must(t, err)
	all := make(map[uint32]Counts, len(list))
	for _, one := range list {
		all[one.QP] = Counts(one.Counts)
	}
	return all
}
