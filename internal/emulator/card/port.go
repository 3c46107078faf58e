package card

import (
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

const (
	// The MAC address is a locally administered one, and the GUID follows from it.
	macHigh, macLow = 0x0200, 0x5e10_0501
	guid            = 0x0200_5eff_fe10_0501

	defaultPortMTU  = 1522
	largestPortMTU  = 10000
	largestDatagram = 4096
)

func joinMAC(high uint16, low uint32) (mac [6]byte) {
	be.PutUint16(mac[:], high)
	be.PutUint32(mac[2:], low)
	return mac
}

func (f *firmware) setLink(up bool) {
	if f.adapter.LinkUp() != up {
		f.adapter.SetLink(up)
		f.events.portChanged(up)
	}
}

func (f *firmware) queryPortState(_ header, out ifc.QueryVportStateOut) error {
	const up = 1
	if out.SetAdminState(up); f.adapter.LinkUp() {
		out.SetState(up)
	}
	return nil
}

func (f *firmware) queryPort(_ header, out ifc.QueryNicVportContextOut) error {
	port := out.NicVportContext()
	port.SetMtu(f.portMTU)
	port.SetSystemImageGuid(guid)
	port.SetNodeGuid(guid)
	port.PermanentAddress().SetMacAddr4732(macHigh)
	port.PermanentAddress().SetMacAddr310(macLow)
	return nil
}

func (f *firmware) modifyPort(in ifc.ModifyNicVportContextIn, _ answer) error {
	switch mtu := in.NicVportContext().Mtu(); {
	case !in.FieldSelect().Mtu():
	case mtu > largestPortMTU:
		return connectx.BadParameter
	default:
		f.portMTU = mtu
	}
	return nil
}

func (*firmware) queryPartitionKey(in ifc.QueryHcaVportPkeyIn, out ifc.QueryHcaVportPkeyOut) error {
	if len(out.Pkey()) < out.Pkey().Size() {
		return connectx.BadOutputLength
	}
	if in.PkeyIndex() == 0 {
		out.Pkey().SetPkey(connectx.DefaultPKey)
	}
	return nil
}

// accessRegister ignores writes, and reads all registers but two as zeroes.
func (*firmware) accessRegister(in ifc.AccessRegisterIn, out ifc.AccessRegisterOut) error {
	const registerMTU, registerSpeed, speed100G = 0x5003, 0x5004, 1 << 20
	switch in.RegisterId() {
	case registerMTU:
		mtu := ifc.New[ifc.PmtuReg]()
		mtu.SetMaxMtu(largestPortMTU)
		mtu.SetAdminMtu(largestPortMTU)
		mtu.SetOperMtu(largestPortMTU)
		copy(out.RegisterData(), mtu)
	case registerSpeed:
		speed := ifc.New[ifc.PtysReg]()
		speed.SetEthProtoCapability(speed100G)
		speed.SetEthProtoAdmin(speed100G)
		speed.SetEthProtoOper(speed100G)
		copy(out.RegisterData(), speed)
	}
	return nil
}

func (f *firmware) setAddress(in ifc.SetRoceAddressIn, _ answer) error {
	const version2 = 2
	a := in.RoceAddress()
	return f.adapter.SetGID(int(in.RoceAddressIndex()), connectx.GID{
		Address: [16]byte(a.SourceL3Address()), MAC: joinMAC(a.SourceMac4732(), a.SourceMac310()), RoCEv2: a.RoceVersion() == version2,
	})
}
