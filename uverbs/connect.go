package uverbs

import (
	"cmp"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/rdmanl"
)

const (
	defaultTimeout = 16 // 268 ms
	// A peer with no receive posted fails a send after six waits of 246 ms, which outlast
	// a pause of a second. An endless count would hide the fault, and has locked up rxe.
	defaultRNRTimer   = 29
	defaultRNRRetries = 6
	defaultReadDepth  = 16
)

// Endpoint is what a peer must know to reach a queue pair. Send it over any
// channel: package encoding/json can carry it.
type Endpoint struct {
	QPNum uint32
	// PSN is the number of the first packet that this end sends.
	PSN uint32
	GID netip.Addr
	// LID is zero on RoCE.
	LID uint16
	// MTU is in bytes. A connection takes the lesser of both ends'.
	MTU int
	// Reads is the most reads and atomics that this end serves at once.
	Reads int
	// QKey is what datagrams to a UD queue pair must carry.
	QKey uint32
}

// InitConfig describes this end of a connection that is made by hand.
type InitConfig struct {
	// Peer is the peer's IP address. On RoCE the route to it picks the port and
	// GID; one of Peer and Source is needed, unless the device has one address.
	Peer netip.Addr
	// Source picks the GID that has this address, whatever the route. On
	// InfiniBand it may be an address of the port's IPoIB interface.
	Source netip.Addr
	// Port limits the choice to one port. On InfiniBand the default is the
	// first that is active.
	Port int
	// Access is what the peer may do: RemoteRead, RemoteWrite, RemoteAtomic.
	Access Access
	// QKey is what datagrams to a UD queue pair must carry.
	QKey uint32
	// MTU lowers the port's.
	MTU int
	// TrafficClass and SL put packets in a lossless or preferred class.
	TrafficClass, SL uint8
	// PKeyIndex picks an InfiniBand partition.
	PKeyIndex int
}

// localEnd is what Init chose.
type localEnd struct {
	Endpoint
	path     AHAttr // without the peer's addresses
	needsGID bool
}

// Init prepares a new queue pair without a connection manager, and returns the
// Endpoint to give to the peer. Then post receives, and call Connect with the
// peer's. A UD queue pair needs no Connect: it is ready when Init returns.
func (qp *QP) Init(config *InitConfig) (Endpoint, error) {
	const op = "initialize queue pair"
	c := *cmp.Or(config, &InitConfig{})
	var local *localEnd
	err := qp.do(op, func() (err error) {
		if qp.state != StateReset {
			return fmt.Errorf("%w: it is in %v; move it to RESET to start again", ErrWrongState, qp.state)
		}
		if local, err = qp.chooseEnd(&c); err != nil {
			return err
		}
		attr := QPAttr{Port: local.path.Port, PKeyIndex: c.PKeyIndex, Access: c.Access, QKey: c.QKey, SendPSN: local.PSN}
		last := StateInit
		if qp.config.Type == UD {
			last = StateRTS
		}
		if err = qp.advance(attr, last); err == nil {
			qp.local = local
		}
		return err
	})
	if err != nil {
		return Endpoint{}, err
	}
	return local.Endpoint, nil
}

// advance takes each step up to a state, with the attributes that it needs.
func (qp *QP) advance(attr QPAttr, last QPState) error {
	for qp.state < last {
		attr.State = qp.state + 1
		if err := qp.modify(attr, AttrState|transitions[move{qp.state, attr.State}].required[qp.config.Type]); err != nil {
			return err
		}
	}
	return nil
}

func (qp *QP) chooseEnd(c *InitConfig) (*localEnd, error) {
	d := qp.device
	gid, err := d.chooseGID(c)
	if err != nil {
		return nil, err
	}
	port, err := d.queryPort(gid.Port)
	if err != nil {
		return nil, err
	}
	if port.State != rdmanl.PortActive {
		return nil, fmt.Errorf("port %d is %v; check its link and, on InfiniBand, the subnet manager", gid.Port, port.State)
	}
	mtu := min(cmp.Or(c.MTU, mostMTU), port.ActiveMTU)
	if err := qp.checkValues(&QPAttr{PathMTU: mtu}, AttrPathMTU); err != nil {
		return nil, err
	}
	return &localEnd{
		Endpoint: Endpoint{
			QPNum: qp.num, PSN: rand.Uint32N(max24Bits + 1), GID: gid.Addr, LID: port.LID, MTU: mtu,
			Reads: readDepth(defaultReadDepth, d.attr.MaxQPReadAtomic), QKey: c.QKey,
		},
		path:     AHAttr{Port: gid.Port, GIDIndex: gid.Index, TrafficClass: c.TrafficClass, SL: c.SL},
		needsGID: port.NeedsGID,
	}, nil
}

