package rdmacm_test

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// A client sends one message to a server. A program that lives on would also
// close each queue pair, region, queue and domain, and then the Conn.
func Example() {
	device, stop := rdmatest.Simulate() // a real program needs only an address
	defer func() { check(stop()) }()
	ctx := context.Background()

	listener := must(rdmacm.Listen(ctx, netip.AddrPortFrom(device.Addr, 0).String(), nil))
	defer func() { check(listener.Close()) }()
	received := make(chan string)
	go func() {
		conn := must(listener.Accept(ctx))
		pd, cq := must(conn.Device().AllocPD()), must(conn.Device().CreateCQ(uverbs.CQConfig{}))
		qp := must(conn.CreateQP(pd, uverbs.QPConfig{SendCQ: cq}))
		inbox := must(pd.Register(make([]byte, 64), uverbs.LocalWrite))
		must(qp.PostRecv([]uverbs.RecvWR{{SGEs: []uverbs.SGE{inbox.SGE(inbox.Bytes())}}}))
		check(conn.Accept(ctx, rdmacm.Params{}))

		done := make([]uverbs.Completion, 1)
		must(cq.Wait(ctx, done))
		check(done[0].Err())
		check(conn.Close())
		received <- string(inbox.Bytes()[:done[0].Len])
	}()

	var qp *uverbs.QP
	conn := must(rdmacm.Dial(ctx, listener.Addr().String(), nil, func(conn *rdmacm.Conn) (_ rdmacm.Params, err error) {
		pd, cq := must(conn.Device().AllocPD()), must(conn.Device().CreateCQ(uverbs.CQConfig{}))
		qp, err = conn.CreateQP(pd, uverbs.QPConfig{SendCQ: cq, MaxInline: 64})
		return rdmacm.Params{}, err
	}))
	defer func() { check(conn.Close()) }()
	must(qp.PostSend([]uverbs.SendWR{{Op: uverbs.OpSend, Inline: []byte("hello")}}))

	fmt.Println(<-received, "over", conn.Path().Device)
	// Output: hello over mlx5_0
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
