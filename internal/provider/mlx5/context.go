// Package mlx5 drives ConnectX adapters. The kernel creates the queues; after
// that a post or poll is only loads and stores to rings, doorbell records and
// the adapter's registers. Everything that the adapter reads or writes is
// big-endian, and command payloads are in host order.
package mlx5

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// Driver is the mlx5 provider.
var Driver = provider.Driver{
	Name:   "mlx5",
	ID:     abi.RDMA_DRIVER_MLX5,
	MinABI: abi.MLX5_IB_UVERBS_ABI_VERSION,
	MaxABI: abi.MLX5_IB_UVERBS_ABI_VERSION,
	Open:   open,
}

// The kernel checks these two counts, although it allocates no registers in
// advance for a context that asks for them one page at a time.
const (
	legacyRegisters           = 16
	legacyLowLatencyRegisters = 4
)

// context is the provider's state for one open device.
type context struct {
	limits limits
	// namesByIndex is true if completions carry an index that we chose for the
	// queue pair (CQE version 1), and false if only its number.
	namesByIndex bool
	hasECE       bool
	// hook is nil on an adapter.
	hook sys.DoorbellHook

	memory    allocator
	registers registers
	pairs     pairTable
	clock     clock
}

func open(device provider.Device, getContext provider.Command) (provider.Context, error) {
	if !hasDoorbell {
		return nil, fmt.Errorf("mlx5 needs amd64 or arm64, not %s: %w", runtime.GOARCH, errors.ErrUnsupported)
	}
	request := abi.Mlx5IbAllocUcontextReqV2{
		TotalNumBfregs:      legacyRegisters,
		NumLowLatencyBfregs: legacyLowLatencyRegisters,
		MaxCqeVersion:       1,
		LibCaps:             abi.MLX5_LIB_CAP_4K_UAR | abi.MLX5_LIB_CAP_DYN_UAR,
	}
	var response abi.Mlx5IbAllocUcontextResp
	if err := getContext(abi.Bytes(&request), abi.Bytes(&response)); err != nil {
		return nil, err
	}
	if response.TotBfregs != 0 {
		return nil, fmt.Errorf("this kernel's mlx5 driver cannot allocate doorbell pages on demand; use a newer kernel: %w", errors.ErrUnsupported)
	}
	c := &context{
		limits:       newLimits(&response),
		namesByIndex: response.CqeVersion != 0,
		hasECE:       response.CompMask&abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE != 0,
		hook:         device.Kernel.DoorbellHook(),
		memory:       allocator{device: device, lineSize: max(int(response.CacheLineSize), minCacheLine)},
	}
	c.clock.init(device, &response)
	if err := c.registers.open(device, &response); err != nil {
		return nil, err
	}
	return c, nil
}

// AllocPD leaves room for the domain's number, which the kernel insists on.
func (*context) AllocPD(alloc provider.Command) error {
	var response abi.Mlx5IbAllocPdResp
	return alloc(nil, abi.Bytes(&response))
}

// Close lets go of the mapped pages. The kernel frees them with the file.
func (c *context) Close() error { return errors.Join(c.registers.close(), c.clock.close()) }
