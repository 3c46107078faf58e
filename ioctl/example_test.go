package ioctl_test

import (
	"encoding/binary"
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/ioctl"
)

// This asks an rxe device how many completion vectors it has.
func Example() {
	const (
		driverRXE          = 14 // RDMA_DRIVER_RXE
		objectDevice       = 0  // UVERBS_OBJECT_DEVICE
		methodGetContext   = 3  // UVERBS_METHOD_GET_CONTEXT
		attrNumCompVectors = 0  // UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS
	)
	channel, closeFile, err := ioctl.Open("/dev/infiniband/uverbs0", driverRXE)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = closeFile() }()

	vectors := make([]byte, 4)
	if err := channel.Call(objectDevice, methodGetContext, ioctl.Out(attrNumCompVectors, vectors)); err != nil {
		log.Print(err)
		return
	}
	fmt.Println(binary.NativeEndian.Uint32(vectors), "completion vectors")
}
