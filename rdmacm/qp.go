package rdmacm

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/uverbs"
)

// CreateQP makes the connection's RC queue pair, in a protection domain of
// [Conn.Device]. Post receives on it before connecting: the peer may send at
// once. The caller closes it.
func (c *Conn) CreateQP(pd *uverbs.PD, config uverbs.QPConfig) (qp *uverbs.QP, err error) {
	err = c.step(func() error {
		switch {
		case c.qp != nil:
			return errors.New("the connection has its queue pair already")
		case pd == nil || pd.Device() != c.Device():
			return errors.New("the protection domain must come from the connection's own Device; to bring your own, set Config.Device")
		case config.Type != uverbs.RC:
			return errors.New("a connection needs an RC queue pair")
		}
		created, err := pd.CreateQP(config)
		if err != nil {
			return err
		}
		// An accepting side answers with what its device makes of the peer's offer.
		if c.state == requested {
			created.ProposeECE(c.peerECE)
		}
		if err := c.modify(created, uverbs.StateInit, depths{}); err != nil {
			return errors.Join(err, created.Close())
		}
		qp, c.qp, c.srq = created, created, config.SRQ != nil
		return nil
	})
	return qp, c.wrap("create queue pair for", err)
}

// deviceLimit returns the Read depths that the device can do.
func (c *Conn) deviceLimit() depths {
	attr := c.device.Attr()
	return depths{depth(0, attr.MaxQPReadAtomic), depth(0, attr.MaxQPInitReadAtomic)}
}

// connParam builds this side's half of the handshake.
func (c *Conn) connParam(privateData []byte, offered depths) abi.RdmaUcmConnParam {
	param := abi.RdmaUcmConnParam{
		Valid: 1, QpNum: c.qp.Num(), FlowControl: 1, PrivateDataLen: uint8(len(privateData)),
		ResponderResources: offered.responder, InitiatorDepth: offered.initiator,
		RetryCount: retryCount(c.config.Retries), RnrRetryCount: retryCount(c.config.RNRRetries),
	}
	copy(param.PrivateData[:], privateData)
	if c.srq {
		param.Srq = 1
	}
	return param
}

// advance makes the queue pair ready to send, which the kernel never does for us. INIT
// comes again, as in librdmacm: only now does the kernel grant a dialler's peer its rights.
func (c *Conn) advance(agreed depths) error {
	for state := uverbs.StateInit; state <= uverbs.StateRTS; state++ {
		if err := c.modify(c.qp, state, agreed); err != nil {
			return err
		}
	}
	return nil
}

// modify applies the kernel's attributes for a state, with our own depths and
// retry settings. Its mask decides which of them count.
func (c *Conn) modify(qp *uverbs.QP, state uverbs.QPState, agreed depths) error {
	given, err := c.id.qpAttr(uint32(state))
	if errors.Is(err, syscall.EINVAL) && c.state != dialling {
		return errWithdrawn
	}
	if err != nil {
		return err
	}
	attr := uverbs.QPAttr{
		State:              state,
		Access:             uverbs.Access(given.QpAccessFlags) & (uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic),
		Port:               int(given.PortNum),
		PKeyIndex:          int(given.PkeyIndex),
		Path:               addressOf(&given.AhAttr),
		PathMTU:            mtuBytes(given.PathMtu),
		DestQPNum:          given.DestQpNum,
		RecvPSN:            given.RqPsn & psnMask,
		SendPSN:            given.SqPsn & psnMask,
		Timeout:            given.Timeout,
		ResponderResources: int(agreed.responder),
		InitiatorDepth:     int(agreed.initiator),
		MinRNRTimer:        c.config.rnrTimer(),
		Retries:            retryCount(c.config.Retries),
		RNRRetries:         retryCount(c.config.RNRRetries),
	}
	if c.config.AckTimeout != 0 {
		attr.Timeout = c.config.ackTimeoutCode()
	}
	if c.config.TOS != 0 {
		attr.Path.TrafficClass = c.config.TOS
	}
	return qp.Modify(attr, uverbs.QPAttrMask(given.QpAttrMask)&primaryPathAttrs)
}

const psnMask = 1<<24 - 1

// primaryPathAttrs leaves out an alternate path, which a peer may propose.
const primaryPathAttrs = uverbs.AttrState | uverbs.AttrAccess | uverbs.AttrPort | uverbs.AttrPKeyIndex |
	uverbs.AttrPath | uverbs.AttrPathMTU | uverbs.AttrDestQPNum | uverbs.AttrRecvPSN | uverbs.AttrSendPSN |
	uverbs.AttrTimeout | uverbs.AttrResponderResources | uverbs.AttrInitiatorDepth |
	uverbs.AttrMinRNRTimer | uverbs.AttrRetries | uverbs.AttrRNRRetries

func addressOf(given *abi.IbUverbsAhAttr) uverbs.AHAttr {
	address := uverbs.AHAttr{Port: int(given.PortNum), LID: given.Dlid, SL: given.Sl, PathBits: given.SrcPathBits, Rate: given.StaticRate}
	if given.IsGlobal != 0 {
		address.GID = netip.AddrFrom16(given.Grh.Dgid).Unmap()
		address.GIDIndex = int(given.Grh.SgidIndex)
		address.HopLimit, address.TrafficClass, address.FlowLabel = given.Grh.HopLimit, given.Grh.TrafficClass, given.Grh.FlowLabel
	}
	return address
}
