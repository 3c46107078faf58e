package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/ioctl"
)

// GIDType is the protocol that a GID is used with.
type GIDType uint8

// The protocols. Only RoCE v2 crosses IP routers.
const (
	GIDInfiniBand GIDType = abi.IB_UVERBS_GID_TYPE_IB
	GIDRoCEv1     GIDType = abi.IB_UVERBS_GID_TYPE_ROCE_V1
	GIDRoCEv2     GIDType = abi.IB_UVERBS_GID_TYPE_ROCE_V2
)

func (t GIDType) String() string {
	return nameOf([]string{"InfiniBand", "RoCE v1", "RoCE v2"}, "GID type", t)
}

// GIDEntry is one of a port's own addresses.
type GIDEntry struct {
	// Addr is the GID. One that stands for an IPv4 address is that address.
	Addr        netip.Addr
	Port, Index int
	Type        GIDType
	// Ifindex is the network interface of a RoCE GID.
	Ifindex int
}

// GIDs lists the addresses of a port or, given 0, of every port.
func (d *Device) GIDs(port int) (entries []GIDEntry, err error) {
	err = d.do("list GIDs", func() error {
		entries, err = d.queryGIDs(port)
		return err
	})
	return entries, err
}

func (d *Device) queryGIDs(port int) ([]GIDEntry, error) {
	if port != 0 {
		if err := checkRanges(d.portLimit(port)); err != nil {
			return nil, err
		}
	}
	// The kernel answers EINVAL if the table does not fit.
	table, err := d.queryGIDTable(usualGIDs)
	if errors.Is(err, syscall.EINVAL) {
		table, err = d.queryGIDTable(ioctl.MaxBuffer / gidEntrySize)
	}
	if err != nil {
		return nil, err
	}
	var entries []GIDEntry
	for _, e := range table {
		if port == 0 || int(e.PortNum) == port {
			entries = append(entries, GIDEntry{
				Addr: gidAddr([16]byte(abi.Bytes(&e.Gid))), Port: int(e.PortNum), Index: int(e.GidIndex),
				Type: GIDType(e.GidType), Ifindex: int(e.NetdevIfindex),
			})
		}
	}
	return entries, nil
}

const (
	usualGIDs    = 32
	gidEntrySize = int(unsafe.Sizeof(abi.IbUverbsGidEntry{}))
)

func (d *Device) queryGIDTable(room int) ([]abi.IbUverbsGidEntry, error) {
	table := make([]abi.IbUverbsGidEntry, room)
	var count uint64
	err := d.channel.Call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE,
		ioctl.Const(abi.UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, uint64(gidEntrySize)),
		ioctl.Out(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, unsafe.Slice((*byte)(unsafe.Pointer(&table[0])), room*gidEntrySize)),
		ioctl.Out(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, abi.Bytes(&count)))
	return table[:count], err
}

func gidAddr(gid [16]byte) netip.Addr { return netip.AddrFrom16(gid).Unmap() }

// GIDFor returns the GID from which to reach a peer: that of the source address
// and the interface which the routing table gives, with RoCE v2 preferred. A
// link-local peer needs its zone.
func (d *Device) GIDFor(peer netip.Addr) (entry GIDEntry, err error) {
	err = d.do("choose a GID", func() error {
		entries, err := d.queryGIDs(0)
		if err == nil {
			entry, err = d.routedGID(entries, peer)
		}
		return err
	})
	return entry, err
}

func (d *Device) routedGID(entries []GIDEntry, peer netip.Addr) (GIDEntry, error) {
	if !peer.IsValid() {
		return GIDEntry{}, invalid("the peer has no address")
	}
	if peer.Unmap().IsLoopback() {
		return d.ownGID(entries, peer.Unmap().Is4())
	}
	// The routing table may send traffic to ourselves from another of our addresses.
	if entry, err := d.findGID(entries, peer, 0); err == nil {
		return entry, nil
	}
	if peer.Zone() != "" {
		zone, err := d.zoneOf(peer)
		if err != nil {
			return GIDEntry{}, err
		}
		peer = peer.WithZone(zone.Name)
	}
	route, err := d.kernel.Route(peer.Unmap())
	if err != nil {
		return GIDEntry{}, fmt.Errorf("no route to %v: %w", peer, err)
	}
	if route.Source.IsLinkLocalUnicast() {
		route.Source = route.Source.WithZone(route.Interface)
	}
	entry, err := d.findGID(entries, route.Source, route.Ifindex)
	if err != nil {
		return GIDEntry{}, fmt.Errorf("the route to %v leaves by %s: %w", peer, route.Interface, err)
	}
	return entry, nil
}

// ownGID is for a peer on this host that is known only by a loopback address,
// which no port has. Any address that routes will do, and both ends take the same.
func (d *Device) ownGID(entries []GIDEntry, ipv4 bool) (GIDEntry, error) {
	addrs, err := d.portAddrs(entries)
	addrs = slices.DeleteFunc(addrs, func(a PortAddr) bool { return a.Addr.IsLinkLocalUnicast() })
	if len(addrs) == 0 {
		return GIDEntry{}, cmp.Or(err, invalid("the device has no address but link-local ones; give its network interface an IP address"))
	}
	return addrs[max(slices.IndexFunc(addrs, func(a PortAddr) bool { return a.Addr.Is4() == ipv4 }), 0)].GID, nil
}

// findGID returns the best entry for one of this host's addresses. Several
// interfaces may have it, as a port's VLANs have its link-local one. The
// address's zone then decides, or else the preferred interface.
func (d *Device) findGID(entries []GIDEntry, addr netip.Addr, preferred int) (GIDEntry, error) {
	plain, zoned := addr.Unmap().WithZone(""), addr.Zone() != ""
	if zoned {
		zone, err := d.zoneOf(addr)
		if err != nil {
			return GIDEntry{}, err
		}
		preferred = zone.Index
	}
	if entry, found := bestGID(entries, func(e GIDEntry) bool { return e.Addr == plain && e.Ifindex == preferred }); found {
		return entry, nil
	}
	if entry, found := bestGID(entries, func(e GIDEntry) bool { return e.Addr == plain }); found && !zoned {
		return entry, nil
	}
	known := addresses(entries)
	if slices.ContainsFunc(entries, func(e GIDEntry) bool { return e.Type == GIDInfiniBand }) {
		overIB, err := d.portAddrs(entries)
		if err != nil {
			return GIDEntry{}, err
		}
		for _, a := range overIB {
			if known = append(known, a.Addr); a.Addr == plain && a.GID.Type == GIDInfiniBand {
				return a.GID, nil
			}
		}
	}
	return GIDEntry{}, invalid("%v is not an address of this device, which has %v", addr, known)
}

// bestGID returns the first of the chosen entries that has the newest protocol.
func bestGID(entries []GIDEntry, chosen func(GIDEntry) bool) (best GIDEntry, found bool) {
	for _, entry := range entries {
		if chosen(entry) && (!found || entry.Type > best.Type) {
			best, found = entry, true
		}
	}
	return best, found
}

func addresses(entries []GIDEntry) (addrs []netip.Addr) {
	for _, entry := range entries {
		if !slices.Contains(addrs, entry.Addr) {
			addrs = append(addrs, entry.Addr)
		}
	}
	return addrs
}
