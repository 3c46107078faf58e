package uverbs

import (
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"
)

func TestParseGRH(t *testing.T) {
	const ipv4 = "45680054" + "00004000" + "4011b628" + "c0000207" + "c0000201"
	fromIPv4 := routingHeader{source: netip.MustParseAddr("192.0.2.7"), destination: netip.MustParseAddr("192.0.2.1"), trafficClass: 0x68, protocol: GIDRoCEv2}
	// Its bytes at offset 20 begin like an IPv4 header.
	const ipv6 = "668abcde00401140" + "20010db8000000000000000045000007" + "20010db8000000000000000000000001"
	fromIPv6 := routingHeader{netip.MustParseAddr("2001:db8::4500:7"), netip.MustParseAddr("2001:db8::1"), 0x68, 0xabcde, GIDRoCEv2}
	// The next header is InfiniBand's, not UDP.
	grh, fromRoCEv1, fromInfiniBand := ipv6[:12]+"1b"+ipv6[14:], fromIPv6, fromIPv6
	fromRoCEv1.protocol, fromInfiniBand.protocol = GIDRoCEv1, GIDInfiniBand
	for name, c := range map[string]struct {
		header string
		link   LinkLayer
		want   routingHeader
	}{
		"IPv4 after zeros":                  {strings.Repeat("00", 20) + ipv4, Ethernet, fromIPv4},
		"IPv4 after what is left of an old": {ipv6[:40] + ipv4, Ethernet, fromIPv4},
		"IPv6":                              {ipv6, Ethernet, fromIPv6},
		"InfiniBand":                        {grh, InfiniBand, fromInfiniBand},
		"RoCE v1":                           {grh, Ethernet, fromRoCEv1},
	} {
		header, _ := hex.DecodeString(c.header)
		if got := parseGRH((*[GRHSize]byte)(header), c.link); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func FuzzParseGRH(f *testing.F) {
	f.Add([]byte(strings.Repeat("\x45", GRHSize)))
	f.Fuzz(func(t *testing.T, data []byte) {
		var header [GRHSize]byte
		copy(header[:], data)
		if got := parseGRH(&header, Ethernet); !got.source.IsValid() || !got.destination.IsValid() || got.flowLabel > maxFlowLabel {
			t.Errorf("%x gave %+v", header, got)
		}
	})
}
