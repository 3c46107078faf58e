package fakemlx5

import (
	"net/netip"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
)

const (
	uarSize       = 4096
	blueFlameSize = 512
	maxEntrySize  = 512
	maxRing       = 1 << 15
	eceOptions    = 1<<28 | 0x5a5a

	portActive, mtu4096            = 4, 5
	linkInfiniBand, linkEthernet   = 1, 2
	mellanox, connectX5, atomicHCA = 0x2c9, 4119, 1

	driverIn, driverOut = abi.UVERBS_ATTR_UHW_IN, abi.UVERBS_ATTR_UHW_OUT
	coreIn, coreOut     = abi.UVERBS_ATTR_CORE_IN, abi.UVERBS_ATTR_CORE_OUT
)

// GIDIndex is that of the port's one GID.
const GIDIndex = 3

type method struct{ object, method uint16 }

func (k *Kernel) run(c *command) error {
	if k.query(c) {
		return nil
	}
	err := k.change(c)
	if err == nil && c.shown != nil {
		k.log = c.appendLine(k.log)
	}
	return err
}

func writeCommand(c *command) uint32 { return get[uint32](c, abi.UVERBS_ATTR_WRITE_CMD) }

// query answers the commands that each library issues when it sees fit.
func (k *Kernel) query(c *command) bool {
	gid := abi.IbUverbsGidEntry{
		Gid: abi.Decode[[2]uint64](netip.MustParseAddr("2001:db8::1").AsSlice()), GidIndex: GIDIndex, PortNum: 1, GidType: abi.IB_UVERBS_GID_TYPE_ROCE_V2,
	}
	port := abi.IbUverbsQueryPortResp{State: portActive, MaxMtu: mtu4096, ActiveMtu: mtu4096, GidTblLen: GIDIndex + 1, LinkLayer: linkEthernet, MaxMsgSz: MaxMessage}
	if k.shape.InfiniBand {
		port.LinkLayer, gid.GidType = linkInfiniBand, abi.IB_UVERBS_GID_TYPE_IB
	}
	switch (method{c.object, c.method}) {
	case method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT}:
		put(c, abi.UVERBS_ATTR_QUERY_PORT_RESP, port)
	case method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_ENTRY}:
		put(c, abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, gid)
	case method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE}:
		put(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, gid)
		put(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64(1))
	case method{abi.UVERBS_OBJECT_ASYNC_EVENT, abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC}:
		c.give(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, uint32(k.newFile().fd))
	case method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE}:
		if writeCommand(c)&^abi.IB_USER_VERBS_CMD_FLAG_EXTENDED != abi.IB_USER_VERBS_CMD_QUERY_DEVICE || c.attrs[coreOut] == nil {
			return false
		}
		k.queryDevice(c)
	default:
		return false
	}
	return true
}

func (k *Kernel) queryDevice(c *command) {
	const many = 1 << 22
	response := abi.IbUverbsExQueryDeviceResp{ResponseLength: uint32(c.attrs[coreOut].Len), Base: abi.IbUverbsQueryDeviceResp{
		VendorId: mellanox, VendorPartId: connectX5, PhysPortCnt: 1, AtomicCap: atomicHCA, DeviceCapFlags: abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B,
		MaxQpWr: maxRing, MaxSrqWr: maxRing - 1, MaxSge: 30, MaxSrqSge: 31, MaxCqe: many - 1, MaxMw: many, MaxQpRdAtom: 16, MaxQpInitRdAtom: 16,
	}}
	if k.shape.Extras {
		response.HcaCoreClock, response.CqModerationCaps = 156_250, abi.IbUverbsCqModerationCaps{MaxCqModerationCount: 1<<16 - 1, MaxCqModerationPeriod: 1<<12 - 1}
	}
	put(c, coreOut, response)
	put(c, driverOut, abi.Mlx5IbQueryDeviceResp{ResponseLength: 8})
}

func (k *Kernel) change(c *command) error {
	switch (method{c.object, c.method}) {
	case method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE}:
		return k.invoke(c)
	case method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT}:
		return k.getContext(c)
	case method{abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC}:
		return k.allocUAR(c)
	case method{abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE}:
		return k.createCQ(c)
	case method{abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE}:
		return k.createQP(c)
	case method{abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_CREATE}:
		k.createSRQ(c)
	case method{abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_REG_DMABUF_MR}:
		c.give(abi.UVERBS_ATTR_REG_DMABUF_MR_HANDLE, 0xdb)
		put(c, abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, uint32(0xdb01))
		put(c, abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, uint32(0xdb02))
	case method{abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY}:
		put(c, abi.UVERBS_ATTR_DESTROY_CQ_RESP, k.CQs[get[uint32](c, abi.UVERBS_ATTR_DESTROY_CQ_HANDLE)].events)
	case method{abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY}, method{abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_DESTROY}:
		put(c, abi.UVERBS_ATTR_DESTROY_QP_RESP, uint32(0)) // the same id for both
	case method{abi.UVERBS_OBJECT_PD, abi.UVERBS_METHOD_PD_DESTROY}, method{abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY},
		method{abi.UVERBS_OBJECT_MW, abi.UVERBS_METHOD_MW_DESTROY}, method{abi.UVERBS_OBJECT_AH, abi.UVERBS_METHOD_AH_DESTROY},
		method{abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_DESTROY}:
	default:
		return syscall.EPROTONOSUPPORT
	}
	return nil
}

