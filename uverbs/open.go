package uverbs

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/ioctl"
	"github.com/verbena-rdma/verbena/rdmanl"
)

const addSoftRoCE = "without an adapter, add Soft-RoCE: sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev INTERFACE"

// Open opens the named device. With an empty name it opens the first usable
// one, preferring those that have an active port with an address.
func Open(name string) (*Device, error) {
	name = strings.TrimSpace(name)
	device, err := open(sys.Current(), name)
	if err != nil {
		return nil, &OpError{Op: strings.TrimSpace("open RDMA device " + name), Err: err}
	}
	return device, nil
}

var errNoneListed = fmt.Errorf("%w in this network namespace; %s", ErrNoDevice, addSoftRoCE)

func open(kernel sys.Kernel, name string) (device *Device, err error) {
	err = withCandidates(func(candidates []candidate) error {
		device, err = openAmong(kernel, candidates, name)
		return err
	})
	switch {
	case errors.Is(err, sys.ErrNeedsLinux):
		return nil, fmt.Errorf("%w: %w", ErrNoDevice, sys.ErrNeedsLinux)
	case errors.Is(err, rdmanl.ErrUnavailable):
		return nil, errNoneListed
	}
	return device, err
}

func openAmong(kernel sys.Kernel, candidates []candidate, name string) (*Device, error) {
	switch {
	case len(candidates) == 0:
		return nil, errNoneListed
	case name == "":
		return openFirst(kernel, candidates)
	}
	var names []string
	var alike []candidate
	for _, c := range candidates {
		if c.Name == name {
			return c.open(kernel)
		}
		if strings.EqualFold(c.Name, name) {
			alike = append(alike, c)
		}
		names = append(names, c.Name)
	}
	if len(alike) == 1 {
		return alike[0].open(kernel)
	}
	return nil, fmt.Errorf("%w has that name; this host has %s", ErrNoDevice, strings.Join(names, ", "))
}

// openFirst opens the first of the fittest devices.
func openFirst(kernel sys.Kernel, candidates []candidate) (best *Device, err error) {
	reasons, bestFitness := fmt.Errorf("%w is usable", ErrNoDevice), noGID
	for _, c := range candidates {
		device, err := c.open(kernel)
		if err != nil {
			reasons = fmt.Errorf("%w; %s: %w", reasons, c.Name, err)
			continue
		}
		if f := c.fitness(device); best == nil || f > bestFitness {
			best, bestFitness, device = device, f, best
		}
		if device != nil {
			_ = device.Close() // nothing was made on it
		}
		if bestFitness == routable {
			break
		}
	}
	if best == nil {
		return nil, reasons
	}
	return best, nil
}

// fitness is how likely a device is to carry a connection.
type fitness uint8

const (
	// noGID is a port that carries only Ethernet frames, however active: a
	// switchdev uplink, or one with RoCE turned off.
	noGID fitness = iota
	portsDown
	linkLocal
	// routable has an address in this network namespace.
	routable
)

func (c *candidate) fitness(d *Device) fitness {
	entries, _ := d.queryGIDs(0)
	addrs, _ := d.portAddrs(entries)
	switch {
	case len(entries) == 0:
		return noGID
	case !c.hasActivePort():
		return portsDown
	case slices.ContainsFunc(addrs, func(a PortAddr) bool { return !a.Addr.IsLinkLocalUnicast() }):
		return routable
	}
	return linkLocal
}

func (c *candidate) open(kernel sys.Kernel) (*Device, error) {
	file, err := c.openFile(kernel)
	if err != nil {
		return nil, err
	}
	d := &Device{
		info: c.DeviceInfo, kernel: kernel, file: file, channel: ioctl.New(file, c.driver.ID),
		objects: map[uint64]*object{}, removed: make(chan struct{}), events: make(chan Event, eventBacklog),
	}
	if err := d.start(c.driver); err != nil {
		err = d.explain(err)
		_ = d.releaseFiles()
		return nil, err
	}
	openDevices.Store(d, nil)
	return d, nil
}

func (d *Device) start(driver *provider.Driver) error {
	var vectors, eventFD uint32
	context, err := driver.Open(provider.Device{Kernel: d.kernel, File: d.file}, func(in, out []byte) error {
		return d.channel.Call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT,
			ioctl.Out(abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, abi.Bytes(&vectors)), ioctl.DriverIn(in), ioctl.DriverOut(out))
	})
	if err != nil {
		return err
	}
	d.provider = context
	if err := d.queryAttr(int(vectors)); err != nil {
		return err
	}
	if err := d.channel.Call(abi.UVERBS_OBJECT_ASYNC_EVENT, abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC,
		ioctl.NewHandle(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, &eventFD)); err != nil {
		return err
	}
	if d.eventFile, err = d.kernel.Adopt(int(eventFD), d.info.Name+" events"); err != nil {
		return err
	}
	d.watcher.Go(d.watchEvents)
	return nil
}
