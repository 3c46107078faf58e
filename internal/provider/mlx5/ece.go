package mlx5

import (
	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
)

const (
	// eceVendor is the PCI vendor number of ConnectX adapters.
	eceVendor = 0x15b3
	// eceVersion1 asks firmware for the options that a new queue pair could have.
	// Only firmware knows what each means.
	eceVersion1 = 1 << 28
)

// ECE implements provider.Negotiator.
func (q *QP) ECE() (vendor, options uint32) {
	if !q.context.hasECE {
		return 0, 0
	}
	return eceVendor, q.eceOptions
}

// ModifyWithECE implements provider.Negotiator.
func (q *QP) ModifyWithECE(options uint32, modify provider.Command) error {
	var response abi.Mlx5IbModifyQpResp
	err := modify(abi.Bytes(&abi.Mlx5IbModifyQp{EceOptions: options}), abi.Bytes(&response))
	if err == nil {
		q.eceOptions = response.EceOptions
	}
	return err
}
