package uverbs

import (
	"bytes"
	"cmp"
	"net/netip"
	"strconv"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// PortAddr is an IP address of this network namespace that leads to a port.
type PortAddr struct {
	Addr netip.Addr
	// Interface has the address. It is the port's own or one above it, such as
	// a bond, a VLAN or a macvlan; on InfiniBand it is the port's IPoIB interface.
	Interface string
	// GID is the one to use with the address.
	GID GIDEntry
}

// Addrs lists the IP addresses of a port or, given 0, of every port. They are
// what package rdmacm can listen on and dial from.
func (d *Device) Addrs(port int) (addrs []PortAddr, err error) {
	err = d.do("list addresses", func() error {
		entries, err := d.queryGIDs(port)
		if err == nil {
			addrs, err = d.portAddrs(entries)
		}
		return err
	})
	return addrs, err
}

// portAddrs goes by the interfaces, since the GID table has those of every namespace.
func (d *Device) portAddrs(entries []GIDEntry) (addrs []PortAddr, err error) {
	netdevs, err := d.kernel.Interfaces()
	for _, netdev := range netdevs {
		for _, addr := range netdev.Addrs {
			if gid, found := bestGID(entries, func(e GIDEntry) bool { return e.serves(&netdev, addr) }); found {
				addrs = append(addrs, PortAddr{addr, netdev.Name, gid})
			}
		}
	}
	return addrs, err
}

func (e GIDEntry) serves(netdev *sys.Interface, addr netip.Addr) bool {
	if e.Type != GIDInfiniBand {
		return e.Ifindex == netdev.Index && e.Addr == addr
	}
	// An IPoIB hardware address ends with the port's GUID, as its GID does.
	const ipoibLength = 20
	gid := e.Addr.As16()
	return len(netdev.HardwareAddr) == ipoibLength && bytes.HasSuffix(netdev.HardwareAddr, gid[subnetPrefixBits/8:])
}

// zoneOf returns the interface that an address names, by name or by index.
func (d *Device) zoneOf(addr netip.Addr) (sys.Interface, error) {
	netdevs, err := d.kernel.Interfaces()
	for _, netdev := range netdevs {
		if netdev.Name == addr.Zone() || strconv.Itoa(netdev.Index) == addr.Zone() {
			return netdev, nil
		}
	}
	return sys.Interface{}, cmp.Or(err, invalid("%v names no interface of this host", addr))
}
