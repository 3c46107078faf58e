package sim

import (
	"math"
	"math/bits"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

const (
	vendorMellanox = 0x02c9
	partConnectX5  = 4119
	firmware       = "16.35.4030"
	firmwareNumber = 16<<32 | 35<<16 | 4030

	atomicsWithinAdapter = 1
	linkInfiniBand       = 1
	linkEthernet         = 2
	width4X              = 2
	speedEDR             = 32
	maxSGEs              = 30
	// maxQPDepth is how many of the largest kind of request fit a send queue.
	maxQPDepth = connectx.MaxQueueEntries / 4
)

func (d *device) capabilities() uint64 {
	capabilities := uint64(abi.IB_UVERBS_DEVICE_CHANGE_PHY_PORT | abi.IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT |
		abi.IB_UVERBS_DEVICE_SYS_IMAGE_GUID | abi.IB_UVERBS_DEVICE_RC_RNR_NAK_GEN | abi.IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS)
	if !d.NoWindows {
		capabilities |= abi.IB_UVERBS_DEVICE_MEM_WINDOW | abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B
	}
	return capabilities
}

// wireGUID is the node GUID in a big-endian field.
func (d *device) wireGUID() uint64 { return bits.ReverseBytes64(d.guid()) }

func queryDevice(c *command, _ *abi.IbUverbsQueryDevice, response *abi.IbUverbsQueryDeviceResp) error {
	d := c.ctx.dev
	*response = abi.IbUverbsQueryDeviceResp{
		FwVer: firmwareNumber, NodeGuid: d.wireGUID(), SysImageGuid: d.wireGUID(),
		VendorId: vendorMellanox, VendorPartId: partConnectX5, DeviceCapFlags: uint32(d.capabilities()),
		MaxMrSize: math.MaxUint64, PageSizeCap: ^uint64(connectx.UARSize - 1), MaxMr: connectx.MaxKeys, MaxPd: connectx.MaxDomains,
		MaxQp: connectx.MaxQPs, MaxQpWr: maxQPDepth, MaxSge: maxSGEs, MaxSgeRd: maxSGEs,
		MaxCq: connectx.MaxCQs, MaxCqe: connectx.MaxCQEntries - 1, MaxAh: math.MaxInt32,
		MaxQpRdAtom: connectx.MaxReadDepth, MaxQpInitRdAtom: connectx.MaxReadDepth, MaxResRdAtom: connectx.MaxReadDepth * connectx.MaxQPs,
		MaxSrq: connectx.MaxSRQs, MaxSrqWr: connectx.MaxQueueEntries - 1, MaxSrqSge: connectx.MaxReceiveEntry/segmentSize - 1,
		MaxMcastGrp: connectx.MaxGroups, MaxMcastQpAttach: connectx.MaxGroupMembers, MaxTotalMcastQpAttach: connectx.MaxGroups * connectx.MaxGroupMembers,
		AtomicCap: atomicsWithinAdapter, MaxPkeys: pkeyTableSize, LocalCaAckDelay: 16, PhysPortCnt: 1,
	}
	if !d.NoWindows {
		response.MaxMw = connectx.MaxKeys
	}
	return nil
}

// shortestDeviceResponse is as much of the extended response as a caller must make room for.
type shortestDeviceResponse struct {
	base      abi.IbUverbsQueryDeviceResp
	_, length uint32
}

func queryDeviceExtended(c *command, request *abi.IbUverbsExQueryDevice, response *shortestDeviceResponse) error {
	if request.CompMask != 0 || request.Reserved != 0 {
		return syscall.EINVAL
	}
	whole := abi.IbUverbsExQueryDeviceResp{
		DeviceCapFlagsEx: c.ctx.dev.capabilities(), HcaCoreClock: connectx.ClockKHz, TimestampMask: math.MaxInt64,
		CqModerationCaps: abi.IbUverbsCqModerationCaps{MaxCqModerationCount: connectx.MaxModerationCount, MaxCqModerationPeriod: connectx.MaxModerationPeriod},
	}
	response.length = uint32(copy(c.out(abi.UVERBS_ATTR_CORE_OUT), abi.Bytes(&whole)))
	const driverResponseLength = 8
	put(c, abi.UVERBS_ATTR_UHW_OUT, [2]uint32{0, driverResponseLength})
	return queryDevice(c, nil, &response.base)
}

func queryPort(c *command) error {
	if get[uint64](c, abi.UVERBS_ATTR_QUERY_PORT_PORT_NUM) != onlyPort {
		return syscall.EINVAL
	}
	d := c.ctx.dev
	port := abi.IbUverbsQueryPortResp{
		PortCapFlags: abi.IB_UVERBS_PCF_CM_SUP, MaxMsgSz: connectx.MaxMessage, GidTblLen: connectx.GIDTableSize, PkeyTblLen: 1,
		MaxMtu: mtu4096, ActiveMtu: d.mtu(), ActiveWidth: width4X, ActiveSpeed: speedEDR,
	}
	port.State, port.PhysState = d.portState()
	if d.InfiniBand {
		port.LinkLayer, port.Lid, port.SmLid = linkInfiniBand, d.lid(), subnetManager
	} else {
		port.LinkLayer, port.Flags = linkEthernet, abi.IB_UVERBS_QPF_GRH_REQUIRED
		port.PortCapFlags |= abi.IB_UVERBS_PCF_IP_BASED_GIDS
	}
	clear(c.out(abi.UVERBS_ATTR_QUERY_PORT_RESP))
	put(c, abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.IbUverbsQueryPortRespEx{LegacyResp: port, ActiveSpeedEx: speedEDR})
	return nil
}

func (d *device) gidEntry(index int) []byte {
	address := d.gids[index].address.As16()
	entry := abi.IbUverbsGidEntry{
		Gid: abi.Decode[[2]uint64](address[:]), GidIndex: uint32(index), PortNum: onlyPort, GidType: d.gids[index].kind,
	}
	if !d.InfiniBand {
		entry.NetdevIfindex = d.ifindex()
	}
	return abi.Bytes(&entry)
}

func queryGIDTable(c *command) error {
	d, room := c.ctx.dev, uint64(len(c.out(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES)))
	size := get[uint64](c, abi.UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)
	if !allZero(c.in(abi.UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)) || size == 0 || room%size != 0 || room/size < uint64(len(d.gids)) {
		return syscall.EINVAL
	}
	table := make([]byte, int(size)*len(d.gids))
	for i := range d.gids {
		copy(table[i*int(size):][:size], d.gidEntry(i))
	}
	c.putBytes(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, table)
	put(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64(len(d.gids)))
	return nil
}

func queryGIDEntry(c *command) error {
	d, index := c.ctx.dev, get[uint64](c, abi.UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)
	switch {
	case !allZero(c.in(abi.UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)) || index >= connectx.GIDTableSize ||
		get[uint64](c, abi.UVERBS_ATTR_QUERY_GID_ENTRY_PORT) != onlyPort:
		return syscall.EINVAL
	case index >= uint64(len(d.gids)):
		return syscall.ENODATA
	}
	c.putBytes(abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, d.gidEntry(int(index)))
	return nil
}