func (k *Kernel) getContext(c *command) error {
	request := get[abi.Mlx5IbAllocUcontextReqV2](c, driverIn)
	if request.Flags != 0 { // libmlx5 tries DEVX first
		return syscall.EINVAL
	}
	response := abi.Mlx5IbAllocUcontextResp{
		QpTabSize: 1 << 24, CacheLineSize: 64, NumPorts: 1, MaxSqDescSz: maxEntrySize, MaxRqDescSz: maxEntrySize,
		MaxSendWqebb: maxRing, MaxRecvWr: maxRing, MaxSrqRecvWr: maxRing, LogUarSize: 12, NumUarsPerPage: uint32(k.PageSize() / uarSize),
		ResponseLength: uint32(c.attrs[driverOut].Len), CmdsSuppUhw: abi.MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | abi.MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
	}
	if !k.shape.NoWriteCombining {
		response.BfRegSize = blueFlameSize
	}
	if k.shape.Extras {
		response.CompMask, response.ClockInfoVersions = abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE, 1<<abi.MLX5_IB_CLOCK_INFO_V1
	}
	if !k.shape.CQEVersion0 {
		response.CqeVersion = request.MaxCqeVersion
	}
	put(c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(1))
	put(c, abi.UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, uint64(abi.IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS))
	put(c, driverOut, response)
	c.hide(abi.UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT)
	return nil
}

func (k *Kernel) allocUAR(c *command) error {
	if k.shape.NoWriteCombining && get[uint64](c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE) == abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF {
		return syscall.EOPNOTSUPP
	}
	page, err := k.MapAnonymous(k.PageSize())
	if err != nil {
		return err
	}
	offset := len(k.uarPages) * len(page)
	c.give(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, uint32(len(k.uarPages)))
	put(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, uint64(offset))
	put(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, uint32(len(page)))
	put(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, k.shape.FirstUAR+uint32(offset/uarSize))
	k.uarPages = append(k.uarPages, page)
	return nil
}

// uar returns the registers that have an id, or nil.
func (k *Kernel) uar(id uint32) []byte {
	offset := int(id-k.shape.FirstUAR) * uarSize
	if index := offset / k.PageSize(); index < len(k.uarPages) {
		return k.uarPages[index][offset%k.PageSize():][:uarSize]
	}
	return nil
}

// invoke runs a write command. Most begin with an address that ioctl ignores.
func (k *Kernel) invoke(c *command) error {
	number := writeCommand(c)
	handle := k.handles[number]
	key := (0x1000*number+handle)<<8 | 0x42
	switch number {
	case abi.IB_USER_VERBS_CMD_QUERY_DEVICE: // how libibverbs probes for this method
		return syscall.ENOSPC
	case abi.IB_USER_VERBS_CMD_ALLOC_PD:
		c.hide(coreIn)
		put(c, coreOut, handle)
		put(c, driverOut, handle)
	case abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		c.hide(coreIn)
		put(c, coreOut, uint32(k.newFile().fd))
	case abi.IB_USER_VERBS_CMD_REG_MR:
		request := get[abi.IbUverbsRegMr](c, coreIn)
		request.Response, request.Start, request.HcaVa = 0, 0, request.HcaVa-request.Start
		c.show(coreIn, request)
		put(c, coreOut, abi.IbUverbsRegMrResp{MrHandle: handle, Lkey: key, Rkey: key})
	case abi.IB_USER_VERBS_CMD_ALLOC_MW:
		request := get[abi.IbUverbsAllocMw](c, coreIn)
		request.Response = 0
		c.show(coreIn, request)
		put(c, coreOut, abi.IbUverbsAllocMwResp{MwHandle: handle, Rkey: key})
	case abi.IB_USER_VERBS_CMD_CREATE_AH:
		c.show(coreIn, get[abi.IbUverbsCreateAh](c, coreIn).Attr)
		put(c, coreOut, handle)
		put(c, driverOut, abi.Mlx5IbCreateAhResp{ResponseLength: 10, Dmac: [6]uint8{2, 0, 0xaa, 0xbb, 0xcc, uint8(handle)}})
		if k.shape.InfiniBand { // where libmlx5 does not ask
			c.shown = nil
		}
	case abi.IB_USER_VERBS_CMD_MODIFY_QP:
		c.show(coreIn, get[abi.IbUverbsModifyQp](c, coreIn))
	case abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_MODIFY_QP:
		request := get[abi.Mlx5IbModifyQp](c, driverIn)
		c.show(coreIn, get[abi.IbUverbsExModifyQp](c, coreIn))
		c.show(driverIn, request)
		put(c, coreOut, abi.IbUverbsExModifyQpResp{})
		put(c, driverOut, abi.Mlx5IbModifyQpResp{EceOptions: request.EceOptions & eceOptions})
	case abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_MODIFY_CQ:
		c.show(coreIn, get[abi.IbUverbsExModifyCq](c, coreIn))
	default:
		return syscall.EOPNOTSUPP
	}
	k.handles[number]++
	return nil
}

// MaxMessage is the longest message of the port.
const MaxMessage = 1 << 30
