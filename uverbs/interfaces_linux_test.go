package uverbs_test

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// A port's VLANs share its link-local address, and may share any other.
func TestTheGIDIsThatOfThePeersInterface(t *testing.T) {
	r := newRig(t, rdmatest.MLX5(t))
	const own = "203.0.113.1"
	vlans := []string{"vlan7", "vlan8"}
	for i, name := range vlans {
		stage.Interface(t, name, "link", r.on.Netdev, "type", "vlan", "id", strconv.Itoa(7+i))
		stage.IP(t, "address", "add", own+"/32", "dev", name)
		stage.IP(t, "route", "add", fmt.Sprintf("198.18.%d.0/24", i), "dev", name)
	}
	for i, name := range vlans {
		index := must.Value(net.InterfaceByName(name)).Index
		addrs := r.awaitAddrs(name, 2)
		for peer, source := range map[string]netip.Addr{
			fmt.Sprintf("198.18.%d.9", i): netip.MustParseAddr(own), "fe80::9%" + name: addrs[1].Addr, fmt.Sprint("fe80::9%", index): addrs[1].Addr,
		} {
			gid := must.Value(r.device.GIDFor(netip.MustParseAddr(peer)))
			r.equal("to "+peer, gid, uverbs.GIDEntry{Addr: source, Port: 1, Index: gid.Index, Type: uverbs.GIDRoCEv2, Ifindex: index})
		}
	}
	r.refused(errorOf(r.device.GIDFor(netip.MustParseAddr("fe80::9%nonesuch"))), uverbs.ErrInvalidArgument, "nonesuch")
}

// awaitAddrs returns those of an interface, IPv4 first, once it has so many.
func (r *rig) awaitAddrs(netdev string, count int) []uverbs.PortAddr {
	for {
		if addrs := slices.DeleteFunc(must.Value(r.device.Addrs(1)), func(a uverbs.PortAddr) bool { return a.Interface != netdev }); len(addrs) >= count {
			return addrs
		}
		r.event(uverbs.EventGIDChanged)
	}
}
