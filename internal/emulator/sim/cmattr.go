package sim

import (
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// initQPAttr follows rdma_init_qp_attr. The kernel only advises: the process moves its queue pair itself.
func initQPAttr(c *cmCommand, request *abi.RdmaUcmInitQpAttr) error {
	id, err := c.attached(request.Id)
	if err != nil {
		return err
	}
	attr := abi.IbUverbsQpAttr{QpState: request.QpState}
	peerKnown := id.link >= linkRequestReceived && id.link <= linkEstablished
	switch state := request.QpState; {
	case state > uint32(stateError):
		return syscall.EINVAL
	case id.link == linkNone:
		// No rights yet, which is why the active side moves to INIT a second time.
		attr.QpAttrMask, attr.PortNum = setState|toInit|setAccess, onlyPort
	case state == uint32(stateInit) && id.link <= linkEstablished:
		attr.QpAttrMask, attr.PortNum, attr.QpAccessFlags = setState|toInit|setAccess, onlyPort, uint32(mayWrite)
		if id.responderResources > 0 {
			attr.QpAccessFlags = uint32(remoteRights)
		}
	case state == uint32(stateRTR) && peerKnown:
		attr.QpAttrMask = setState | toRTR | setResponderResources | setRNRTimer
		attr.AhAttr, attr.PathMtu, attr.DestQpNum = c.cm.path(id), uint32(id.mtu), id.peerQP
		attr.RqPsn, attr.MaxDestRdAtomic = id.psn, id.responderResources
	case state == uint32(stateRTS) && peerKnown:
		attr.QpAttrMask = setState | setSendPSN | retryCounts | setInitiatorDepth
		attr.SqPsn, attr.MaxRdAtomic = id.peerPSN, id.initiatorDepth
		attr.Timeout, attr.RetryCnt, attr.RnrRetry = id.ackTimeout, id.retries, id.rnrRetries
	default:
		return syscall.EINVAL
	}
	return c.reply(request.Response, abi.Bytes(&attr), unsafe.Sizeof(attr))
}
