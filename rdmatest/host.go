package rdmatest

import (
	"errors"
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/uverbs"
)

// hostDevice finds the chosen device, or the first that tests can use.
func hostDevice(choice string) (*Device, error) {
	if choice != anyHostDevice {
		return describe(choice)
	}
	devices, err := uverbs.Devices()
	reasons := []error{errors.New("no device can be used; `rpcping doctor` tells more"), err}
	for _, info := range devices {
		device, err := describe(info.Name)
		if err == nil {
			return device, nil
		}
		reasons = append(reasons, err)
	}
	return nil, errors.Join(reasons...)
}

// describe takes the first IPv4 address of an active port. Its interface may be
// a bond, a VLAN or IPoIB, none of which the port itself names.
func describe(name string) (*Device, error) {
	device, err := uverbs.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = device.Close() }()
	addrs, err := device.Addrs(0)
	if err != nil {
		return nil, err
	}
	for _, a := range addrs {
		if port, err := device.Port(a.GID.Port); err != nil || port.State != rdmanl.PortActive || !a.Addr.Is4() {
			continue
		}
		found := &Device{Name: device.Name(), Netdev: a.Interface, Addr: a.Addr}
		if i := slices.IndexFunc(addrs, func(other uverbs.PortAddr) bool {
			return other.Interface == a.Interface && other.Addr.Is6() && other.Addr.IsGlobalUnicast()
		}); i >= 0 {
			found.Addr6 = addrs[i].Addr
		}
		return found, nil
	}
	return nil, fmt.Errorf("%s has no active port with an IPv4 address; `rpcping doctor` tells why", device.Name())
}
