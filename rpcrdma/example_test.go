package rpcrdma_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// A server turns a megabyte to upper case. It reads the argument from the
// client's memory, and writes the result into it.
func Example() {
	device, stop := rdmatest.Simulate() // a real program has a card, and needs neither line
	defer func() { _ = stop() }()
	ctx := context.Background()

	upper := oncrpc.HandlerFunc(func(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		reply.Bulk(bytes.ToUpper(request.Args.Bulk()))
		return nil
	})
	server, err := rpcrdma.Listen(ctx, device.Addr.String(), upper, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()
	go func() { _ = server.Serve() }()

	client, err := rpcrdma.Dial(ctx, device.Addr.String(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	call := &oncrpc.Call{Program: 0x20000001, Version: 1, Procedure: 1, Buffers: [][]byte{make([]byte, 1<<20)}}
	call.Args.Bulk(bytes.Repeat([]byte("rdma"), 1<<18))
	if err := client.Call(ctx, call); err != nil {
		log.Panic(err)
	}
	result := call.Results.Bulk()
	fmt.Printf("%d bytes: %s...\n", len(result), result[:8])
	// Output: 1048576 bytes: RDMARDMA...
}

// One goroutine keeps 16 calls in flight until 1,000 have ended.
func ExampleClient_Pipeline() {
	device, stop := rdmatest.Simulate()
	defer func() { _ = stop() }()
	ctx := context.Background()
	nothing := oncrpc.HandlerFunc(func(context.Context, *oncrpc.Request, *oncrpc.Reply) error { return nil })
	server, err := rpcrdma.Listen(ctx, device.Addr.String(), nothing, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()
	go func() { _ = server.Serve() }()
	client, err := rpcrdma.Dial(ctx, device.Addr.String(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	calls := make([]*oncrpc.Call, 16)
	for i := range calls {
		calls[i] = &oncrpc.Call{Program: 0x20000001, Version: 1}
	}
	pipeline := client.Pipeline()
	pipeline.Start(calls...)
	started, succeeded := len(calls), 0
	for {
		n, err := pipeline.Wait(ctx, calls)
		if n == 0 || err != nil {
			break
		}
		for _, call := range calls[:n] {
			if call.Err == nil {
				succeeded++
			}
		}
		again := min(n, 1000-started)
		pipeline.Start(calls[:again]...)
		started += again
	}
	fmt.Println(succeeded, "calls succeeded")
	// Output: 1000 calls succeeded
}
