package sim

import (
	"os"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// uarPage is the object that a context allocates and maps. A page that is larger
// than 4 KiB holds several user access regions.
type uarPage struct{ first, count uint32 }

func (*uarPage) busy() bool { return false }

func (p *uarPage) free(ctx *context) {
	ctx.uarPages--
	for id := range p.count {
		delete(ctx.uars, p.first+id)
	}
}

// firstMapPage is where the driver's range of dynamic offsets starts.
const firstMapPage = 9 << 8

var allocUARMethod = method{AllocUAR, allocUAR, []attrSpec{
	creates(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE),
	constant(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE),
	output[uint32](abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID),
	output[uint32](abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH),
	output[uint64](abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET),
}}

func allocUAR(c *command) error {
	ctx, k := c.ctx, c.ctx.kernel
	switch kind := get[uint64](c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE); {
	case kind != abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC && (kind != abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF || ctx.dev.NoWriteCombining):
		return syscall.EOPNOTSUPP
	case ctx.uarPages >= ctx.dev.UARs:
		return syscall.ENOMEM
	}
	page := &uarPage{count: uint32(k.config.PageSize / connectx.UARSize)}
	k.lastUAR += page.count
	page.first = k.lastUAR
	for id := range page.count {
		ctx.uars[page.first+id] = ctx.dev.adapter.NewUAR()
	}
	ctx.uarPages++
	c.created(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, abi.MLX5_IB_OBJECT_UAR, page)
	put(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, page.first)
	put(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, uint32(k.config.PageSize))
	put(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, uint64(firstMapPage*k.config.PageSize)+uint64(page.first)*connectx.UARSize)
	return nil
}

// Map maps a UAR page, or one of the clock. The mapping keeps the context alive, as it keeps the file.
func (ctx *context) Map(offset int64, length int, access sys.MapAccess) (registers []byte, err error) {
	k := ctx.kernel
	err = ctx.do(func() error {
		if err := k.syscalls.Decide(MapFile); err != nil {
			return os.NewSyscallError("mmap", err)
		}
		page := k.config.PageSize
		first := uint32((offset - int64(firstMapPage*page)) / connectx.UARSize)
		number := offset / int64(page)
		ofClock := number == clockRulePage || number == clockCounterPage
		switch {
		case ctx.gone:
			return os.NewSyscallError("mmap", syscall.EIO)
		case offset%int64(page) != 0 || extent.RoundUp(length, page) != page || ctx.uars[first] == nil && !ofClock:
			return os.NewSyscallError("mmap", syscall.EINVAL)
		case ofClock && access != sys.ReadOnly:
			return os.NewSyscallError("mmap", syscall.EPERM)
		}
		m, err := k.mapPages(page)
		if err != nil {
			return err
		}
		m.device, registers = ctx, m.bytes[:length:length]
		ctx.holds++
		if ofClock {
			k.showClock(ctx, number, m.bytes)
			return nil
		}
		for i := range page / connectx.UARSize {
			region := &registerPage{ctx: ctx, uar: ctx.uars[first+uint32(i)], bytes: m.bytes[i*connectx.UARSize:][:connectx.UARSize]}
			k.registers[extent.Of(region.bytes).Start] = region
		}
		return nil
	})
	return registers, err
}
