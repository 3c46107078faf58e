package sim

import (
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// cmCommand is one write to rdma_cm.
type cmCommand struct {
	cm   *connectionManager
	file *cmFile
	body []byte
	room int // for the response
}

// reply writes a response, of which the caller must have room for the first least bytes.
// Inlined, its copy to a bare address crashes the compiler of Go 1.26.
//
//go:noinline
func (c *cmCommand) reply(address uint64, response []byte, least uintptr) error {
	switch {
	case c.room < int(least):
		return syscall.ENOSPC
	case address == 0:
		return syscall.EFAULT
	}
	copy(userBytes(address, min(c.room, len(response))), response)
	return nil
}

// cmHandler adapts a command. CONNECT and ACCEPT may leave out their last field.
func cmHandler[Request any](call Syscall, optional uintptr, run func(*cmCommand, *Request) error) func(*cmCommand) error {
	return func(c *cmCommand) error {
		if uintptr(len(c.body)) < sizeOf[Request]()-optional {
			return syscall.EINVAL
		}
		// Only a GET_EVENT that finds an event counts, since the others depend on timing.
		if call != CMGetEvent || len(c.file.events) > 0 {
			if err := c.cm.kernel.syscalls.Decide(call); err != nil {
				return err
			}
		}
		request := abi.Decode[Request](c.body)
		return run(c, &request)
	}
}

var cmCommands = map[uint32]func(*cmCommand) error{
	abi.RDMA_USER_CM_CMD_CREATE_ID:     cmHandler(CMCreateID, 0, createID),
	abi.RDMA_USER_CM_CMD_DESTROY_ID:    cmHandler(CMDestroyID, 0, destroyID),
	abi.RDMA_USER_CM_CMD_SET_OPTION:    cmHandler(CMSetOption, 0, setOption),
	abi.RDMA_USER_CM_CMD_MIGRATE_ID:    cmHandler(CMMigrateID, 0, migrateID),
	abi.RDMA_USER_CM_CMD_GET_EVENT:     cmHandler(CMGetEvent, 0, getEvent),
	abi.RDMA_USER_CM_CMD_BIND_IP:       cmHandler(CMBind, 0, bindIP),
	abi.RDMA_USER_CM_CMD_RESOLVE_IP:    cmHandler(CMResolveAddr, 0, resolveIP),
	abi.RDMA_USER_CM_CMD_RESOLVE_ROUTE: cmHandler(CMResolveRoute, 0, resolveRoute),
	abi.RDMA_USER_CM_CMD_QUERY_ROUTE:   cmHandler(CMQuery, 0, queryRoute),
	abi.RDMA_USER_CM_CMD_LISTEN:        cmHandler(CMListen, 0, listen),
	abi.RDMA_USER_CM_CMD_INIT_QP_ATTR:  cmHandler(CMInitQPAttr, 0, initQPAttr),
	abi.RDMA_USER_CM_CMD_CONNECT:       cmHandler(CMConnect, sizeOf[abi.RdmaUcmEce](), connect),
	abi.RDMA_USER_CM_CMD_ACCEPT:        cmHandler(CMAccept, sizeOf[abi.RdmaUcmEce](), accept),
	abi.RDMA_USER_CM_CMD_REJECT:        cmHandler(CMReject, 0, reject),
	abi.RDMA_USER_CM_CMD_DISCONNECT:    cmHandler(CMDisconnect, 0, disconnect),
}

func (f *cmFile) Write(message []byte) error {
	return f.do(func() error { return f.run(message) })
}

func (f *cmFile) WriteWhenReadable(message []byte) error {
	return f.await(func() error { return f.run(message) })
}

func (f *cmFile) run(message []byte) error {
	header := abi.Decode[abi.RdmaUcmCmdHdr](message)
	start := int(unsafe.Sizeof(header))
	if len(message) < start+int(header.In) || header.Cmd > abi.RDMA_USER_CM_CMD_JOIN_MCAST {
		return syscall.EINVAL
	}
	handler, known := cmCommands[header.Cmd]
	if !known {
		return syscall.ENOSYS
	}
	return handler(&cmCommand{&f.kernel.cm, f, message[start:][:header.In], int(header.Out)})
}

func createID(c *cmCommand, request *abi.RdmaUcmCreateId) error {
	if request.Ps != abi.RDMA_PS_TCP {
		return syscall.EINVAL
	}
	id := c.cm.newID(c.file, request.Uid)
	err := c.reply(request.Response, abi.Bytes(&id.number), unsafe.Sizeof(id.number))
	if err != nil {
		c.cm.destroy(id)
	}
	return err
}

func destroyID(c *cmCommand, request *abi.RdmaUcmDestroyId) error {
	id, err := c.file.find(request.Id)
	if id == nil {
		return err
	}
	if err := c.reply(request.Response, abi.Bytes(&id.reported), unsafe.Sizeof(id.reported)); err != nil {
		return err
	}
	c.cm.destroy(id)
	return nil
}

func setOption(c *cmCommand, request *abi.RdmaUcmSetOption) error {
	const byteOption, intOption = 1, 4
	id, err := c.file.find(request.Id)
	switch {
	case err != nil:
		return err
	case request.Level == abi.RDMA_OPTION_IB && request.Optname == abi.RDMA_OPTION_IB_PATH && request.Optval != 0:
		return c.cm.setPath(id, new(abi.Decode[abi.IbPathRecData](userBytes(request.Optval, int(request.Optlen)))))
	case request.Level != abi.RDMA_OPTION_ID || request.Optname > abi.RDMA_OPTION_ID_ACK_TIMEOUT:
		return syscall.ENOSYS
	case request.Optval == 0:
		return syscall.EFAULT
	case request.Optlen > intOption:
		return syscall.EINVAL
	}
	value := userBytes(request.Optval, int(request.Optlen))
	switch name, on := request.Optname, !allZero(value); {
	case name == abi.RDMA_OPTION_ID_TOS && len(value) == byteOption:
		id.class = value[0]
	case name == abi.RDMA_OPTION_ID_ACK_TIMEOUT && len(value) == byteOption:
		id.ackTimeout = value[0]
	case name == abi.RDMA_OPTION_ID_REUSEADDR && len(value) == intOption && (id.state == cmIdle || on && id.state != cmListening):
		id.reuse = on
	case name == abi.RDMA_OPTION_ID_AFONLY && len(value) == intOption && id.state <= cmBound:
		id.oneFamily, id.familyChosen = on, true
	default:
		return syscall.EINVAL
	}
	return nil
}
