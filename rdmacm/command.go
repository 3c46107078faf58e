package rdmacm

import (
	"net/netip"
	"runtime"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs"
)

const channelPath = "/dev/infiniband/rdma_cm"

// channel is an open rdma_cm device, which takes one write for each command.
type channel struct{ file sys.File }

// pin returns an address that the kernel may use until pinner lets go.
func pin[T any](pinner *runtime.Pinner, v *T) uint64 {
	pinner.Pin(v)
	return uint64(uintptr(unsafe.Pointer(v)))
}

func encode(command uint32, body []byte, responseSize uintptr) []byte {
	header := abi.RdmaUcmCmdHdr{Cmd: command, In: uint16(len(body)), Out: uint16(responseSize)}
	return append(abi.Bytes(&header), body...)
}

// tell issues a command that has no response.
func tell[Body any](c channel, command uint32, body Body) error {
	return explainCommand(c.file.Write(encode(command, abi.Bytes(&body), 0)))
}

// ask issues a command whose body names the address of its response.
func ask[Response, Body any](write func([]byte) error, command uint32, build func(response uint64) Body) (*Response, error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	response := new(Response)
	body := build(pin(&pinner, response))
	return response, explainCommand(write(encode(command, abi.Bytes(&body), unsafe.Sizeof(*response))))
}

// nextEvent waits for an event of any identifier.
func (c channel) nextEvent() (*event, error) {
	raw, err := ask[abi.RdmaUcmEventResp](c.file.WriteWhenReadable, abi.RDMA_USER_CM_CMD_GET_EVENT,
		func(response uint64) abi.RdmaUcmGetEvent { return abi.RdmaUcmGetEvent{Response: response} })
	if err != nil {
		return nil, err
	}
	return decodeEvent(raw), nil
}

// createID makes an identifier whose events carry uid.
func (c channel) createID(uid uint64) (cmID, error) {
	created, err := ask[abi.RdmaUcmCreateIdResp](c.file.Write, abi.RDMA_USER_CM_CMD_CREATE_ID,
		func(response uint64) abi.RdmaUcmCreateId {
			return abi.RdmaUcmCreateId{Uid: uid, Response: response, Ps: abi.RDMA_PS_TCP, QpType: abi.IB_UVERBS_QPT_RC}
		})
	return cmID{c, created.Id}, err
}

// cmID is the kernel's handle of a connection or listener. The kernel reuses
// numbers, so its owner must issue no command after destroy.
type cmID struct {
	channel
	number uint32
}

// destroy also refuses a request that has not been answered.
func (id cmID) destroy() error {
	_, err := ask[abi.RdmaUcmDestroyIdResp](id.file.Write, abi.RDMA_USER_CM_CMD_DESTROY_ID,
		func(response uint64) abi.RdmaUcmDestroyId {
			return abi.RdmaUcmDestroyId{Response: response, Id: id.number}
		})
	return err
}

func setOption[T uint8 | int32](id cmID, name uint32, value T) error {
	return setOptionAt(id, abi.RDMA_OPTION_ID, name, value)
}

func setOptionAt[T any](id cmID, level, name uint32, value T) error {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	return tell(id.channel, abi.RDMA_USER_CM_CMD_SET_OPTION, abi.RdmaUcmSetOption{
		Id: id.number, Level: level, Optname: name,
		Optval: pin(&pinner, &value), Optlen: uint32(unsafe.Sizeof(value)),
	})
}

func (id cmID) bind(local netip.AddrPort) error {
	raw, err := toSockaddr(local)
	if err != nil {
		return err
	}
	return tell(id.channel, abi.RDMA_USER_CM_CMD_BIND_IP, abi.RdmaUcmBindIp{Id: id.number, Addr: raw})
}

func (id cmID) listen() error {
	return tell(id.channel, abi.RDMA_USER_CM_CMD_LISTEN, abi.RdmaUcmListen{Id: id.number, Backlog: backlog})
}

// resolveTimeout outlasts the three seconds that ARP takes to give up.
const resolveTimeout = uint32(4 * time.Second / time.Millisecond)

func (id cmID) resolveAddress(peer netip.AddrPort) error {
	raw, err := toSockaddr(peer)
	if err != nil {
		return err
	}
	return tell(id.channel, abi.RDMA_USER_CM_CMD_RESOLVE_IP, abi.RdmaUcmResolveIp{Id: id.number, DstAddr: raw, TimeoutMs: resolveTimeout})
}

func (id cmID) resolveRoute() error {
	return tell(id.channel, abi.RDMA_USER_CM_CMD_RESOLVE_ROUTE, abi.RdmaUcmResolveRoute{Id: id.number, TimeoutMs: resolveTimeout})
}

func (id cmID) queryRoute() (*abi.RdmaUcmQueryRouteResp, error) {
	return ask[abi.RdmaUcmQueryRouteResp](id.file.Write, abi.RDMA_USER_CM_CMD_QUERY_ROUTE,
		func(response uint64) abi.RdmaUcmQuery { return abi.RdmaUcmQuery{Response: response, Id: id.number} })
}

// qpAttr returns what the queue pair needs to enter a state.
func (id cmID) qpAttr(state uint32) (*abi.IbUverbsQpAttr, error) {
	return ask[abi.IbUverbsQpAttr](id.file.Write, abi.RDMA_USER_CM_CMD_INIT_QP_ATTR,
		func(response uint64) abi.RdmaUcmInitQpAttr {
			return abi.RdmaUcmInitQpAttr{Response: response, Id: id.number, QpState: state}
		})
}

func encodeECE(ece uverbs.ECE) abi.RdmaUcmEce {
	return abi.RdmaUcmEce{VendorId: ece.Vendor, AttrMod: ece.Options}
}

func (id cmID) connect(param abi.RdmaUcmConnParam, ece uverbs.ECE) error {
	return tell(id.channel, abi.RDMA_USER_CM_CMD_CONNECT, abi.RdmaUcmConnect{Id: id.number, ConnParam: param, Ece: encodeECE(ece)})
}

// accept answers a request, whose events carry uid from then on.
func (id cmID) accept(uid uint64, param abi.RdmaUcmConnParam, ece uverbs.ECE) error {
	return tell(id.channel, abi.RDMA_USER_CM_CMD_ACCEPT, abi.RdmaUcmAccept{Id: id.number, Uid: uid, ConnParam: param, Ece: encodeECE(ece)})
}

// establish confirms the peer's acceptance, which is an ACCEPT with no parameters.
func (id cmID) establish() error { return id.accept(0, abi.RdmaUcmConnParam{}, uverbs.ECE{}) }

func (id cmID) reject(privateData []byte) error {
	body := abi.RdmaUcmReject{Id: id.number, PrivateDataLen: uint8(len(privateData))}
	copy(body.PrivateData[:], privateData)
	return tell(id.channel, abi.RDMA_USER_CM_CMD_REJECT, body)
}

func (id cmID) disconnect() error {
	return tell(id.channel, abi.RDMA_USER_CM_CMD_DISCONNECT, abi.RdmaUcmDisconnect{Id: id.number})
}
