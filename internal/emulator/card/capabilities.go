package card

import (
	"math/bits"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

func log2(n int) uint8 { return uint8(bits.Len(uint(n - 1))) }

func (*firmware) queryISSI(_ header, out ifc.QueryIssiOut) error {
	const onlyVersion1 = 1 << 1
	out.SetSupportedIssiDw0(onlyVersion1)
	return nil
}

func (*firmware) queryAdapter(_ header, out ifc.QueryAdapterOut) error {
	const mellanoxOUI = 0x02c9
	out.QueryAdapterStruct().SetIeeeVendorId(mellanoxOUI)
	copy(out.QueryAdapterStruct().VsdContdPsid(), "VERBENA")
	return nil
}

// capabilities are numbered as in the driver's enum mlx5_cap_type. The limits
// are those of a ConnectX-5, and all that is not named here is absent.
var capabilities = map[uint16][]byte{0: generalCaps(), 1: ethernetCaps(), 3: atomicCaps(), 4: roceCaps(), 7: flowTableCaps()}

// queryCapabilities gives the same answer for the present and the greatest.
func (*firmware) queryCapabilities(in header, out answer) error {
	copy(out[messageHead:], capabilities[in.modifier()>>1])
	return nil
}

func generalCaps() ifc.CmdHcaCap {
	c := ifc.New[ifc.CmdHcaCap]()
	c.SetPortType(1) // Ethernet
	c.SetNumPorts(1)
	c.SetLogPgSz(log2(pageSize))
	c.SetUarSz(log2(barSize >> 20))
	c.SetNumOfUarsPerPage(1)
	c.SetBf(true)
	c.SetLogBfRegSize(log2(connectx.BlueFlameSize))
	c.SetDeviceFrequencyKhz(connectx.ClockKHz)
	c.SetMaxQpCnt(maxCounters)
	c.SetLogMaxPd(log2(connectx.MaxDomains))
	describeQueues(c)
	describeKeys(c)
	describeInterface(c)
	return c
}

func describeQueues(c ifc.CmdHcaCap) {
	c.SetLogMaxEq(logMaxEQs)
	c.SetLogMaxEqSz(logMaxEQEntries)
	c.SetLogMaxCq(log2(connectx.MaxCQs))
	c.SetLogMaxCqSz(log2(connectx.MaxCQEntries))
	c.SetCqeVersion(1)
	c.SetCqModeration(true)
	c.SetCqResize(true)
	c.SetCqOi(true)
	c.SetSctrDataCqe(true)
	c.SetLogMaxSrq(log2(connectx.MaxSRQs))
	c.SetLogMaxSrqSz(log2(connectx.MaxQueueEntries))
	c.SetLogMaxQp(log2(connectx.MaxQPs))
	c.SetLogMaxQpSz(log2(connectx.MaxQueueEntries))
	c.SetMaxWqeSzSq(connectx.MaxSendEntry)
	c.SetMaxWqeSzRq(connectx.MaxReceiveEntry)
	c.SetLogMaxRaReqQp(log2(connectx.MaxReadDepth))
	c.SetLogMaxRaResQp(log2(connectx.MaxReadDepth))
	c.SetLogMaxMsg(log2(connectx.MaxMessage))
	c.SetLogMaxMcg(log2(connectx.MaxGroups))
	c.SetMaxQpMcg(connectx.MaxGroupMembers)
	c.SetLocalCaAckDelay(16)
	c.SetStatRateSupport(0xffff)
	c.SetRoce(true)
	c.SetRc(true)
	c.SetUc(true)
	c.SetUd(true)
	c.SetAtomic(true)
	c.SetEceSupport(true)
	// No XRC queue pair can be made, but Linux 6.1's mlx5_ib does not bind without this.
	c.SetXrc(true)
}

func describeKeys(c ifc.CmdHcaCap) {
	c.SetLogMaxMkey(log2(connectx.MaxKeys))
	c.SetLogMaxMrwSz(64)
	c.SetLogMaxKlmListSize(log2(connectx.MaxKeysInList))
	c.SetUmrExtendedTranslationOffset(true)
	c.SetImaicl(true) // memory windows
	// As on a ConnectX-5, only the command that makes a key can set these, and no UMR.
	c.SetRelaxedOrderingWrite(true)
	c.SetRelaxedOrderingRead(true)
	// The driver takes a dma-buf only from a card that has page faults. No transport has them here.
	c.SetPg(true)
}

// describeInterface has what mlx5e insists on. RoCE takes its addresses from
// that driver's network interface.
func describeInterface(c ifc.CmdHcaCap) {
	c.SetEthNetOffloads(true)
	c.SetNicFlowTable(true)
	c.SetLogMaxSq(log2(connectx.MaxQPs))
	c.SetLogMaxRq(log2(connectx.MaxQPs))
	c.SetLogMaxRqtSize(11)
	c.SetLogMaxWqSz(log2(connectx.MaxQueueEntries))
	c.SetLogMaxCurrentUcList(7)
	c.SetLogMaxCurrentMcList(7)
	c.SetLogMaxVlanList(7)
}

func ethernetCaps() ifc.PerProtocolNetworkingOffloadCaps {
	const noInlineHeaders = 2
	c := ifc.New[ifc.PerProtocolNetworkingOffloadCaps]()
	c.SetCsumCap(true)
	c.SetVlanCap(true)
	c.SetWqeVlanInsert(true)
	c.SetSelfLbEnModifiable(true)
	c.SetMaxLsoCap(18)
	c.SetRssIndTblCap(8)
	c.SetWqeInlineMode(noInlineHeaders)
	return c
}

func atomicCaps() ifc.AtomicCaps {
	const hostByteOrder, swapAndAdd, eightBytes = 1, 0b11, 1 << 3
	c := ifc.New[ifc.AtomicCaps]()
	c.SetSupportedAtomicReq8bEndiannessMode1(true)
	c.SetAtomicReq8bEndiannessMode(hostByteOrder)
	c.SetAtomicOperations(swapAndAdd)
	c.SetAtomicSizeQp(eightBytes)
	return c
}

func roceCaps() ifc.RoceCap {
	const everyHeader, versions1And2 = 0b111, 0b101
	c := ifc.New[ifc.RoceCap]()
	c.SetL3Type(everyHeader)
	c.SetRoceVersion(versions1And2)
	c.SetRoceAddressTableSize(connectx.GIDTableSize)
	c.SetRRoceDestUdpPort(4791)
	c.SetRRoceMinSrcUdpPort(0xc000)
	c.SetRRoceMaxSrcUdpPort(0xffff)
	return c
}

func flowTableCaps() ifc.FlowTableNicCap {
	c := ifc.New[ifc.FlowTableNicCap]()
	receive := c.FlowTablePropertiesNicReceive()
	receive.SetFtSupport(true)
	receive.SetModifyRoot(true)
	receive.SetFlowModifyEn(true)
	receive.SetFlowTableModify(true)
	receive.SetIdentifiedMissTableMode(true)
	receive.SetLogMaxFtSize(16)
	receive.SetMaxFtLevel(255)
	return c
}
