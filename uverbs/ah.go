package uverbs

import (
	"cmp"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/ioctl"
)

const (
	maxSL           = 15
	noRate, maxRate = 1, 23 // the kernel's ib_rate runs from 2 to 800 Gb/s
	maxFlowLabel    = 1<<20 - 1
	defaultHopLimit = 64
)

// AHAttr is the path to a peer. [QP.PathTo] and [Device.ReplyPath] fill one in.
type AHAttr struct {
	// Port is the local port; zero means the first.
	Port int

	// LID is the peer's on InfiniBand. PathBits are the low bits of our own.
	LID      uint16
	PathBits uint8
	// SL is the service level. Rate is the kernel's ib_rate; zero is the port's.
	SL, Rate uint8

	// GID is the peer's; on RoCE v2, its IP address. Within an InfiniBand
	// subnet it may be left zero, and the fields below are then ignored.
	GID netip.Addr
	// GIDIndex picks our own GID: see [Device.GIDFor].
	GIDIndex int
	// HopLimit is the time to live; zero means 64.
	HopLimit uint8
	// TrafficClass is the IP header's TOS byte on RoCE v2.
	TrafficClass uint8
	FlowLabel    uint32
}

// encodePath checks a path against its port, and puts it in the kernel's form.
func (d *Device) encodePath(a AHAttr, maxAge time.Duration) (abi.IbUverbsQpDest, PortAttr, error) {
	a.Port = cmp.Or(a.Port, 1)
	port, err := d.knownPort(a.Port, maxAge)
	if err != nil {
		return abi.IbUverbsQpDest{}, port, err
	}
	dest := abi.IbUverbsQpDest{PortNum: uint8(a.Port), Dlid: a.LID, SrcPathBits: a.PathBits, Sl: a.SL, StaticRate: a.Rate}
	if a.GID.IsValid() {
		dest.IsGlobal, dest.Dgid, dest.SgidIndex = 1, a.GID.As16(), uint8(a.GIDIndex)
		dest.HopLimit, dest.TrafficClass, dest.FlowLabel = cmp.Or(a.HopLimit, defaultHopLimit), a.TrafficClass, a.FlowLabel
	} else if port.NeedsGID {
		return dest, port, invalid("a path from port %d, which is on %v, needs the peer's GID", a.Port, port.LinkLayer)
	}
	if a.Rate == noRate {
		return dest, port, invalid("there is no Rate %d; zero is the port's own", a.Rate)
	}
	return dest, port, checkRanges(
		limit{"Rate", int(a.Rate), 0, maxRate},
		limit{"SL", int(a.SL), 0, maxSL},
		limit{"GIDIndex", a.GIDIndex, 0, min(port.GIDTableLen-1, math.MaxUint8)},
		limit{"FlowLabel", int(a.FlowLabel), 0, maxFlowLabel})
}

func decodePath(dest *abi.IbUverbsQpDest) AHAttr {
	a := AHAttr{Port: int(dest.PortNum), LID: dest.Dlid, PathBits: dest.SrcPathBits, SL: dest.Sl, Rate: dest.StaticRate}
	if dest.IsGlobal != 0 {
		a.GID, a.GIDIndex = gidAddr(dest.Dgid), int(dest.SgidIndex)
		a.HopLimit, a.TrafficClass, a.FlowLabel = dest.HopLimit, dest.TrafficClass, dest.FlowLabel
	}
	return a
}

// sourceGID returns the local end of a path that has a GID.
func (d *Device) sourceGID(dest *abi.IbUverbsQpDest) (GIDEntry, error) {
	entries, err := d.queryGIDs(int(dest.PortNum))
	if err != nil {
		return GIDEntry{}, err
	}
	i := slices.IndexFunc(entries, func(e GIDEntry) bool { return e.Index == int(dest.SgidIndex) })
	if i < 0 {
		return GIDEntry{}, invalid("port %d has no GID at index %d; take one from GIDFor", dest.PortNum, dest.SgidIndex)
	}
	if peer := gidAddr(dest.Dgid); entries[i].Type == GIDRoCEv2 && entries[i].Addr.Is4() != peer.Is4() {
		return GIDEntry{}, invalid("GID %d is %v, which cannot reach %v; take one from GIDFor", dest.SgidIndex, entries[i].Addr, peer)
	}
	return entries[i], nil
}

// AH is an address handle: a path that datagrams can take. It is safe for
// concurrent use.
type AH struct {
	object
	path provider.AH
}

// CreateAH makes an address handle. On RoCE it waits for the peer's MAC address.
func (pd *PD) CreateAH(attr AHAttr) (*AH, error) {
	ah := new(AH)
	ah.object = pd.child(kindAH, ah)
	if err := ah.create("create address handle", func() error { return ah.build(pd, attr) }); err != nil {
		return nil, err
	}
	return ah, nil
}

func (ah *AH) build(pd *PD, attr AHAttr) error {
	d := ah.device
	p, port, err := d.encodePath(attr, recently)
	if err != nil {
		return err
	}
	var source GIDEntry
	if p.IsGlobal != 0 {
		if source, err = d.sourceGID(&p); err != nil {
			return err
		}
	}
	request := abi.IbUverbsCreateAh{UserHandle: ah.id, PdHandle: pd.handle, Attr: abi.IbUverbsAhAttr{
		Grh:  abi.IbUverbsGlobalRoute{Dgid: p.Dgid, FlowLabel: p.FlowLabel, SgidIndex: p.SgidIndex, HopLimit: p.HopLimit, TrafficClass: p.TrafficClass},
		Dlid: p.Dlid, Sl: p.Sl, SrcPathBits: p.SrcPathBits, StaticRate: p.StaticRate, IsGlobal: p.IsGlobal, PortNum: p.PortNum,
	}}
	ah.path, err = d.provider.CreateAH(provider.AHSpec{
		Ethernet: port.LinkLayer == Ethernet, RoCEv2: source.Type == GIDRoCEv2, MTU: port.ActiveMTU,
		Port: p.PortNum, DLID: p.Dlid, SL: p.Sl, PathBits: p.SrcPathBits, StaticRate: p.StaticRate,
		Global: p.IsGlobal != 0, DGID: p.Dgid, FlowLabel: p.FlowLabel, SGIDIndex: p.SgidIndex, HopLimit: p.HopLimit, TrafficClass: p.TrafficClass,
	}, func(in, out []byte) error {
		return ah.created(d.channel.Invoke(abi.IB_USER_VERBS_CMD_CREATE_AH,
			ioctl.Payload{In: abi.Bytes(&request), Out: abi.Bytes(&ah.handle)}, ioctl.Payload{In: in, Out: out}))
	})
	return explainPath(attr, err)
}

func (ah *AH) setGates(reason error) { setGate(ah.path.Gate(), reason) }

// Destination returns what a SendWR's To needs to reach one queue pair at the
// end of the path. It can be used for any number of sends.
func (ah *AH) Destination(qpNum, qkey uint32) *Destination {
	return &Destination{QPNum: qpNum, QKey: qkey, Path: ah.path}
}

// Close destroys the handle. Let the sends that use it complete first.
func (ah *AH) Close() error { return ah.close() }
