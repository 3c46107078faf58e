package uverbs

import (
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// routes maps each peer to the source address of its route.
type routes struct {
	sys.Kernel
	sources map[string]string
}

func (r routes) Route(peer netip.Addr) (sys.Route, error) {
	source, err := netip.ParseAddr(r.sources[peer.String()])
	if err != nil {
		return sys.Route{}, syscall.ENETUNREACH
	}
	return sys.Route{Source: source, Interface: "eth7"}, nil
}

func (routes) Interfaces() ([]sys.Interface, error) { return []sys.Interface{{Name: "eth7"}}, nil }

// The table is a card's: link-local first, and RoCE v1 before v2.
func TestGIDFollowsTheRoute(t *testing.T) {
	var table []GIDEntry
	for _, addr := range []string{"fe80::1", "10.0.0.1", "198.51.100.1", "fd00::1"} {
		for _, gidType := range []GIDType{GIDRoCEv1, GIDRoCEv2} {
			table = append(table, GIDEntry{Addr: netip.MustParseAddr(addr), Index: len(table), Type: gidType})
		}
	}
	d := &Device{kernel: routes{sources: map[string]string{
		"10.9.9.9": "10.0.0.1", "10.8.8.8": "198.51.100.1", "fd00::2": "fd00::1", "fe80::2%eth7": "fe80::1", "203.0.113.2": "203.0.113.1",
	}}}
	for peer, want := range map[string]int{"10.9.9.9": 3, "::ffff:10.9.9.9": 3, "10.8.8.8": 5, "fd00::2": 7, "fe80::2%eth7": 1, "198.51.100.1": 5} {
		if got, err := d.routedGID(table, netip.MustParseAddr(peer)); err != nil || got.Index != want {
			t.Errorf("to %s: got GID %d, error %v; want %d", peer, got.Index, err, want)
		}
	}
	if _, err := d.routedGID(table, netip.MustParseAddr("203.0.113.2")); err == nil || !strings.Contains(err.Error(), "eth7: invalid argument: 203.0.113.1") {
		t.Errorf("a route by another interface gave %v", err)
	}
	if _, err := d.routedGID(table, netip.MustParseAddr("192.0.2.2")); !errors.Is(err, syscall.ENETUNREACH) {
		t.Errorf("no route gave %v", err)
	}
}

func TestInfiniBandPathHasAGIDOnlyWhereNeeded(t *testing.T) {
	near, far := Endpoint{LID: 7, GID: netip.MustParseAddr("fe80::2")}, Endpoint{LID: 8, GID: netip.MustParseAddr("fec0::2")}
	local := localEnd{Endpoint: Endpoint{GID: netip.MustParseAddr("fe80::1")}, path: AHAttr{Port: 2, SL: 3}}
	if got, want := local.pathTo(near), (AHAttr{Port: 2, SL: 3, LID: 7}); got != want {
		t.Errorf("within the subnet: %+v", got)
	}
	if got := local.pathTo(far); got.GID != far.GID || got.LID != 8 {
		t.Errorf("to another subnet: %+v", got)
	}
	if local.needsGID = true; local.pathTo(near).GID != near.GID {
		t.Errorf("from a port that needs a GID: %+v", local.pathTo(near))
	}
}
