package frwr_test

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func try[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A buffer is opened for one RDMA Write and closed again. The queue pair is its
// own peer, to keep the example short.
func Example() {
	simulated, stop := rdmatest.Simulate() // a real program has a card, and needs neither line
	defer func() { _ = stop() }()
	device := try(uverbs.Open(""))
	// Closing a device closes all that was made on it.
	defer device.Close()
	domain := try(frwr.NewDomain(device, nil))
	cq := try(device.CreateCQ(uverbs.CQConfig{Depth: 32}))
	qp := try(domain.PD().CreateQP(uverbs.QPConfig{SendCQ: cq, RecvCQ: cq, SendDepth: 8, RecvDepth: 1, MaxInline: 16}))
	if err := qp.Connect(try(qp.Init(&uverbs.InitConfig{Peer: simulated.Addr, Access: uverbs.RemoteWrite}))); err != nil {
		panic(err)
	}
	pool := try(frwr.NewPool(domain, qp, nil))
	defer pool.Close()
	arena := frwr.NewArena()
	defer arena.Close()
	completion := make([]uverbs.Completion, 1)

	buffer := arena.Alloc(5)
	region := try(pool.Expose(nil, frwr.Buffer{Data: buffer, Access: uverbs.RemoteWrite}))[0]
	// The window is bound with the same doorbell that would send its key to a peer.
	try(pool.Post([]uverbs.SendWR{{
		Op: uverbs.OpWrite, Flags: uverbs.Signaled, Inline: []byte("hello"), RKey: region.Key(), RemoteAddr: region.Addr(),
	}}))
	try(cq.Wait(context.Background(), completion))
	try(pool.Complete(&completion[0]))

	for revoked := try(pool.Revoke(region)); !revoked; {
		try(pool.Post(nil))
		try(cq.Wait(context.Background(), completion))
		revoked = try(pool.Complete(&completion[0])) == region
	}
	fmt.Printf("%s, by %v\n", buffer, pool.Strategy())
	// Output: hello, by windows
}
