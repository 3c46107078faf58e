// Package rxe drives Soft-RoCE, the kernel's RDMA device in software. The
// kernel owns the rings and we map them: polling and posting a receive are
// loads and stores, and a batch of sends costs one system call.
package rxe

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
)

// On 64-bit systems the driver has only ever had this version.
const abiVersion = 2

// Driver is the provider for rdma_rxe.
var Driver = provider.Driver{Name: "rxe", ID: abi.RDMA_DRIVER_RXE, MinABI: abiVersion, MaxABI: abiVersion, Open: open}

type context struct {
	device provider.Device
	qps    sync.Map // by number, for the completions that report a failure
	windows
}

func open(device provider.Device, getContext provider.Command) (provider.Context, error) {
	if err := getContext(nil, nil); err != nil {
		return nil, err
	}
	return &context{device: device}, nil
}

func (*context) AllocPD(alloc provider.Command) error { return alloc(nil, nil) }
func (*context) Close() error                         { return nil }

// addressHandle names an address that the kernel keeps.
type addressHandle struct {
	gate    provider.Gate
	context *context
	number  uint32
	mtu     int
}

func (c *context) CreateAH(spec provider.AHSpec, create provider.Command) (provider.AH, error) {
	var response abi.RxeCreateAhResp
	if err := create(nil, abi.Bytes(&response)); err != nil {
		return nil, err
	}
	return &addressHandle{context: c, number: response.AhNum, mtu: spec.MTU}, nil
}

func (a *addressHandle) Gate() *provider.Gate { return &a.gate }
