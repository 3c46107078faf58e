package sim

import (
	"net/netip"
	"slices"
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
)

func (k *Kernel) sendDatagram(q *qp, r *request) syndrome {
	av := r.address
	route, destination := be.Uint32(av[avGIDFlow:]), be.Uint32(av[avDestination:])
	global := !q.dev.InfiniBand || route&avHasGRH != 0
	source, known := q.dev.gid(int(route >> avGIDIndexShift & 0xff))
	switch {
	case destination&avExtended == 0 || !q.dev.InfiniBand && route&avHasGRH != 0 || global && !known:
		k.violate(MalformedEntry, q.num, "address vector % x", av)
		return localOperation
	case r.length > q.dev.mtuBytes():
		k.violate(BadLength, q.num, "a datagram of %d bytes on a path of %d", r.length, q.dev.mtuBytes())
		return localLength
	}

	gid := netip.AddrFrom16([16]byte(av[avGID:]))
	qkey := be.Uint32(av[avQKey:])
	if qkey&controlledQKey != 0 {
		qkey = q.attr.Qkey
	}

	message := arrival{length: grhSize + r.length, source: q.num}
	level := uint32(av[avRateLevel] & 0xf)
	if q.dev.InfiniBand {
		message.sourceLID = q.dev.lid()
	} else {
		level >>= 1
	}
	message.source |= level << sourceLevelShift
	clear(k.header[:])
	if global {
		message.source |= sourceHasGRH
		writeRouteHeader(&k.header, source, gid, av, r.length)
	}
	k.pieces = append(append(k.pieces[:0], k.header[:]), r.local...)
	message.pieces = k.pieces

	// What nobody takes is lost, and the sender cannot know.
	offer := func(peer *qp) {
		if !q.dev.down && !peer.dev.down && peer.kind == datagram && peer.state.receives() && peer.attr.Qkey == qkey {
			k.deliver(q, peer, r, &message)
		}
	}
	if destination&mask24 == multicastQP {
		for _, peer := range k.ordered {
			if slices.Contains(peer.groups, gid) {
				offer(peer)
			}
		}
	} else if peer := k.qps[destination&mask24]; peer != nil && peer.dev == k.deviceAt(q.dev, gid, be.Uint16(av[avLID:])) &&
		(q.dev.InfiniBand || [6]byte(av[avMAC:]) == peer.dev.mac()) {
		offer(peer)
	}
	return succeeded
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
func writeRouteHeader(header *[grhSize]byte, source gid, destination netip.Addr, av []byte, payload int) {
	length, protocol := transportOverhead+roundUp(payload, 4), byte(protocolTransport)
	if source.routable() {
		length, protocol = length+udpHeaderSize, protocolUDP
	}
	if !source.routable() || !destination.Is4In6() {
		h := be.AppendUint32(header[:0], 6<<28|uint32(av[avClass])<<20|be.Uint32(av[avGIDFlow:])&flowLabelMask)
		from, to := source.address.As16(), destination.As16()
		h = append(be.AppendUint16(h, uint16(length)), protocol, av[avHopLimit])
		copy(header[len(h)+copy(header[len(h):], from[:]):], to[:])
		return
	}
	const versionAndLength, dontFragment, checksumOffset = 0x45, 0x40, 10
	from, to := source.address.As4(), destination.As4()
	h := be.AppendUint16(append(header[:grhSize-ipv4HeaderSize], versionAndLength, av[avClass]), uint16(length+ipv4HeaderSize))
	h = append(append(append(h, 0, 0, dontFragment, 0, av[avHopLimit], protocol, 0, 0), from[:]...), to[:]...)
	ip := h[grhSize-ipv4HeaderSize:]
	var sum uint32
	for i := 0; i < ipv4HeaderSize; i += 2 {
		sum += uint32(be.Uint16(ip[i:]))
	}
	sum = sum&0xffff + sum>>16
	be.PutUint16(ip[checksumOffset:], ^uint16(sum+sum>>16))
}
