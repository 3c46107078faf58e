package sim

import (
	"net/netip"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// Addresses at which connecting goes wrong. Any outside the simulated networks has no route.
const (
	// SilentPeer is on the fabric, and never answers a connection request.
	SilentPeer = "192.0.2.254"
	// AbsentPeer is on the fabric's subnet, and has no neighbour entry.
	AbsentPeer = "192.0.2.253"
	// EthernetPeer is behind an interface that has no RDMA device.
	EthernetPeer = "198.51.100.2"
)

var (
	fabric4    = netip.MustParsePrefix("192.0.2.0/24")
	fabric6    = netip.MustParsePrefix("2001:db8::/64")
	ethernet   = netip.MustParsePrefix("198.51.100.0/24")
	silentPeer = netip.MustParseAddr(SilentPeer)
)

func hostIn(network netip.Prefix, n int) netip.Addr {
	address := network.Addr()
	for range n {
		address = address.Next()
	}
	return address
}

// holder returns the device, present or not, whose interface has an address.
func (k *Kernel) holder(address netip.Addr) *device {
	for _, d := range k.devices {
		if slices.Contains(d.addresses, address.Unmap()) {
			return d
		}
	}
	return nil
}

// Route implements [sys.Kernel].
func (k *Kernel) Route(peer netip.Addr) (sys.Route, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.syscalls.Decide(Route); err != nil {
		return sys.Route{}, err
	}
	return k.route(peer)
}

func (k *Kernel) route(peer netip.Addr) (sys.Route, error) {
	peer = peer.Unmap().WithZone("")
	if d := k.holder(peer); d != nil {
		return sys.Route{Source: peer, Interface: d.netdev(), Ifindex: int(d.ifindex())}, nil
	}
	switch {
	case peer.IsLoopback():
		return sys.Route{Source: peer, Interface: "lo"}, nil
	case ethernet.Contains(peer):
		return sys.Route{Source: hostIn(ethernet, 1), Interface: "eth0"}, nil
	case len(k.devices) > 0 && fabric4.Contains(peer):
		return k.route(hostIn(fabric4, 1))
	case len(k.devices) > 0 && fabric6.Contains(peer):
		return k.route(hostIn(fabric6, 1))
	}
	return sys.Route{}, syscall.ENETUNREACH
}

func (k *Kernel) isLocal(address netip.Addr) bool {
	return k.holder(address) != nil || address.IsLoopback() || address == hostIn(ethernet, 1)
}

// Interfaces implements [sys.Kernel].
func (k *Kernel) Interfaces() ([]sys.Interface, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.syscalls.Decide(Interfaces); err != nil {
		return nil, err
	}
	all := []sys.Interface{{Index: 1, Name: "lo", Addrs: []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()}}}
	for _, d := range k.devices {
		mac := d.mac()
		netdev := sys.Interface{Index: int(d.ifindex()), Name: d.netdev(), HardwareAddr: mac[:], Addrs: append(slices.Clone(d.addresses), d.linkLocal())}
		if d.InfiniBand {
			// Four bytes for a queue pair, and then the port's GID.
			netdev.HardwareAddr = append(make([]byte, 4), d.linkLocal().AsSlice()...)
		}
		all = append(all, netdev)
	}
	return append(all, sys.Interface{Index: len(all) + 1, Name: "eth0", Addrs: []netip.Addr{hostIn(ethernet, 1)}}), nil
}