// readDepth rounds down to a power of two, since devices round up.
func readDepth(wanted, most int) int {
	return 1 << bits.Len(uint(max(min(wanted, most), 0))) >> 1
}

// chooseGID never guesses among a RoCE device's addresses: a wrong one connects,
// and then every send times out.
func (d *Device) chooseGID(c *InitConfig) (GIDEntry, error) {
	entries, err := d.queryGIDs(c.Port)
	switch {
	case err != nil:
		return GIDEntry{}, err
	case len(entries) == 0:
		return GIDEntry{}, invalid("the device has no GID; give its network interface an IP address")
	case c.Source.IsValid():
		return d.findGID(entries, c.Source, 0)
	case entries[0].Type == GIDInfiniBand:
		active := slices.IndexFunc(entries, func(entry GIDEntry) bool {
			port, err := d.queryPort(entry.Port)
			return err == nil && port.State == rdmanl.PortActive
		})
		return entries[max(active, 0)], nil
	case c.Peer.IsValid():
		return d.routedGID(entries, c.Peer)
	case len(addresses(entries)) == 1:
		return d.findGID(entries, entries[0].Addr, 0)
	}
	return GIDEntry{}, invalid("set Peer or Source, to choose among the device's addresses %v", addresses(entries))
}

// subnetPrefixBits is the part of an InfiniBand GID that names its subnet.
const subnetPrefixBits = 64

func (l *localEnd) pathTo(peer Endpoint) AHAttr {
	if !l.needsGID && netip.PrefixFrom(l.GID, subnetPrefixBits).Contains(peer.GID) {
		return AHAttr{Port: l.path.Port, SL: l.path.SL, LID: peer.LID}
	}
	path := l.path
	path.LID, path.GID = peer.LID, peer.GID
	return path
}

var errNoInit = fmt.Errorf("%w: call Init first", ErrWrongState)

// PathTo returns the path from the end that Init chose to a peer's, for CreateAH.
func (qp *QP) PathTo(peer Endpoint) (path AHAttr, err error) {
	err = qp.do("find the path to a peer", func() error {
		if qp.local == nil {
			return errNoInit
		}
		path = qp.local.pathTo(peer)
		return nil
	})
	return path, err
}

// Connect takes an RC or UC queue pair from Init to StateRTS. Send nothing
// until the peer has connected too. A send fails after about two seconds
// with no answer, or one and a half with no receive posted; for other
// timing, use Modify instead.
func (qp *QP) Connect(peer Endpoint) error {
	return qp.do("connect queue pair", func() error {
		switch {
		case qp.config.Type == UD:
			return invalid("a UD queue pair has no connection; make an address handle with PathTo and CreateAH")
		case qp.local == nil:
			return errNoInit
		case qp.state != StateInit:
			return fmt.Errorf("%w: it is in %v, and connects only once after Init", ErrWrongState, qp.state)
		case peer.QPNum == 0:
			return invalid("the peer's Endpoint has no QPNum")
		}
		return qp.advance(QPAttr{
			Path: qp.local.pathTo(peer), PathMTU: min(qp.local.MTU, cmp.Or(peer.MTU, mostMTU)),
			DestQPNum: peer.QPNum, RecvPSN: peer.PSN, SendPSN: qp.local.PSN,
			ResponderResources: qp.local.Reads, InitiatorDepth: readDepth(peer.Reads, qp.device.attr.MaxQPInitReadAtomic),
			Timeout: defaultTimeout, Retries: maxRetries, MinRNRTimer: defaultRNRTimer, RNRRetries: defaultRNRRetries,
		}, StateRTS)
	})
}
