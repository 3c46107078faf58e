package rdmatest_test

import (
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// A test would call rdmatest.Run, and get a real device as well. An example has
// no testing.T, so it starts the simulated adapter by hand.
func Example() {
	d, stop := rdmatest.Simulate()
	device, err := uverbs.Open(d.Name)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(device.Name(), "on", d.Addr)
	fmt.Println("close:", device.Close())
	fmt.Println("left open:", stop())
	// Output:
	// mlx5_0 on 192.0.2.1
	// close: <nil>
	// left open: <nil>
}
