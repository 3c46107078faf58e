package uverbs_test

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// This connects a queue pair to itself, and sends one message. The helpers must
// and check panic on an error.
func Example() {
	simulated, stop := rdmatest.Simulate() // With a real device, leave this out.
	defer func() { check(stop()) }()

	device := must(uverbs.Open(""))
	defer func() { check(device.Close()) }()
	pd := must(device.AllocPD())
	cq := must(device.CreateCQ(uverbs.CQConfig{}))
	qp := must(pd.CreateQP(uverbs.QPConfig{SendCQ: cq, MaxInline: 64}))

	// Two programs would now swap their endpoints.
	endpoint := must(qp.Init(&uverbs.InitConfig{Peer: simulated.Addr}))
	check(qp.Connect(endpoint))

	inbox := make([]byte, 64)
	mr := must(pd.Register(inbox, uverbs.LocalWrite))
	must(qp.PostRecv([]uverbs.RecvWR{{SGEs: []uverbs.SGE{mr.SGE(inbox)}}}))
	must(qp.PostSend([]uverbs.SendWR{{Op: uverbs.OpSend, Inline: []byte("hello")}}))

	done := make([]uverbs.Completion, 1)
	must(cq.Wait(context.Background(), done))
	check(done[0].Err())
	fmt.Printf("%v: %s\n", done[0].Op, inbox[:done[0].Len])
	// Output: receive: hello
}
