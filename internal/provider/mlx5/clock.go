package mlx5

import (
	"errors"
	"fmt"
	"math/bits"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// mapCommandShift places a command in the page number of a mapping.
const mapCommandShift = 8

var (
	errNoClock   = fmt.Errorf("%w: the driver does not tell the rate of the device's clock", errors.ErrUnsupported)
	errNoCounter = fmt.Errorf("%w: the driver shows the device's clock only on hosts with 4 KiB pages", errors.ErrUnsupported)
)

// clock is the adapter's counter of ticks, and the kernel's rule for turning those into
// time. It maps each at its first use, and is safe for concurrent use.
type clock struct {
	device              provider.Device
	hasRule, hasCounter bool
	counterOffset       uintptr

	mu            sync.Mutex
	rule, counter *provider.Mapping
}

func (c *clock) init(device provider.Device, response *abi.Mlx5IbAllocUcontextResp) {
	c.device, c.counterOffset = device, uintptr(response.HcaCoreClockOffset)%uarSize
	c.hasRule = response.ClockInfoVersions&(1<<abi.MLX5_IB_CLOCK_INFO_V1) != 0
	c.hasCounter = response.CompMask&abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET != 0
}

func (c *clock) page(page **provider.Mapping, command int64) (_ unsafe.Pointer, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if *page == nil {
		size := c.device.Kernel.PageSize()
		if *page, err = c.device.MapFile(command<<mapCommandShift*int64(size), size, sys.ReadOnly); err != nil {
			return nil, fmt.Errorf("map the device's clock: %w", err)
		}
	}
	return (*page).Base(), nil
}

func (c *clock) sharedRule() (*abi.Mlx5IbClockInfo, error) {
	if !c.hasRule {
		return nil, errNoClock
	}
	page, err := c.page(&c.rule, abi.MLX5_IB_MMAP_CLOCK_INFO)
	return (*abi.Mlx5IbClockInfo)(page), err
}

// close keeps the mappings, so that their addresses stay valid.
func (c *clock) close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return errors.Join(c.rule.Release(), c.counter.Release())
}

// Now implements provider.Clock.
func (c *context) Now() (time.Time, error) {
	shared, err := c.clock.sharedRule()
	if err != nil {
		return time.Time{}, err
	}
	if !c.clock.hasCounter {
		return time.Time{}, errNoCounter
	}
	page, err := c.clock.page(&c.clock.counter, abi.MLX5_IB_MMAP_CORE_CLOCK)
	if err != nil {
		return time.Time{}, err
	}
	counter := (*[2]uint32)(unsafe.Add(page, c.clock.counterOffset))
	if c.hook != nil {
		c.hook(unsafe.Pointer(counter), 0)
	}
	rule := readRule(shared)
	now := rule.time(readCounter(counter))
	runtime.KeepAlive(c)
	return now, nil
}

// readCounter reads again if the low word has carried into the high one meanwhile.
func readCounter(counter *[2]uint32) uint64 {
	for {
		high, low := atomic.LoadUint32(&counter[0]), atomic.LoadUint32(&counter[1])
		if atomic.LoadUint32(&counter[0]) == high {
			return join(bits.ReverseBytes32(high), bits.ReverseBytes32(low))
		}
	}
}

// clockRule says that the counter stood at Cycles at the time Nsec, and that a tick
// lasts Mult >> Shift nanoseconds. The kernel renews it before the bits in Mask wrap.
type clockRule abi.Mlx5IbClockInfo

// readRule copies the kernel's rule between two of its changes.
func readRule(shared *abi.Mlx5IbClockInfo) clockRule {
	for {
		rule := clockRule{
			Sign: atomic.LoadUint32(&shared.Sign), Nsec: atomic.LoadUint64(&shared.Nsec), Cycles: atomic.LoadUint64(&shared.Cycles),
			Frac: atomic.LoadUint64(&shared.Frac), Mult: atomic.LoadUint32(&shared.Mult), Shift: shared.Shift, Mask: shared.Mask,
		}
		if rule.Sign&abi.MLX5_IB_CLOCK_INFO_KERNEL_UPDATING == 0 && rule.Sign == atomic.LoadUint32(&shared.Sign) {
			return rule
		}
	}
}

// time takes ticks for the nearer of its two readings, before the rule's or after.
// It computes in 128 bits: 64 overflow for a completion that has waited some seconds.
func (r *clockRule) time(ticks uint64) time.Time {
	nanoseconds := func(high, low uint64) int64 { return int64(high<<(64-r.Shift) | low>>r.Shift) }
	if ahead := (ticks - r.Cycles) & r.Mask; ahead <= r.Mask/2 {
		high, low := bits.Mul64(ahead, uint64(r.Mult))
		low, carry := bits.Add64(low, r.Frac, 0)
		return time.Unix(0, int64(r.Nsec)+nanoseconds(high+carry, low))
	}
	high, low := bits.Mul64((r.Cycles-ticks)&r.Mask, uint64(r.Mult))
	low, borrow := bits.Sub64(low, r.Frac, 0)
	return time.Unix(0, int64(r.Nsec)-nanoseconds(high-borrow, low))
}
