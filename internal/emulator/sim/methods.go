package sim

import (
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

type methodID struct{ object, method uint16 }

func sizeOf[T any]() uintptr {
	var v T
	return unsafe.Sizeof(v)
}

func input[T any](id uint16) attrSpec {
	return attrSpec{id: id, kind: pointerIn, min: sizeOf[T](), max: sizeOf[T]()}
}

func output[T any](id uint16) attrSpec {
	return attrSpec{id: id, kind: pointerOut, min: sizeOf[T](), max: sizeOf[T]()}
}

// growing is a structure of which the caller may know a later, longer form.
func growing(s attrSpec) attrSpec {
	s.max = anyLength
	return s
}

func constant(id uint16) attrSpec { return input[uint64](id) }
func flags(id uint16) attrSpec {
	return attrSpec{id: id, kind: pointerIn, min: 4, max: 8, optional: true}
}
func creates(id uint16) attrSpec       { return attrSpec{id: id, kind: newObject} }
func uses(id, object uint16) attrSpec  { return attrSpec{id: id, kind: objectIn, object: object} }
func asyncEventsTo(id uint16) attrSpec { return attrSpec{id: id, kind: asyncFileIn, optional: true} }
func completionsTo(id uint16) attrSpec { return attrSpec{id: id, kind: channelIn, optional: true} }

var (
	driverIn  = growing(input[struct{}](abi.UVERBS_ATTR_UHW_IN)).orNone()
	driverOut = growing(output[struct{}](abi.UVERBS_ATTR_UHW_OUT)).orNone()
)

// destroyer is the method that frees the object in one attribute.
func destroyer(call Syscall, id, object uint16) method {
	return method{call, func(c *command) error { return c.ctx.destroy(c.find(id).Data) }, []attrSpec{uses(id, object)}}
}

// queueDestroyer is a destroyer that also reports how many events were read.
func queueDestroyer[Q object, R any](call Syscall, id, object, responseID uint16, report func(Q) R) method {
	return method{call, func(c *command) error {
		queue := named[Q](c, id)
		if err := c.ctx.destroy(c.find(id).Data); err != nil {
			return err
		}
		put(c, responseID, report(queue))
		return nil
	}, []attrSpec{uses(id, object), output[R](responseID)}}
}

var methods = map[methodID]method{
	{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE}: {AnySyscall, invokeWrite, []attrSpec{
		constant(abi.UVERBS_ATTR_WRITE_CMD),
		growing(input[uint32](abi.UVERBS_ATTR_CORE_IN)).orNone(),
		growing(output[struct{}](abi.UVERBS_ATTR_CORE_OUT)).orNone(),
		driverIn, driverOut,
	}},
	{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT}: {GetContext, getContext, []attrSpec{
		output[uint32](abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS).orNone(),
		output[uint64](abi.UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT).orNone(),
		driverIn, driverOut,
	}},
	{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT}: {QueryPort, queryPort, []attrSpec{
		constant(abi.UVERBS_ATTR_QUERY_PORT_PORT_NUM),
		growing(output[abi.IbUverbsQueryPortRespEx](abi.UVERBS_ATTR_QUERY_PORT_RESP)),
	}},
	{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE}: {QueryGID, queryGIDTable, []attrSpec{
		constant(abi.UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE),
		flags(abi.UVERBS_ATTR_QUERY_GID_TABLE_FLAGS),
		growing(output[struct{}](abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES)),
		output[uint64](abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES),
	}},
	{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_ENTRY}: {QueryGID, queryGIDEntry, []attrSpec{
		constant(abi.UVERBS_ATTR_QUERY_GID_ENTRY_PORT),
		constant(abi.UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX),
		flags(abi.UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS),
		growing(output[abi.IbUverbsGidEntry](abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY)),
	}},
	{abi.UVERBS_OBJECT_ASYNC_EVENT, abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC}: {AllocAsync, allocAsyncFile, []attrSpec{
		creates(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE),
	}},

	{abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC}: allocUARMethod,
	{abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE}:        createCQMethod,
	{abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE}:        createQPMethod,
	{abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_CREATE}:      createSRQMethod,

	{abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_DESTROY}: destroyer(DestroyUAR, abi.MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE, abi.MLX5_IB_OBJECT_UAR),
	{abi.UVERBS_OBJECT_PD, abi.UVERBS_METHOD_PD_DESTROY}:         destroyer(DestroyPD, abi.UVERBS_ATTR_DESTROY_PD_HANDLE, abi.UVERBS_OBJECT_PD),
	{abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY}:         destroyer(DestroyMR, abi.UVERBS_ATTR_DESTROY_MR_HANDLE, abi.UVERBS_OBJECT_MR),
	{abi.UVERBS_OBJECT_MW, abi.UVERBS_METHOD_MW_DESTROY}:         destroyer(DestroyMW, abi.UVERBS_ATTR_DESTROY_MW_HANDLE, abi.UVERBS_OBJECT_MW),
	{abi.UVERBS_OBJECT_AH, abi.UVERBS_METHOD_AH_DESTROY}:         destroyer(DestroyAH, abi.UVERBS_ATTR_DESTROY_AH_HANDLE, abi.UVERBS_OBJECT_AH),

	{abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY}: queueDestroyer(
		DestroyCQ, abi.UVERBS_ATTR_DESTROY_CQ_HANDLE, abi.UVERBS_OBJECT_CQ, abi.UVERBS_ATTR_DESTROY_CQ_RESP,
		func(c *cq) abi.IbUverbsDestroyCqResp {
			return abi.IbUverbsDestroyCqResp{CompEventsReported: c.completions.reported, AsyncEventsReported: c.events.count.reported}
		}),
	{abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY}: queueDestroyer(
		DestroyQP, abi.UVERBS_ATTR_DESTROY_QP_HANDLE, abi.UVERBS_OBJECT_QP, abi.UVERBS_ATTR_DESTROY_QP_RESP,
		func(q *qp) uint32 { return q.events.count.reported }),
	{abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_DESTROY}: queueDestroyer(
		DestroySRQ, abi.UVERBS_ATTR_DESTROY_SRQ_HANDLE, abi.UVERBS_OBJECT_SRQ, abi.UVERBS_ATTR_DESTROY_SRQ_RESP,
		func(s *srq) uint32 { return s.events.count.reported }),
}

// written adapts a command of the older write interface, which INVOKE_WRITE carries.
func written[Request, Response any](call Syscall, run func(*command, *Request, *Response) error) func(*command) error {
	return func(c *command) error {
		in, out := c.in(abi.UVERBS_ATTR_CORE_IN), c.out(abi.UVERBS_ATTR_CORE_OUT)
		if uintptr(len(in)) < sizeOf[Request]() || uintptr(len(out)) < sizeOf[Response]() {
			return syscall.ENOSPC
		}
		if !allZero(in[sizeOf[Request]():]) {
			return syscall.EOPNOTSUPP
		}
		if err := c.ctx.admit(call); err != nil {
			return err
		}
		request, response := abi.Decode[Request](in), new(Response)
		clear(out)
		if err := run(c, &request, response); err != nil {
			return err
		}
		put(c, abi.UVERBS_ATTR_CORE_OUT, *response)
		return nil
	}
}

// noResponse is the response of a command that has none.
type noResponse = struct{}

var writeCommands = map[uint64]func(*command) error{
	abi.IB_USER_VERBS_CMD_QUERY_DEVICE:        written(QueryDevice, queryDevice),
	abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: written(CreateChannel, createChannel),
	abi.IB_USER_VERBS_CMD_ALLOC_PD:            written(AllocPD, allocPD),
	abi.IB_USER_VERBS_CMD_REG_MR:              written(RegisterMR, registerRegion),
	abi.IB_USER_VERBS_CMD_ALLOC_MW:            written(AllocMW, allocWindow),
	abi.IB_USER_VERBS_CMD_CREATE_AH:           written(CreateAH, createAH),
	abi.IB_USER_VERBS_CMD_MODIFY_QP:           written(ModifyQP, modifyQP),
	abi.IB_USER_VERBS_CMD_QUERY_QP:            written(QueryQP, queryQP),
	abi.IB_USER_VERBS_CMD_MODIFY_SRQ:          written(ModifySRQ, modifySRQ),
	abi.IB_USER_VERBS_CMD_QUERY_SRQ:           written(QuerySRQ, querySRQ),
	abi.IB_USER_VERBS_CMD_ATTACH_MCAST:        written(Multicast, attachGroup),
	abi.IB_USER_VERBS_CMD_DETACH_MCAST:        written(Multicast, detachGroup),

	abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE: written(QueryDevice, queryDeviceExtended),
	abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_MODIFY_QP:    written(ModifyQP, modifyQPExtended),
	abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_MODIFY_CQ:    written(ModifyCQ, modifyCQ),
}

func invokeWrite(c *command) error {
	run, known := writeCommands[get[uint64](c, abi.UVERBS_ATTR_WRITE_CMD)]
	if !known {
		return syscall.EOPNOTSUPP
	}
	return run(c)
}
