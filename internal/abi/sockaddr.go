package abi

import (
	"encoding/binary"
	"net/netip"
	"strconv"
)

// Sockaddr is Linux's struct sockaddr_in6, or a struct sockaddr_in in its place.
type Sockaddr = [28]byte

const (
	familyIPv4 = 2
	familyIPv6 = 10

	portOffset  = 2
	ipv4Offset  = 4
	ipv6Offset  = 8
	scopeOffset = 24
)

// EncodeSockaddr takes an IPv6 address's zone as the index of its interface. It
// leaves the family zero if address has no IP address.
func EncodeSockaddr(address netip.AddrPort, scope uint32) (raw Sockaddr) {
	binary.BigEndian.PutUint16(raw[portOffset:], address.Port())
	switch ip := address.Addr(); {
	case ip.Is4():
		binary.NativeEndian.PutUint16(raw[:], familyIPv4)
		copy(raw[ipv4Offset:], ip.AsSlice())
	case ip.Is6():
		binary.NativeEndian.PutUint16(raw[:], familyIPv6)
		copy(raw[ipv6Offset:], ip.AsSlice())
		binary.NativeEndian.PutUint32(raw[scopeOffset:], scope)
	}
	return raw
}

// DecodeSockaddr returns the zero value for a family other than IPv4 and IPv6.
func DecodeSockaddr(raw Sockaddr) netip.AddrPort {
	var ip netip.Addr
	switch binary.NativeEndian.Uint16(raw[:]) {
	case familyIPv4:
		ip = netip.AddrFrom4([4]byte(raw[ipv4Offset:]))
	case familyIPv6:
		ip = netip.AddrFrom16([16]byte(raw[ipv6Offset:]))
		if scope := binary.NativeEndian.Uint32(raw[scopeOffset:]); scope != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.FormatUint(uint64(scope), 10))
		}
	default:
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(raw[portOffset:]))
}
