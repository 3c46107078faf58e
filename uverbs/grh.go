package uverbs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
)

// GRHSize is the room that a routing header takes at the start of each receive
// on a UD queue pair. A completion's Len includes it.
const GRHSize = 40

// The header has IPv6's form. RoCE v2 over IPv4 puts an IPv4 header in the
// second half instead, and leaves the first undefined.
const (
	grhNextHeader  = 6
	grhSource      = 8
	grhDestination = 24
	grhClassShift  = 20

	ipv4Start       = 20
	ipv4Version     = 0x45 // with a header of five words
	ipv4TOS         = 1
	ipv4Source      = 12
	ipv4Destination = 16

	protocolUDP = 17
)

// routingHeader is what a reply needs of one.
type routingHeader struct {
	source, destination netip.Addr
	trafficClass        uint8
	flowLabel           uint32
	protocol            GIDType
}

func parseGRH(grh *[GRHSize]byte, link LinkLayer) routingHeader {
	if ip := grh[ipv4Start:]; link == Ethernet && ip[0] == ipv4Version && (grh[0]>>4 != 6 || checksumHolds(ip)) {
		return routingHeader{
			source: netip.AddrFrom4([4]byte(ip[ipv4Source:])), destination: netip.AddrFrom4([4]byte(ip[ipv4Destination:])),
			trafficClass: ip[ipv4TOS], protocol: GIDRoCEv2,
		}
	}
	protocol := GIDInfiniBand
	if link == Ethernet {
		if protocol = GIDRoCEv1; grh[grhNextHeader] == protocolUDP {
			protocol = GIDRoCEv2
		}
	}
	first := binary.BigEndian.Uint32(grh[:])
	return routingHeader{
		source: gidAddr([16]byte(grh[grhSource:])), destination: gidAddr([16]byte(grh[grhDestination:])),
		trafficClass: uint8(first >> grhClassShift), flowLabel: first & maxFlowLabel, protocol: protocol,
	}
}

// checksumHolds tells an IPv4 header from IPv6 addresses that begin like one.
func checksumHolds(header []byte) bool {
	var sum uint32
	for word := range slices.Chunk(header, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	return sum%0xffff == 0
}

// ReplyPath returns the path back to the sender of a datagram, given the port
// that it came in by (zero for the first), its completion, and its buffer.
func (d *Device) ReplyPath(port int, c *Completion, received []byte) (AHAttr, error) {
	path := AHAttr{Port: cmp.Or(port, 1)}
	err := d.do("find the path of a reply", func() error { return d.replyPath(&path, c, received) })
	return path, err
}

func (d *Device) replyPath(path *AHAttr, c *Completion, received []byte) error {
	if c.Status != Success || c.Op != OpRecv || len(received) < GRHSize {
		return invalid("it takes a successful receive of a datagram, and the first %d bytes of its buffer", GRHSize)
	}
	port, err := d.knownPort(path.Port, forever)
	if err != nil {
		return err
	}
	if port.LinkLayer == InfiniBand {
		path.LID, path.SL, path.PathBits = c.SourceLID, c.SL, c.PathBits
	}
	if c.Flags&WithGRH == 0 {
		return nil
	}
	entries, err := d.queryGIDs(path.Port)
	if err != nil {
		return err
	}
	header := parseGRH((*[GRHSize]byte)(received), port.LinkLayer)
	// The sender may speak only the version of RoCE that it used.
	local, found := bestGID(entries, func(e GIDEntry) bool { return e.Addr == header.destination && e.Type == header.protocol })
	if !found {
		return invalid("the datagram went to %v, which is no %v address of port %d", header.destination, header.protocol, path.Port)
	}
	path.GID, path.GIDIndex, path.TrafficClass, path.FlowLabel = header.source, local.Index, header.trafficClass, header.flowLabel
	return nil
}

// explainPath adds the cure to the kernel's failure to resolve a RoCE path.
func explainPath(path AHAttr, err error) error {
	if errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH) {
		return fmt.Errorf("%w: %v cannot be reached from GID %d; check the route, and that the peer answers a ping", err, path.GID, path.GIDIndex)
	}
	return err
}
