package connectx

import (
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// The address vector of a datagram's entry.
const (
	avQKey        = 0
	avDestination = 8
	avRateLevel   = 12
	avLID         = 14 // on RoCE, the UDP source port
	avMAC         = 20
	avClass       = 26
	avHopLimit    = 27
	avGIDFlow     = 28
	avGID         = 32

	addressVectorSize = 48

	avExtended      = 1 << 31
	avHasGRH        = 1 << 30
	avGIDIndexShift = 20
	flowLabelMask   = 1<<20 - 1
	// controlledQKey in a request means the queue pair's own Q_Key.
	controlledQKey = 1 << 31
	multicastQP    = mask24
	managementQP   = 1

	// DefaultPKey is the key of the one partition.
	DefaultPKey = 0xffff
)

// On RoCE a completion has the kind of its routing header where InfiniBand has the SL.
const (
	headerGRH = iota
	headerIPv6
	headerIPv4
)

func (q *QP) sendDatagram(r *request) syndrome {
	a, av := q.adapter, r.address
	route, destination := be.Uint32(av[avGIDFlow:]), be.Uint32(av[avDestination:])
	path := Path{
		GID: [16]byte(av[avGID:]), MAC: [6]byte(av[avMAC:]), LID: be.Uint16(av[avLID:]), Level: av[avRateLevel] & 0xf,
		Class: av[avClass], HopLimit: av[avHopLimit], FlowLabel: route & flowLabelMask, Global: !a.infiniBand() || route&avHasGRH != 0,
	}
	source, known := a.gid(uint8(route >> avGIDIndexShift))
	switch {
	// The kernel sets the GRH bit on RoCE, where libmlx5 calls it reserved.
	case destination&avExtended == 0 || path.Global && !known || q.strict && !a.infiniBand() && route&avHasGRH != 0:
		q.violate(MalformedEntry, "address vector % x", av)
		return localOperation
	case r.length > a.spec.MTU:
		q.violate(BadLength, "a datagram of %d bytes on a path of %d", r.length, a.spec.MTU)
		return localLength
	}
	qkey := be.Uint32(av[avQKey:])
	if qkey&controlledQKey != 0 {
		qkey = q.context.QKey
	}
	message := q.datagram(r, source, &path)
	// What nobody takes is lost, and the sender cannot know.
	offer := func(peer *QP) {
		if peer.transport.sendsDatagrams() && peer.context.State.receives() && peer.context.QKey == qkey {
			peer.deliver(q, r, &message)
		}
	}
	switch number := destination & mask24; number {
	case multicastQP:
		for _, peer := range a.fabric.ordered {
			if !a.down && !peer.adapter.down && slices.Contains(peer.groups, path.GID) {
				offer(peer)
			}
		}
	case managementQP:
		for _, peer := range a.fabric.ordered {
			if peer.transport == Management && a.reaches(peer.adapter, &path) {
				offer(peer)
			}
		}
	default:
		if peer := a.fabric.qps[number]; peer != nil && peer.transport == Datagram && a.reaches(peer.adapter, &path) {
			offer(peer)
		}
	}
	return succeeded
}

// datagram puts the routing header before a request's data.
func (q *QP) datagram(r *request, source GID, path *Path) arrival {
	scratch := &q.adapter.fabric.scratch
	scratch.datagram = append(append(scratch.datagram[:0], scratch.header[:]), r.local...)
	message := arrival{
		pieces: scratch.datagram, length: grhSize + r.length, source: q.num, sourceLID: q.adapter.spec.LID, partitionKey: DefaultPKey,
	}
	if q.transport == Management {
		message.source = managementQP
	}
	level := path.Level
	if clear(scratch.header[:]); path.Global {
		message.source |= sourceHasGRH
		if kind := writeRouteHeader(&scratch.header, source, path, r.length); !q.adapter.infiniBand() {
			level = kind
		}
	}
	message.source |= uint32(level) << sourceLevelShift
	return message
}

const (
	grhSize = 40

	ipv4HeaderSize = 20
	udpHeaderSize  = 8
	// transportOverhead is the base and datagram headers and the checksum.
	transportOverhead = 12 + 8 + 4

	protocolUDP       = 17
	protocolTransport = 0x1b
)

// writeRouteHeader fills the 40 bytes that lead a received datagram: a GRH, an
// IPv6 header, or an IPv4 header in the last 20.
func writeRouteHeader(header *[grhSize]byte, source GID, path *Path, payload int) (kind uint8) {
	length, protocol := transportOverhead+extent.RoundUp(payload, 4), byte(protocolTransport)
	if kind = headerGRH; source.RoCEv2 {
		length, protocol, kind = length+udpHeaderSize, protocolUDP, headerIPv6
	}
	if !source.RoCEv2 || !netip.AddrFrom16(path.GID).Is4In6() {
		h := be.AppendUint32(header[:0], 6<<28|uint32(path.Class)<<20|path.FlowLabel)
		h = append(be.AppendUint16(h, uint16(length)), protocol, path.HopLimit)
		copy(header[len(h)+copy(header[len(h):], source.Address[:]):], path.GID[:])
		return kind
	}
	const versionAndLength, dontFragment, checksumOffset = 0x45, 0x40, 10
	from, to := source.Address[12:], path.GID[12:]
	h := be.AppendUint16(append(header[:grhSize-ipv4HeaderSize], versionAndLength, path.Class), uint16(length+ipv4HeaderSize))
	h = append(append(append(h, 0, 0, dontFragment, 0, path.HopLimit, protocol, 0, 0), from...), to...)
	ip := h[grhSize-ipv4HeaderSize:]
	var sum uint32
	for i := 0; i < ipv4HeaderSize; i += 2 {
		sum += uint32(be.Uint16(ip[i:]))
	}
	sum = sum&0xffff + sum>>16
	be.PutUint16(ip[checksumOffset:], ^uint16(sum+sum>>16))
	return headerIPv4
}
