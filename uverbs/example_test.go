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

	device := try(uverbs.Open(""))
	defer func() { check(device.Close()) }()
	pd := try(device.AllocPD())
	cq := try(device.CreateCQ(uverbs.CQConfig{}))
	qp := try(pd.CreateQP(uverbs.QPConfig{SendCQ: cq, MaxInline: 64}))

	// Two programs would now swap their endpoints.
	endpoint := try(qp.Init(&uverbs.InitConfig{Peer: simulated.Addr}))
	check(qp.Connect(endpoint))

	inbox := make([]byte, 64)
	mr := try(pd.Register(inbox, uverbs.LocalWrite))
	try(qp.PostRecv([]uverbs.RecvWR{{SGEs: []uverbs.SGE{mr.SGE(inbox)}}}))
	try(qp.PostSend([]uverbs.SendWR{{Op: uverbs.OpSend, Inline: []byte("hello")}}))

	done := make([]uverbs.Completion, 1)
	try(cq.Wait(context.Background(), done))
	check(done[0].Err())
	fmt.Printf("%v: %s\n", done[0].Op, inbox[:done[0].Len])
	// Output: receive: hello
}

func try[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
