package uverbs

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/provider/rxe"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/ioctl"
)

// Device is an open RDMA device. It is safe for concurrent use.
//
// It has one goroutine, which sleeps until an event comes. The device and all
// its objects stay alive until they are closed: one that is forgotten leaks,
// and its memory is never reused under the hardware.
type Device struct {
	info     DeviceInfo
	attr     DeviceAttr
	kernel   sys.Kernel
	file     sys.File
	channel  *ioctl.Channel
	provider provider.Context

	// ports has the last portAnswer by number. On a card each costs firmware commands.
	ports sync.Map

	eventFile sys.File
	events    chan Event
	watcher   sync.WaitGroup
	removed   chan struct{}

	// The locks nest in this order: life, an object's mu, mu.
	life   sync.RWMutex // held for reading across a creation or a query
	closed atomic.Bool

	mu      sync.Mutex
	objects map[uint64]*object
	lastID  uint64
}

// openDevices keeps each *Device from the garbage collector, which would end the
// process on finding a forgotten region pinned. A removed one has no goroutine.
var openDevices sync.Map

// Name returns the kernel's name for the device, such as mlx5_0.
func (d *Device) Name() string { return d.info.Name }

// Driver returns "mlx5" or "rxe".
func (d *Device) Driver() string { return d.info.Driver }

// Index returns the number by which package rdmanl knows the device.
func (d *Device) Index() uint32 { return d.info.Index }

// Attr returns the device's identity and limits, as read when it was opened.
func (d *Device) Attr() DeviceAttr { return d.attr }

// Removed returns a channel that is closed when the device goes away or fails
// for good. From then on every wait and operation gives ErrDeviceRemoved, and
// every Close succeeds. Soft-RoCE never does this: deleting such a device waits
// until its users have closed it.
func (d *Device) Removed() <-chan struct{} { return d.removed }

func (d *Device) isRemoved() bool {
	select {
	case <-d.removed:
		return true
	default:
		return false
	}
}

// unusable returns why the device takes no more commands, or nil.
func (d *Device) unusable() error {
	switch {
	case d.closed.Load():
		return ErrClosed
	case d.isRemoved():
		return ErrDeviceRemoved
	}
	return nil
}

// do runs commands that Close must not overtake.
func (d *Device) do(op string, commands func() error) error {
	d.life.RLock()
	defer d.life.RUnlock()
	err := d.unusable()
	if err == nil {
		err = commands()
	}
	return d.fail(op, err)
}

// Command lends commands the device's channel, for a method that this package does not
// wrap. Close waits for it. It must not use the device in any other way, nor destroy or
// change the state of an object that this package made.
func (d *Device) Command(commands func(*ioctl.Channel) error) error {
	return d.do("command", func() error { return commands(d.channel) })
}

const extendedCommand = abi.IB_USER_VERBS_CMD_FLAG_EXTENDED

// invoke issues a write command that has no driver payload.
func (d *Device) invoke(command uint32, request, response []byte) error {
	return d.channel.Invoke(command, ioctl.Payload{In: request, Out: response}, ioctl.Payload{})
}

// openObjects returns the objects in an order in which they can be destroyed.
func (d *Device) openObjects() []*object {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.SortedFunc(maps.Values(d.objects), func(a, b *object) int { return cmp.Compare(a.kind, b.kind) })
}

// Close destroys every object that is still open, ends every wait, and closes
// the device. No peer can reach this process's memory through it afterwards.
// The first Close of each of those objects then does nothing, and succeeds.
func (d *Device) Close() error {
	d.life.Lock()
	wasClosed := d.closed.Swap(true)
	d.life.Unlock()
	if wasClosed {
		return d.fail("close", ErrClosed)
	}
	defer openDevices.Delete(d)
	// Whatever the kernel refuses to destroy goes with the file.
	return d.fail("close", errors.Join(d.orphanAll((*object).destroy), d.releaseFiles(), d.orphanAll((*object).releaseLocal)))
}

func (d *Device) orphanAll(end func(*object) error) error {
	var failures []error
	for _, o := range d.openObjects() {
		failures = append(failures, o.orphan(end))
	}
	return errors.Join(failures...)
}

func (d *Device) releaseFiles() error {
	var failures []error
	if d.eventFile != nil {
		failures = append(failures, d.eventFile.Close())
		d.watcher.Wait()
	}
	if d.provider != nil {
		failures = append(failures, d.provider.Close())
	}
	return errors.Join(append(failures, d.file.Close())...)
}

// isSoftware tells whether the kernel's own threads do the device's work.
func (d *Device) isSoftware() bool { return d.info.Driver == rxe.Driver.Name }
