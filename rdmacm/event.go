package rdmacm

import (
	"bytes"
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/uverbs"
)

// eventKind is the kernel's enum rdma_cm_event_type, which no UAPI header has.
type eventKind uint32

const (
	addrResolved eventKind = iota
	addrError
	routeResolved
	routeError
	connectRequest
	connectResponse
	connectError
	unreachable
	rejected
	established
	disconnected
	deviceRemoval
	multicastJoin
	multicastError
	addrChange
	timewaitExit

	noEvent = ^eventKind(0)
)

type event struct {
	kind        eventKind
	uid         uint64
	id          uint32 // of the new connection, in a connectRequest
	status      int32  // a negative errno, or the reason of a rejection
	privateData []byte
	depths      depths // already in this side's view
	ece         uverbs.ECE
}

func decodeEvent(raw *abi.RdmaUcmEventResp) *event {
	param := raw.Param.Conn()
	return &event{
		kind: eventKind(raw.Event), uid: raw.Uid, id: raw.Id, status: int32(raw.Status),
		privateData: bytes.Clone(param.PrivateData[:param.PrivateDataLen]),
		depths:      depths{param.ResponderResources, param.InitiatorDepth},
		ece:         uverbs.ECE{Vendor: raw.Ece.VendorId, Options: raw.Ece.AttrMod},
	}
}

func (e *event) errno() syscall.Errno {
	if e.status >= 0 {
		return syscall.EPROTO
	}
	return syscall.Errno(-e.status)
}

// concernsAddress tells whether the event is a failure that another address may not meet.
func (e *event) concernsAddress() bool {
	return e.kind == addrError || e.kind == routeError || e.kind == unreachable || e.kind == rejected
}

// failure returns why the event ends a connection, or nil if it does not.
func (e *event) failure(isEstablished bool) error {
	switch e.kind {
	case addrError:
		return e.errno()
	case routeError:
		return fmt.Errorf("%w: the fabric has no path to it (%w); on InfiniBand, check the subnet manager", ErrUnreachable, e.errno())
	case connectError:
		return fmt.Errorf("the kernel could not complete the connection: %w", e.errno())
	case unreachable:
		if isEstablished {
			return fmt.Errorf("%w: the link-layer address of the next hop changed; connect again", ErrUnreachable)
		}
		return silentPeer(e.errno())
	case rejected:
		return &RejectError{Reason: int(e.status), PrivateData: e.privateData}
	case disconnected:
		return errPeerDisconnected
	case deviceRemoval:
		return uverbs.ErrDeviceRemoved
	case addrChange:
		return ErrAddrChanged
	default:
		return nil
	}
}
