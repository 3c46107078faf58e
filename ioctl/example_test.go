package ioctl_test

import (
	"encoding/binary"
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/ioctl"
	"github.com/verbena-rdma/verbena/rdmatest"
)

// This asks a ConnectX adapter how many completion vectors it has.
func Example() {
	_, stop := rdmatest.Simulate() // leave this out to ask the host's adapter
	defer func() { _ = stop() }()

	const (
		driverMLX5         = 1 // RDMA_DRIVER_MLX5
		objectDevice       = 0 // UVERBS_OBJECT_DEVICE
		methodGetContext   = 3 // UVERBS_METHOD_GET_CONTEXT
		attrNumCompVectors = 0 // UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS
	)
	channel, closeFile, err := ioctl.Open("/dev/infiniband/uverbs0", driverMLX5)
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = closeFile() }()

	// The driver's own request is struct mlx5_ib_alloc_ucontext_req_v2.
	request, response, vectors := make([]byte, 32), make([]byte, 128), make([]byte, 4)
	binary.NativeEndian.PutUint32(request, 16)     // total_num_bfregs
	binary.NativeEndian.PutUint64(request[24:], 3) // lib_caps: 4K_UAR and DYN_UAR
	if err := channel.Call(objectDevice, methodGetContext,
		ioctl.Out(attrNumCompVectors, vectors), ioctl.DriverIn(request), ioctl.DriverOut(response)); err != nil {
		log.Panic(err)
	}
	fmt.Println(binary.NativeEndian.Uint32(vectors), "completion vectors")
	// Output: 4 completion vectors
}
