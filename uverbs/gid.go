package uverbs

import (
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

// GIDFor returns the RoCE GID from which to reach a peer: that of the source
// address which the routing table gives, with RoCE v2 preferred.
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
	// The routing table may send traffic to ourselves from another of our addresses.
	if entry, err := findGID(entries, peer); err == nil {
		return entry, nil
	}
	route, err := d.kernel.Route(peer.Unmap())
	if err != nil {
		return GIDEntry{}, fmt.Errorf("no route to %v: %w", peer, err)
	}
	entry, err := findGID(entries, route.Source)
	if err != nil {
		return GIDEntry{}, fmt.Errorf("the route to %v leaves by %s: %w", peer, route.Interface, err)
	}
	return entry, nil
}

// findGID returns the best entry that has the address.
func findGID(entries []GIDEntry, addr netip.Addr) (GIDEntry, error) {
	addr = addr.Unmap().WithZone("")
	var best GIDEntry
	for _, entry := range entries {
		if entry.Addr == addr && (!best.Addr.IsValid() || entry.Type > best.Type) {
			best = entry
		}
	}
	if !best.Addr.IsValid() {
		return best, invalid("%v is not an address of this device, which has %v", addr, addresses(entries))
	}
	return best, nil
}

func addresses(entries []GIDEntry) (addrs []netip.Addr) {
	for _, entry := range entries {
		if !slices.Contains(addrs, entry.Addr) {
			addrs = append(addrs, entry.Addr)
		}
	}
	return addrs
}
