package uverbs_test

import (
	"errors"
	"io"
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"testing/synctest"
	"weak"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// simulate opens the first adapter of a host of the given shape.
func simulate(t *testing.T, config *sim.Config) (*sim.Kernel, *rig) {
	kernel, on := simtest.Use(t, config)
	return kernel, newRig(t, on)
}

func adapters(devices ...sim.DeviceConfig) *sim.Config { return &sim.Config{Devices: devices} }

func TestUnusableDevicesAreListedAndPassedOver(t *testing.T) {
	kernel, _ := simtest.Use(t, adapters(
		sim.DeviceConfig{Name: "irdma0", DriverID: abi.RDMA_DRIVER_IRDMA}, sim.DeviceConfig{Name: "new", ABI: 6},
		sim.DeviceConfig{Name: "theirs", OpenError: syscall.EPERM}, sim.DeviceConfig{Name: "down"}, sim.DeviceConfig{Name: "ours"}))
	kernel.SetLink("down", false)
	r := &rig{T: t}
	devices := must.Value(uverbs.Devices())
	r.refused(devices[0].Err, uverbs.ErrUnsupported, "driver is irdma")
	r.refused(devices[1].Err, uverbs.ErrUnsupported, "version 6", "1 to 1")
	r.refused(devices[2].Err, syscall.EPERM, "device plugin")
	r.ok(errors.Join(devices[3].Err, devices[4].Err))
	r.refused(errorOf(uverbs.Open("irdma0")), uverbs.ErrUnsupported, "irdma0")
	device := must.Value(uverbs.Open(""))
	r.equal("first usable device", device.Name(), "ours")
	r.ok(device.Close())
}

func TestHostWithoutRDMA(t *testing.T) {
	simtest.Use(t, &sim.Config{NoRDMA: true})
	r := &rig{T: t}
	r.equal("devices", len(must.Value(uverbs.Devices())), 0)
	r.refused(errorOf(uverbs.Open("")), uverbs.ErrNoDevice, "rdma link add")
}

func TestOtherSystemsAreToldOfLinux(t *testing.T) {
	kernel, _ := simtest.Use(t, nil)
	kernel.FailSyscall(sim.NetlinkDial, 1, sys.ErrNeedsLinux)
	(&rig{T: t}).refused(errorOf(uverbs.Open("")), uverbs.ErrNoDevice, "needs Linux")
}

func TestOpenPrefersADeviceThatCanConnect(t *testing.T) {
	shapes := []sim.DeviceConfig{{Name: "uplink", NoRoCE: true}, {Name: "down"}, {Name: "bare", NoAddresses: true}, {Name: "no_ipoib", InfiniBand: true, NoAddresses: true}, {Name: "good"}, {Name: "later"}}
	for count, want := range []string{"uplink", "down", "bare", "bare", "good", "good"} {
		t.Run(want, func(t *testing.T) {
			if kernel, _ := simtest.Use(t, adapters(shapes[:count+1]...)); count > 0 {
				kernel.SetLink("down", false)
			}
			device := must.Value(uverbs.Open(""))
			(&rig{T: t}).equal("device", device.Name(), want)
			must.Succeed(device.Close())
		})
	}
}

func TestEachErrnoNamesItsRealCause(t *testing.T) {
	kernel, r := simulate(t, &sim.Config{LockLimit: 8 << 20})
	e := r.newEnd(uverbs.QPConfig{})
	for call, try := range map[sim.Syscall]func() error{
		sim.RegisterMR: func() error { return errorOf(e.pd.Register(e.memory, 0)) },
		sim.CreateQP:   func() error { return errorOf(e.pd.CreateQP(uverbs.QPConfig{SendCQ: e.cq})) },
		sim.AllocMW:    func() error { return errorOf(e.pd.AllocMW()) },
	} {
		for errno, want := range map[syscall.Errno]error{
			syscall.ENOLINK: uverbs.ErrDeviceRemoved, syscall.ENOMEM: uverbs.ErrNoResources, syscall.EAGAIN: uverbs.ErrNoResources, syscall.EIO: syscall.EIO,
		} {
			kernel.FailSyscall(call, 1, errno)
			err := try()
			r.refused(err, want)
			r.refused(err, errno)
			if errors.Is(err, uverbs.ErrLockedMemory) || errors.Is(err, uverbs.ErrDeviceRemoved) != (errno == syscall.ENOLINK) {
				t.Errorf("%s with %v gave: %v", call, errno, err)
			}
		}
	}
}

func TestAdapterWithoutWindows(t *testing.T) {
	_, r := simulate(t, adapters(sim.DeviceConfig{NoWindows: true}))
	r.refused(errorOf(must.Value(r.device.AllocPD()).AllocMW()), uverbs.ErrUnsupported, "windows")
}

func TestInfiniBand(t *testing.T) {
	_, r := simulate(t, adapters(sim.DeviceConfig{InfiniBand: true}))
	a, _ := r.connectWith(uverbs.InitConfig{}, uverbs.InitConfig{Peer: r.on.Addr})
	path := must.Value(a.qp.Query()).Path
	if port := must.Value(r.device.Port(1)); port.LinkLayer != uverbs.InfiniBand || path.LID != port.LID || path.LID == 0 || path.GID.IsValid() {
		t.Errorf("path %+v from port %+v", path, port)
	}
	askAndReply(r, must.Value(r.device.GIDs(1))[0].Addr)
}

func TestGIDIsNotGuessed(t *testing.T) {
	_, r := simulate(t, adapters(sim.DeviceConfig{}, sim.DeviceConfig{}))
	r.equal("source", must.Value(r.device.GIDFor(netip.MustParseAddr(sim.SilentPeer))).Addr, r.on.Addr)
	r.refused(errorOf(r.device.GIDFor(netip.MustParseAddr(sim.EthernetPeer))), uverbs.ErrInvalidArgument, "leaves by", "not an address of this device")
	e := r.newEnd(uverbs.QPConfig{}).init()
	absent := uverbs.Endpoint{QPNum: 5, GID: netip.MustParseAddr(sim.AbsentPeer)}
	r.refused(e.qp.Connect(absent), syscall.ETIMEDOUT, "cannot be reached")
}

func TestEveryEvent(t *testing.T) {
	kernel, r := simulate(t, nil)
	e := r.newEnd(uverbs.QPConfig{})
	for raised, want := range map[sim.Event]uverbs.EventType{
		sim.EventQPFatal: uverbs.EventQPFatal, sim.EventRequestError: uverbs.EventQPRequestError, sim.EventAccessError: uverbs.EventQPAccessError,
		sim.EventEstablished: uverbs.EventEstablished, sim.EventSendDrained: uverbs.EventSendQueueDrained, sim.EventPathMigrated: uverbs.EventPathMigrated,
		sim.EventPathMigrationError: uverbs.EventMigrationFailed, sim.EventLastEntryReached: uverbs.EventLastReceive,
	} {
		kernel.RaiseQPEvent(e.qp.Num(), raised)
		r.equal("event", must.Value(r.device.NextEvent(r.ctx)), uverbs.Event{Type: want, QP: e.qp})
	}
	for raised, want := range map[sim.Event]uverbs.EventType{
		sim.EventPortActive: uverbs.EventPortActive, sim.EventPortError: uverbs.EventPortDown, sim.EventLIDChange: uverbs.EventLIDChanged,
		sim.EventPKeyChange: uverbs.EventPKeyChanged, sim.EventSMChange: uverbs.EventSMChanged, sim.EventReregister: uverbs.EventReregister,
		sim.EventGIDChange: uverbs.EventGIDChanged,
	} {
		kernel.RaisePortEvent(r.on.Name, raised)
		r.equal("event", must.Value(r.device.NextEvent(r.ctx)), uverbs.Event{Type: want, Port: 1})
	}
}

func TestUnreadEventsAreBoundedAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const raised = 5000
		kernel, r := simulate(t, nil)
		for range raised {
			kernel.RaisePortEvent(r.on.Name, sim.EventGIDChange)
		}
		synctest.Wait()
		r.ok(r.device.Close())
		var read, lost int
		for event, err := r.device.NextEvent(r.ctx); err == nil; event, err = r.device.NextEvent(r.ctx) {
			read, lost = read+1, lost+event.Lost
		}
		r.equal("events kept", read, 1024)
		r.equal("events accounted for", read+lost, raised)
	})
}

