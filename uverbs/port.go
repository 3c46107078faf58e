package uverbs

import (
	"math"
	"math/bits"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/ioctl"
	"github.com/verbena-rdma/verbena/rdmanl"
)

// LinkLayer is the network under a port.
type LinkLayer uint8

// The link layers. RDMA over Ethernet is RoCE.
const (
	InfiniBand LinkLayer = iota + 1
	Ethernet
)

func (l LinkLayer) String() string {
	return nameOf([]string{InfiniBand: "InfiniBand", Ethernet: "Ethernet"}, "link layer", l)
}

// PortAttr is the present state of a port.
type PortAttr struct {
	State         rdmanl.PortState
	PhysicalState rdmanl.PhysicalState
	LinkLayer     LinkLayer
	// ActiveMTU and MaxMTU are in bytes of payload, from 256 to 4096.
	ActiveMTU, MaxMTU int
	// MaxMessage is the most bytes of one request.
	MaxMessage uint32
	// Lanes and LaneMbps multiply to the link's nominal speed.
	Lanes, LaneMbps           int
	GIDTableLen, PKeyTableLen int
	// Capabilities are the kernel's IB_UVERBS_PCF_* bits.
	Capabilities uint32
	// NeedsGID tells whether an address must have a GID, as on all of RoCE.
	NeedsGID bool

	// The rest has meaning on InfiniBand only.
	LID, SMLID     uint16
	LMC, SMSL      uint8
	SubnetTimeout  uint8
	BadPKeys       uint32
	QKeyViolations uint32
}

// The kernel's ib_port_width and ib_port_speed.
var (
	lanes    = map[uint8]int{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
	laneMbps = map[uint32]int{1: 2500, 2: 5000, 4: 10000, 8: 10000, 16: 14000, 32: 25000, 64: 50000, 128: 100000, 256: 200000}
)

const (
	leastMTU = 256
	mostMTU  = 4096
)

// mtuBytes and mtuCode convert the kernel's ib_mtu, in which 1 is 256 bytes.
func mtuBytes(code uint8) int {
	if code == 0 {
		return 0
	}
	return leastMTU << (code - 1)
}

func mtuCode(bytes int) uint8 { return uint8(bits.Len(uint(bytes / leastMTU))) }

// Port queries a port. The first is 1.
func (d *Device) Port(port int) (attr PortAttr, err error) {
	err = d.do("query port", func() error {
		attr, err = d.queryPort(port)
		return err
	})
	return attr, err
}

func (d *Device) portLimit(port int) limit { return limit{"the port", port, 1, d.attr.Ports} }

func (d *Device) queryPort(port int) (PortAttr, error) {
	if err := checkRanges(d.portLimit(port)); err != nil {
		return PortAttr{}, err
	}
	attr, err := d.readPort(port)
	if err == nil {
		d.ports.Store(port, portAnswer{attr, time.Now()})
	}
	return attr, err
}

// How old the attributes of a port may be: for what never changes, and for its MTU.
const (
	forever  = time.Duration(math.MaxInt64)
	recently = time.Second
)

type portAnswer struct {
	PortAttr
	at time.Time
}

// knownPort is queryPort, unless an earlier answer is young enough.
func (d *Device) knownPort(port int, maxAge time.Duration) (PortAttr, error) {
	stored, _ := d.ports.Load(port)
	if known, ok := stored.(portAnswer); ok && time.Since(known.at) < maxAge {
		return known.PortAttr, nil
	}
	return d.queryPort(port)
}

func (d *Device) readPort(port int) (PortAttr, error) {
	var response abi.IbUverbsQueryPortRespEx
	if err := d.channel.Call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT,
		ioctl.Const(abi.UVERBS_ATTR_QUERY_PORT_PORT_NUM, uint64(port)),
		ioctl.Out(abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.Bytes(&response))); err != nil {
		return PortAttr{}, err
	}
	r := &response.LegacyResp
	return PortAttr{
		State: rdmanl.PortState(r.State), PhysicalState: rdmanl.PhysicalState(r.PhysState), LinkLayer: LinkLayer(r.LinkLayer),
		ActiveMTU: mtuBytes(r.ActiveMtu), MaxMTU: mtuBytes(r.MaxMtu), MaxMessage: r.MaxMsgSz,
		Lanes: lanes[r.ActiveWidth], LaneMbps: laneMbps[max(uint32(r.ActiveSpeed), response.ActiveSpeedEx)],
		GIDTableLen: int(r.GidTblLen), PKeyTableLen: int(r.PkeyTblLen), Capabilities: r.PortCapFlags,
		NeedsGID: LinkLayer(r.LinkLayer) == Ethernet || r.Flags&abi.IB_UVERBS_QPF_GRH_REQUIRED != 0,
		LID:      r.Lid, SMLID: r.SmLid, LMC: r.Lmc, SMSL: r.SmSl, SubnetTimeout: r.SubnetTimeout,
		BadPKeys: r.BadPkeyCntr, QKeyViolations: r.QkeyViolCntr,
	}, nil
}
