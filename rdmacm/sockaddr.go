package rdmacm

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
)

// sockaddr is Linux's struct sockaddr_in6, or a struct sockaddr_in in its place.
type sockaddr = [28]byte

const (
	familyIPv4 = 2
	familyIPv6 = 10

	portOffset  = 2
	ipv4Offset  = 4
	ipv6Offset  = 8
	scopeOffset = 24
)

// toSockaddr leaves the result zero if address has no IP address.
func toSockaddr(address netip.AddrPort) (raw sockaddr, err error) {
	ip := address.Addr()
	binary.BigEndian.PutUint16(raw[portOffset:], address.Port())
	switch {
	case ip.Is4():
		binary.NativeEndian.PutUint16(raw[:], familyIPv4)
		copy(raw[ipv4Offset:], ip.AsSlice())
	case ip.Is6():
		var scope uint32
		scope, err = scopeOf(ip)
		binary.NativeEndian.PutUint16(raw[:], familyIPv6)
		copy(raw[ipv6Offset:], ip.AsSlice())
		binary.NativeEndian.PutUint32(raw[scopeOffset:], scope)
	}
	return raw, err
}

func scopeOf(ip netip.Addr) (uint32, error) {
	if ip.Zone() == "" {
		if ip.IsLinkLocalUnicast() {
			return 0, fmt.Errorf("a link-local address needs its interface, as in %s%%eth0", ip)
		}
		return 0, nil
	}
	if index, err := strconv.ParseUint(ip.Zone(), 10, 32); err == nil {
		return uint32(index), nil
	}
	link, err := net.InterfaceByName(ip.Zone())
	if err != nil {
		return 0, fmt.Errorf("interface %q: %w", ip.Zone(), err)
	}
	return uint32(link.Index), nil
}

func fromSockaddr(raw sockaddr) netip.AddrPort {
	var ip netip.Addr
	switch binary.NativeEndian.Uint16(raw[:]) {
	case familyIPv4:
		ip = netip.AddrFrom4([4]byte(raw[ipv4Offset:]))
	case familyIPv6:
		ip = netip.AddrFrom16([16]byte(raw[ipv6Offset:]))
		if scope := binary.NativeEndian.Uint32(raw[scopeOffset:]); scope != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.FormatUint(uint64(scope), 10))
		}
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(raw[portOffset:]))
}

// lookup returns at least one address of host.
func lookup(ctx context.Context, host string) ([]netip.Addr, error) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{ip.Unmap()}, nil
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return nil, explain(fmt.Sprintf("cannot find host %q (%s); check the name, or give its IP address", host, dns.Err), err)
	}
	for i, ip := range ips {
		ips[i] = ip.Unmap()
	}
	return ips, err
}