// The runtime ends a process in which it collects memory that is still pinned.
func TestARemovedDeviceThatIsForgottenStaysAlive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		kernel, on := simtest.Use(t, nil)
		device := must.Value(uverbs.Open(on.Name))
		must.Value(must.Value(device.AllocPD()).Register(make([]byte, memorySize), 0))
		forgotten := weak.Make(device)
		kernel.RemoveDevice(on.Name)
		synctest.Wait()
		runtime.GC()
		if device = forgotten.Value(); device == nil {
			t.Fatal("the device was collected with its region pinned")
		}
		must.Succeed(device.Close())
	})
}

// makeOneOfEach stops at the first failure.
func makeOneOfEach(on *rdmatest.Device) (err error) {
	defer func() { err, _ = recover().(error) }()
	device := must.Value(uverbs.Open(""))
	defer func() { must.Succeed(device.Close()) }()
	pd, cq := must.Value(device.AllocPD()), must.Value(device.CreateCQ(uverbs.CQConfig{}))
	qp := must.Value(pd.CreateQP(uverbs.QPConfig{Type: uverbs.UD, SendCQ: cq, SRQ: must.Value(pd.CreateSRQ(uverbs.SRQConfig{}))}))
	path := must.Value(qp.PathTo(must.Value(qp.Init(&uverbs.InitConfig{Peer: on.Addr}))))
	for _, object := range []io.Closer{must.Value(pd.CreateAH(path)), must.Value(pd.AllocMW()), must.Value(pd.Register(make([]byte, 1), 0))} {
		must.Succeed(object.Close())
	}
	return nil
}

