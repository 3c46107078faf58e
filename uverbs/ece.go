package uverbs

import (
	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/ioctl"
)

// ECE is a queue pair's part in enhanced connection establishment, by which two adapters
// of one vendor agree on features of their firmware, such as selective retransmission.
// Package rdmacm does that by itself. The zero value means that the device has no ECE.
type ECE struct{ Vendor, Options uint32 }

// ECE returns the options that a new queue pair could have. After ProposeECE, it returns
// those that the next Modify has turned on.
func (qp *QP) ECE() ECE {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	return qp.ece
}

// ProposeECE gives a peer's options to the next Modify. Those of another vendor count as
// none. A device with no ECE ignores it.
func (qp *QP) ProposeECE(peer ECE) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	qp.proposed, qp.ece.Options = 0, 0
	if peer.Vendor == qp.ece.Vendor && peer.Vendor != 0 {
		qp.proposed = peer.Options
	}
}

func (qp *QP) readECE() {
	if negotiator, ok := qp.rings.(provider.Negotiator); ok {
		qp.ece.Vendor, qp.ece.Options = negotiator.ECE()
	}
}

// modifyCommand issues MODIFY_QP, with the proposal if there is one.
func (qp *QP) modifyCommand(request *abi.IbUverbsModifyQp) error {
	negotiator, ok := qp.rings.(provider.Negotiator)
	if !ok || qp.proposed == 0 {
		return qp.device.invoke(abi.IB_USER_VERBS_CMD_MODIFY_QP, abi.Bytes(request), nil)
	}
	err := negotiator.ModifyWithECE(qp.proposed, func(in, out []byte) error {
		core := ioctl.Payload{In: abi.Bytes(&abi.IbUverbsExModifyQp{Base: *request}), Out: abi.Bytes(&abi.IbUverbsExModifyQpResp{})}
		return qp.device.channel.Invoke(extendedCommand|abi.IB_USER_VERBS_EX_CMD_MODIFY_QP, core, ioctl.Payload{In: in, Out: out})
	})
	if err == nil {
		qp.proposed = 0
		qp.readECE()
	}
	return err
}
