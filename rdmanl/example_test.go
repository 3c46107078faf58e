package rdmanl_test

import (
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/rdmatest"
)

// List each port and its state, as `rdma link` does.
func Example() {
	_, stop := rdmatest.Simulate() // leave this out to see the host's devices
	defer func() { _ = stop() }()

	conn, err := rdmanl.Dial()
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()
	devices, err := conn.Devices()
	if err != nil {
		log.Panic(err)
	}
	for _, device := range devices {
		ports, err := conn.Ports(device.Index)
		if err != nil {
			log.Panic(err)
		}
		for _, port := range ports {
			fmt.Printf("%s/%d %v\n", device.Name, port.Index, port.State)
		}
	}
	// Output: mlx5_0/1 ACTIVE
}
