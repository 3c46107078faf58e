package sim

import (
	"cmp"
	"math/bits"
	"slices"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/lists"
)

// context is an open uverbs file.
type context struct {
	file
	dev   *device
	holds int // the descriptor, and each mapping

	created    bool // by GET_CONTEXT
	gone       bool // with its device, or its last hold
	cqeVersion uint8

	handles     []handle
	firstFree   int // no handle below it is free
	uars        map[uint32]*connectx.UAR
	uarPages    int
	recordPages map[uint64]*recordPage
	eventFiles  []*eventFile
	defaultFile *eventFile // for asynchronous events
}

// object is what a handle names.
type object interface {
	// busy tells whether another object depends on this one.
	busy() bool
	free(*context)
}

type handle struct {
	kind uint16 // the kernel's object identifier
	object
}

func (k *Kernel) newContext(d *device) *context {
	ctx := &context{dev: d, holds: 1, uars: make(map[uint32]*connectx.UAR), recordPages: make(map[uint64]*recordPage)}
	k.install(ctx, &ctx.file, ctx.release)
	d.contexts = append(d.contexts, ctx)
	return ctx
}

// add gives an object the lowest free handle, so a stale handle soon names another.
func (ctx *context) add(kind uint16, o object) uint32 {
	for ctx.firstFree < len(ctx.handles) && ctx.handles[ctx.firstFree].object != nil {
		ctx.firstFree++
	}
	if ctx.firstFree == len(ctx.handles) {
		ctx.handles = append(ctx.handles, handle{})
	}
	ctx.handles[ctx.firstFree] = handle{kind, o}
	return uint32(ctx.firstFree)
}

func (ctx *context) object(kind uint16, id uint64) (object, error) {
	switch {
	case id >= uint64(len(ctx.handles)) || ctx.handles[id].object == nil:
		return nil, syscall.ENOENT
	case ctx.handles[id].kind != kind:
		return nil, syscall.EINVAL
	}
	return ctx.handles[id].object, nil
}

func lookUp[T object](ctx *context, kind uint16, id uint32) (T, error) {
	o, err := ctx.object(kind, uint64(id))
	found, _ := o.(T)
	return found, err
}

// destroy frees a handle. After the device's removal, that is all that is left to do.
func (ctx *context) destroy(id uint64) error {
	if o := ctx.handles[id].object; !ctx.gone {
		if o.busy() {
			return syscall.EBUSY
		}
		o.free(ctx)
	}
	ctx.handles[id], ctx.firstFree = handle{}, min(ctx.firstFree, int(id))
	return nil
}

func (ctx *context) release() {
	if ctx.holds--; ctx.holds == 0 {
		ctx.freeAll()
	}
}

// freeOrder has each kind of object before those that it depends on.
var freeOrder = []uint16{
	abi.UVERBS_OBJECT_MW, abi.UVERBS_OBJECT_QP, abi.UVERBS_OBJECT_AH, abi.UVERBS_OBJECT_SRQ,
	abi.UVERBS_OBJECT_MR, abi.UVERBS_OBJECT_CQ, abi.UVERBS_OBJECT_PD, abi.MLX5_IB_OBJECT_UAR,
}

func (ctx *context) freeAll() {
	if ctx.gone {
		return
	}
	ctx.gone = true
	for _, h := range slices.SortedStableFunc(slices.Values(ctx.handles), func(a, b handle) int {
		return cmp.Compare(slices.Index(freeOrder, a.kind), slices.Index(freeOrder, b.kind))
	}) {
		if h.object != nil {
			h.free(ctx)
		}
	}
	ctx.dev.contexts = lists.Without(ctx.dev.contexts, ctx)
}

// disassociate takes the device from under a process that still has it open.
func (ctx *context) disassociate() {
	ctx.freeAll()
	for _, f := range ctx.eventFiles {
		if f.async {
			f.push(queuedEvent{event: EventDeviceFatal})
		}
		f.ended = true
		f.ready.Broadcast()
	}
}

// getContext follows mlx5_ib_alloc_ucontext, for a library that allocates its own UARs.
func getContext(c *command) error {
	ctx, payload := c.ctx, c.in(abi.UVERBS_ATTR_UHW_IN)
	request := abi.Decode[abi.Mlx5IbAllocUcontextReqV2](payload)
	switch {
	case ctx.created || len(payload) < int(unsafe.Offsetof(request.MaxCqeVersion)):
		return syscall.EINVAL
	case request.Flags != 0 || request.CompMask != 0 || request.Reserved0 != 0 || request.Reserved1 != 0 || request.Reserved2 != 0:
		return syscall.EOPNOTSUPP
	case request.NumLowLatencyBfregs > (request.TotalNumBfregs+1)&^1-1:
		return syscall.EINVAL
	case request.LibCaps&abi.MLX5_LIB_CAP_DYN_UAR == 0:
		return syscall.EOPNOTSUPP
	}
	ctx.created = true
	if !ctx.dev.CQEVersion0 {
		ctx.cqeVersion = min(request.MaxCqeVersion, 1)
	}
	response := abi.Mlx5IbAllocUcontextResp{
		QpTabSize: connectx.MaxQPs, CacheLineSize: connectx.CacheLine, MaxSqDescSz: connectx.MaxSendEntry, MaxRqDescSz: connectx.MaxReceiveEntry,
		MaxSendWqebb: connectx.MaxQueueEntries, MaxRecvWr: connectx.MaxQueueEntries, MaxSrqRecvWr: connectx.MaxQueueEntries, NumPorts: 1,
		CqeVersion:  ctx.cqeVersion,
		CmdsSuppUhw: abi.MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | abi.MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
		LogUarSize:  uint32(bits.TrailingZeros(connectx.UARSize)), NumUarsPerPage: uint32(ctx.kernel.config.PageSize / connectx.UARSize),
	}
	response.ResponseLength = uint32(min(len(c.out(abi.UVERBS_ATTR_UHW_OUT)), len(abi.Bytes(&response))))
	response.ClockInfoVersions = 1 << abi.MLX5_IB_CLOCK_INFO_V1
	if ctx.kernel.config.PageSize == connectx.UARSize {
		response.CompMask |= abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET
	}
	if !ctx.dev.NoECE {
		response.CompMask |= abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE
	}
	if !ctx.dev.NoWriteCombining {
		response.BfRegSize = connectx.BlueFlameSize
	}
	put(c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(completionVectors))
	put(c, abi.UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, uint64(abi.IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS))
	put(c, abi.UVERBS_ATTR_UHW_OUT, response)
	return nil
}

const completionVectors = 4

func allocAsyncFile(c *command) error {
	f := c.ctx.newEventFile(true)
	if c.ctx.defaultFile == nil {
		c.ctx.defaultFile = f
	}
	c.find(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE).Data = uint64(f.fd)
	return nil
}

func createChannel(c *command, _ *abi.IbUverbsCreateCompChannel, response *abi.IbUverbsCreateCompChannelResp) error {
	response.Fd = uint32(c.ctx.newEventFile(false).fd)
	return nil
}