func TestAFailureAtEachSystemCallLeaksNothing(t *testing.T) {
	kernel, on := simtest.Use(t, nil)
	for n, fired := 1, true; fired; n++ {
		left := n
		kernel.OnSyscall(func(call sim.Syscall) error {
			if call.Destroys() {
				return nil
			}
			if left--; left == 0 {
				return syscall.ENOSPC
			}
			return nil
		})
		err := makeOneOfEach(on)
		if fired = left <= 0; err != nil && (!fired || !errors.Is(err, syscall.ENOSPC)) || !fired && n < 20 {
			t.Errorf("with system call %d failing: %v", n, err)
		}
		if usage := kernel.Usage(); usage != (sim.Usage{}) || kernel.Ledger().Pinned() != 0 {
			t.Fatalf("with system call %d failing, these are left: %v", n, usage)
		}
	}
}

func TestRegionStaysPinnedWhileTheKernelKeepsIt(t *testing.T) {
	kernel, r := simulate(t, nil)
	e := r.newEnd(uverbs.QPConfig{})
	pinned := kernel.Ledger().Pinned()
	// EIO is the firmware's fault, on a card that lives on.
	for _, errno := range []syscall.Errno{syscall.EAGAIN, syscall.EIO} {
		kernel.FailSyscall(sim.DestroyMR, 1, errno)
		r.refused(e.mr.Close(), errno)
		r.equal("pinned bytes", kernel.Ledger().Pinned(), pinned)
	}
	r.ok(e.mr.Close())
	r.equal("exposed", kernel.Exposed(e.memory), false)
}

func TestDeviceClosesWhateverTheKernelRefuses(t *testing.T) {
	for _, call := range []sim.Syscall{sim.DestroyQP, sim.DestroyCQ, sim.DestroyMR, sim.DestroyPD} {
		t.Run(string(call), func(t *testing.T) {
			kernel, r := simulate(t, nil)
			z := r.newZoo()
			kernel.FailSyscall(call, 1, syscall.EAGAIN)
			r.refused(r.device.Close(), syscall.EAGAIN)
			r.equal("exposed", kernel.Exposed(z.memory), false)
			z.closeTwice()
		})
	}
}
