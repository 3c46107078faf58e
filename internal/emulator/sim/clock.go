package sim

import (
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// The numbers of the pages that show the clock.
const (
	clockCounterPage = abi.MLX5_IB_MMAP_CORE_CLOCK << 8
	clockRulePage    = abi.MLX5_IB_MMAP_CLOCK_INFO << 8
)

// clockStart is when the clocks of all simulated adapters stood at zero.
var clockStart = time.Now()

func ticks() uint64 { return connectx.Ticks(time.Since(clockStart)) }

// showClock fills a page that has just been mapped. Nothing renews the rule, so it
// covers more bits of the counter than Linux's 41.
func (k *Kernel) showClock(ctx *context, number int64, page []byte) {
	if number == clockCounterPage {
		k.registers[extent.Of(page).Start] = &registerPage{ctx: ctx, bytes: page}
		return
	}
	const shift = 29
	copy(page, abi.Bytes(&abi.Mlx5IbClockInfo{
		Nsec: uint64(clockStart.UnixNano()), Mult: 1e6 << shift / connectx.ClockKHz, Shift: shift, Mask: 1<<63 - 1,
	}))
}

// tick brings the counter up to date. A provider calls the doorbell hook before it reads.
func (p *registerPage) tick() {
	atomic.StoreUint64((*uint64)(unsafe.Pointer(&p.bytes[0])), bits.ReverseBytes64(ticks()))
}
