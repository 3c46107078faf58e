package card

import (
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

func parseQPContext(c ifc.Qpc) connectx.QPContext {
	p := c.PrimaryAddressPath()
	return connectx.QPContext{
		Migration: c.PmState(), Domain: c.Pd(), Port: p.VhcaPortNum(), PKeyIndex: p.PkeyIndex(), QKey: c.QKey(),
		Rights: connectx.RemoteRead.When(c.Rre()) | connectx.RemoteWrite.When(c.Rwe()) | connectx.RemoteAtomic.When(c.Rae()),
		MTU:    c.Mtu(), RemoteQP: c.RemoteQpn(), SendPSN: c.NextSendPsn(), ReceivePSN: c.NextRcvPsn(),
		InitiatorDepth: 1 << c.LogSraMax(), ResponderResources: 1 << c.LogRraMax(),
		Timeout: p.AckTimeout(), Retries: c.RetryCount(), RNRTimer: c.MinRnrNak(), RNRRetries: c.RnrRetry(),
		Path: connectx.Path{
			GID: [16]byte(p.RgidRip()), Source: p.SrcAddrIndex(), HopLimit: p.HopLimit(), Class: p.Tclass(), FlowLabel: p.FlowLabel(),
			Rate: p.StatRate(), MAC: joinMAC(p.Rmac4732(), p.Rmac310()), UDPPort: p.UdpSport(),
		},
	}
}

func formatQPContext(c ifc.Qpc, from *connectx.QPContext) {
	c.SetState(uint8(from.State))
	c.SetPmState(from.Migration)
	c.SetPd(from.Domain)
	c.SetQKey(from.QKey)
	c.SetRre(from.Rights&connectx.RemoteRead != 0)
	c.SetRwe(from.Rights&connectx.RemoteWrite != 0)
	c.SetRae(from.Rights&connectx.RemoteAtomic != 0)
	c.SetMtu(from.MTU)
	c.SetRemoteQpn(from.RemoteQP)
	c.SetNextSendPsn(from.SendPSN)
	c.SetNextRcvPsn(from.ReceivePSN)
	c.SetLogSraMax(log2(max(from.InitiatorDepth, 1)))
	c.SetLogRraMax(log2(max(from.ResponderResources, 1)))
	c.SetRetryCount(from.Retries)
	c.SetMinRnrNak(from.RNRTimer)
	c.SetRnrRetry(from.RNRRetries)

	p, path := c.PrimaryAddressPath(), &from.Path
	p.SetVhcaPortNum(from.Port)
	p.SetPkeyIndex(from.PKeyIndex)
	p.SetAckTimeout(from.Timeout)
	copy(p.RgidRip(), path.GID[:])
	p.SetSrcAddrIndex(path.Source)
	p.SetHopLimit(path.HopLimit)
	p.SetTclass(path.Class)
	p.SetFlowLabel(path.FlowLabel)
	p.SetStatRate(path.Rate)
	p.SetUdpSport(path.UDPPort)
	p.SetRmac4732(be.Uint16(path.MAC[:]))
	p.SetRmac310(be.Uint32(path.MAC[2:]))
}
