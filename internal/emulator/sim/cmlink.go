package sim

import (
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

// linkState is the kernel's enum ib_cm_state.
type linkState uint8

const (
	linkNone linkState = iota // no request was ever sent or received
	linkRequestSent
	linkRequestReceived
	linkReplySent
	linkReplyReceived
	linkEstablished
	linkDisconnectSent
	linkDisconnectReceived
	linkOver
)

// What each message has room for. The receiver sees all of it, padded with zeroes.
const (
	requestPrivateData = 92 - 36 // less rdma_cm's own header
	replyPrivateData   = 196
	rejectPrivateData  = 148
)

const (
	rejectTimeout     = 4
	rejectNoListener  = 8
	rejectByConsumer  = 28
	rejectUnsupported = 35

	maxRetryCount = 7

	messageTimeout = connectx.AckTimeUnit << 20
	messageTries   = 16
	timewait       = time.Second
)

// connectionEvent is an event with the sender's parameters, as the receiver sees them.
func connectionEvent(event CMEventType, sent *abi.RdmaUcmConnParam, ece abi.RdmaUcmEce, room uint8) (e abi.RdmaUcmEventResp) {
	e.Event, e.Ece = uint32(event), ece
	seen := e.Param.Conn()
	*seen = abi.RdmaUcmConnParam{
		QpNum: sent.QpNum, Srq: sent.Srq, FlowControl: sent.FlowControl, PrivateDataLen: room,
		ResponderResources: sent.InitiatorDepth, InitiatorDepth: sent.ResponderResources,
		RnrRetryCount: min(sent.RnrRetryCount, maxRetryCount),
	}
	if event == ConnectRequest {
		seen.RetryCount = min(sent.RetryCount, maxRetryCount)
	}
	copy(seen.PrivateData[:], sent.PrivateData[:sent.PrivateDataLen])
	return e
}

// learn takes over what the other side asked for.
func (id *cmID) learn(from *cmID, seen *abi.RdmaUcmConnParam) {
	id.peer, id.peerQP, id.peerPSN, id.rnrRetries = from, seen.QpNum, from.psn, seen.RnrRetryCount
	id.responderResources, id.initiatorDepth = seen.ResponderResources, seen.InitiatorDepth
}

// reachable returns the other end, if a message would reach it.
func (id *cmID) reachable() *cmID {
	if peer := id.peer; peer != nil && id.dev != nil && !id.dev.down() && peer.dev != nil && !peer.dev.down() {
		return peer
	}
	return nil
}

// attached returns an identifier that has a device.
func (c *cmCommand) attached(number uint32) (*cmID, error) {
	id, err := c.file.find(number)
	if err == nil && id.dev == nil {
		err = syscall.EINVAL
	}
	return id, err
}

func connect(c *cmCommand, request *abi.RdmaUcmConnect) error {
	id, err := c.attached(request.Id)
	params := &request.ConnParam
	switch {
	case err != nil:
		return err
	case params.Valid == 0 || id.state != cmRouteResolved || params.PrivateDataLen > requestPrivateData:
		return syscall.EINVAL
	}
	id.state, id.link, id.qp = cmConnecting, linkRequestSent, params.QpNum
	id.responderResources, id.initiatorDepth = params.ResponderResources, params.InitiatorDepth
	id.retries = min(params.RetryCount, maxRetryCount)
	c.cm.request(id, connectionEvent(ConnectRequest, params, request.Ece, requestPrivateData), messageTries)
	return nil
}

// request sends a connection request until it is taken, or it has been tried too often.
func (cm *connectionManager) request(id *cmID, event abi.RdmaUcmEventResp, tries int) {
	switch {
	case tries == 0:
		id.link = linkOver
		cm.notify(id, Unreachable, syscall.ETIMEDOUT)
	case !cm.deliverRequest(id, event):
		cm.after(id, messageTimeout, func() { cm.request(id, event, tries-1) })
	}
}

func (cm *connectionManager) deliverRequest(id *cmID, event abi.RdmaUcmEventResp) (taken bool) {
	target, listener := cm.target(id), cm.listener(id.remote)
	switch {
	case target == nil || target.down() || id.dev.down() || target.InfiniBand != id.dev.InfiniBand:
		return false
	case listener == nil:
		cm.rejected(id, rejectNoListener, nil)
		return true
	case listener.backlog == 0:
		return false
	}
	passive := cm.newID(listener.file, 0)
	passive.state, passive.local, passive.remote, passive.dev = cmConnecting, id.remote, id.local, target
	passive.class, passive.mtu, passive.ackTimeout, passive.retries = id.class, id.mtu, id.ackTimeout, id.retries
	event.Uid, event.Id = listener.uid, passive.number
	if !cm.offer(&cmEvent{event, listener, passive}) {
		cm.destroy(passive)
		return false
	}
	passive.link, id.peer = linkRequestReceived, passive
	passive.learn(id, event.Param.Conn())
	listener.backlog--
	return true
}

func accept(c *cmCommand, request *abi.RdmaUcmAccept) error {
	id, err := c.attached(request.Id)
	if err != nil {
		return err
	}
	params, peer := &request.ConnParam, id.reachable()
	switch {
	case id.state != cmConnecting:
		return syscall.EINVAL
	case params.Valid == 0 && id.link == linkReplyReceived:
		id.link = linkEstablished
		if peer != nil && peer.link == linkReplySent {
			peer.link = linkEstablished
			c.cm.after(peer, 0, nil)
			c.cm.notify(peer, Established, 0)
		}
	case params.Valid != 0 && id.link == linkRequestReceived && params.PrivateDataLen <= replyPrivateData:
		id.link, id.uid, id.qp = linkReplySent, request.Uid, params.QpNum
		id.responderResources, id.initiatorDepth = params.ResponderResources, params.InitiatorDepth
		c.cm.after(id, messageTries*messageTimeout, func() {
			id.link = linkOver
			c.cm.notify(id, Unreachable, syscall.ETIMEDOUT)
		})
		if peer != nil && peer.link == linkRequestSent {
			event := connectionEvent(ConnectResponse, params, request.Ece, replyPrivateData)
			peer.link = linkReplyReceived
			peer.learn(id, event.Param.Conn())
			c.cm.post(peer, event)
		}
	default:
		c.cm.sendReject(id, rejectByConsumer, nil)
		return syscall.EINVAL
	}
	return nil
}

func reject(c *cmCommand, request *abi.RdmaUcmReject) error {
	id, err := c.attached(request.Id)
	if err != nil {
		return err
	}
	reason := uint32(request.Reason)
	if reason == 0 {
		reason = rejectByConsumer
	}
	if reason != rejectByConsumer && reason != rejectUnsupported || request.PrivateDataLen > rejectPrivateData ||
		!c.cm.sendReject(id, reason, request.PrivateData[:request.PrivateDataLen]) {
		return syscall.EINVAL
	}
	return nil
}

// sendReject tells whether the identifier was in a state to reject.
func (cm *connectionManager) sendReject(id *cmID, reason uint32, privateData []byte) bool {
	if id.link == linkNone || id.link >= linkEstablished {
		return false
	}
	id.link = linkOver
	cm.after(id, 0, nil)
	if peer := id.reachable(); peer != nil && peer.link <= linkDisconnectSent {
		cm.rejected(peer, reason, privateData)
	}
	return true
}

func (cm *connectionManager) rejected(id *cmID, reason uint32, privateData []byte) {
	id.link = linkOver
	cm.after(id, 0, nil)
	event := abi.RdmaUcmEventResp{Event: uint32(Rejected), Status: reason}
	event.Param.Conn().PrivateDataLen = rejectPrivateData
	copy(event.Param.Conn().PrivateData[:], privateData)
	cm.post(id, event)
}

func disconnect(c *cmCommand, request *abi.RdmaUcmDisconnect) error {
	id, err := c.attached(request.Id)
	switch {
	case err != nil:
		return err
	case id.link == linkNone:
		return syscall.EINVAL
	}
	c.cm.disconnect(id)
	return nil
}

// disconnect sends a request to disconnect, or the answer to one.
func (cm *connectionManager) disconnect(id *cmID) {
	peer := id.reachable()
	switch id.link {
	case linkEstablished:
		id.link = linkDisconnectSent
		switch {
		case peer == nil && (id.dev.down() || id.peer.dev != nil):
			cm.after(id, messageTries*messageTimeout, func() { cm.ended(id, syscall.ETIMEDOUT) })
		case peer == nil || peer.link == linkOver:
			cm.ended(id, 0) // the other kernel answers for an identifier that is gone
		default:
			peer.link = linkDisconnectReceived
			cm.after(peer, 0, nil)
			cm.disconnected(peer, 0)
			cm.after(id, messageTries*messageTimeout, func() { cm.ended(id, syscall.ETIMEDOUT) })
		}
	case linkDisconnectReceived:
		cm.ended(id, 0)
		if peer != nil && peer.link == linkDisconnectSent {
			cm.ended(peer, 0)
		}
	}
}

func (cm *connectionManager) disconnected(id *cmID, failure syscall.Errno) {
	if id.state == cmConnecting {
		id.state = cmDisconnected
		cm.notify(id, Disconnected, failure)
	}
}

// ended starts the time in which stray packets may still arrive.
func (cm *connectionManager) ended(id *cmID, failure syscall.Errno) {
	id.link = linkOver
	cm.disconnected(id, failure)
	cm.after(id, timewait, func() { cm.notify(id, TimewaitExit, 0) })
}

// hangUp tells the peer of an identifier that is being destroyed, as cm_destroy_id does.
func (cm *connectionManager) hangUp(id *cmID) {
	reason := uint32(rejectByConsumer)
	if id.link == linkRequestSent {
		reason = rejectTimeout
	}
	if !cm.sendReject(id, reason, nil) {
		cm.disconnect(id)
	}
	id.link = linkOver
}
