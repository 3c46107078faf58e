package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/verbena-rdma/verbena/internal/abi"
)

func toSockaddr(address netip.AddrPort) (abi.Sockaddr, error) {
	scope, err := scopeOf(address.Addr())
	return abi.EncodeSockaddr(address, scope), err
}

func scopeOf(ip netip.Addr) (uint32, error) {
	if ip.Zone() == "" {
		if ip.Is6() && ip.IsLinkLocalUnicast() {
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
