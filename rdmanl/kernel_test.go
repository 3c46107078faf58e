//go:build linux

package rdmanl_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithMLX5()) }

func refused(t *testing.T, err, want error, cure string) {
	t.Helper()
	if _, ok := errors.AsType[*rdmanl.OpError](err); !ok || !errors.Is(err, want) || !strings.Contains(err.Error(), cure) {
		t.Errorf("got %v, want %v and the words %q", err, want, cure)
	}
}

func dial(t *testing.T) *rdmanl.Conn {
	t.Helper()
	conn, err := rdmanl.Dial()
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, conn.Close()) })
	return conn
}

func TestUnknownDevice(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		conn := dial(t)
		_, err := conn.Device("missing0")
		refused(t, err, rdmanl.ErrNotFound, d.Name)
		refused(t, conn.DeleteLink("missing0"), rdmanl.ErrNotFound, d.Name)
		const index = 1 << 30
		_, err = conn.Ports(index)
		refused(t, err, rdmanl.ErrNotFound, "list ports")
		_, err = conn.Resources(index)
		refused(t, err, rdmanl.ErrNotFound, "count resources")
		// A refused request leaves nothing on the socket for the next.
		_, err = conn.Device(d.Name)
		must.OK(t, err)
	})
}

func TestCharDevicesMatchTheirNodes(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		conn := dial(t)
		device, err := conn.Device(d.Name)
		must.OK(t, err)
		verbs, err := conn.CharDevice(device.Index)
		must.OK(t, err)
		cm, err := conn.CMCharDevice()
		must.OK(t, err)
		for _, node := range []rdmanl.CharDevice{verbs, cm} {
			var stat unix.Stat_t
			must.OK(t, unix.Stat("/dev/infiniband/"+node.Name, &stat))
			if stat.Rdev != unix.Mkdev(node.Major, node.Minor) || node.ABI == 0 {
				t.Errorf("%+v, but the node is %#x", node, stat.Rdev)
			}
		}
	})
}

func TestAddRXENamesTheCause(t *testing.T) {
	d := rdmatest.Guest(t)
	conn := dial(t)
	refused(t, conn.AddRXE("rxe9", "missing0"), syscall.ENODEV, "no network interface")
	refused(t, conn.AddRXE("rxe9", d.Netdev), syscall.EEXIST, "already has")
	spare := stage.SpareDevice(t)
	must.OK(t, conn.DeleteLink(spare.Name))
	refused(t, conn.AddRXE(d.Name, spare.Netdev), syscall.ENFILE, "choose a new one")
}

func TestUserMayListButNotChange(t *testing.T) {
	rdmatest.Unprivileged(t, 0, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Guest(t)
		conn := dial(t)
		device, err := conn.Device(d.Name)
		must.OK(t, err)
		counters, err := conn.Counters(device.Index, 1)
		if _, ok := counters[map[string]string{"rxe0": "sent_pkts", "mlx5_0": "rx_write_requests"}[d.Name]]; err != nil || !ok {
			t.Errorf("counters %v, error %v", counters, err)
		}
		if watcher, err := rdmanl.Watch(); !errors.Is(err, errors.ErrUnsupported) {
			must.OK(t, err)
			must.OK(t, watcher.Close())
		}
		refused(t, conn.AddRXE("rxe9", "lo"), os.ErrPermission, "sudo")
		refused(t, conn.DeleteLink(d.Name), os.ErrPermission, "sudo")
	})
}

func TestEvents(t *testing.T) {
	rdmatest.Guest(t)
	system, err := dial(t).System()
	must.OK(t, err)
	watcher, err := rdmanl.Watch()
	if !system.Events {
		refused(t, err, errors.ErrUnsupported, "6.12")
		return
	}
	must.OK(t, err)

	ctx, cancel := context.WithCancel(t.Context())
	go cancel()
	_, err = watcher.Next(ctx)
	refused(t, err, context.Canceled, "wait")

	spare := stage.SpareDevice(t)
	device, err := dial(t).Device(spare.Name)
	must.OK(t, err)
	must.OK(t, stage.Delete(spare))
	var events []rdmanl.Event
	for len(events) == 0 || events[len(events)-1].Type != rdmanl.DeviceRemoved {
		event, err := watcher.Next(t.Context())
		must.OK(t, err)
		events = append(events, event)
	}
	for _, want := range []rdmanl.Event{
		{Type: rdmanl.DeviceAdded, Index: device.Index, Name: spare.Name},
		{Type: rdmanl.NetdevAttached, Index: device.Index, Name: spare.Name, Port: 1, Netdev: spare.Netdev},
		{Type: rdmanl.DeviceRemoved, Index: device.Index, Name: spare.Name},
	} {
		if !slices.Contains(events, want) {
			t.Errorf("no %+v among %+v", want, events)
		}
	}

	ended := make(chan error)
	go func() {
		_, err := watcher.Next(t.Context())
		ended <- err
	}()
	must.OK(t, watcher.Close())
	if err := <-ended; err == nil {
		t.Error("Next succeeded on a closed Watcher")
	}
}
