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

// A server that knows only TCP serves over RDMA. The binding says that the result
// of procedure 1 follows a status, so it is written into the client's buffer.
func ExampleListenStream() {
	device, stop := rdmatest.Simulate() // a real program has a card, and needs neither line
	defer func() { _ = stop() }()
	ctx := context.Background()

	server := &oncrpc.TCPServer{Handler: oncrpc.HandlerFunc(func(_ context.Context, _ *oncrpc.Request, reply *oncrpc.Reply) error {
		reply.Uint32(0)
		reply.Opaque(bytes.Repeat([]byte("rdma"), 1<<18))
		return nil
	})}
	afterStatus := func(results *oncrpc.Decoder) bool { return results.Uint32() == 0 }
	binding := func(call *oncrpc.Request) (p rpcrdma.Procedure) {
		if call.Procedure == 1 {
			p.Result = afterStatus
		}
		return p
	}
	listener, err := rpcrdma.ListenStream(ctx, device.Addr.String(), binding, nil)
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = listener.Shutdown(ctx) }()
	go func() { _ = server.Serve(listener) }()

	client, err := rpcrdma.Dial(ctx, device.Addr.String(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	call := &oncrpc.Call{Program: 0x20000001, Version: 1, Procedure: 1, Buffers: [][]byte{make([]byte, 1<<20)}}
	if err := client.Call(ctx, call); err != nil {
		log.Panic(err)
	}
	status, data := call.Results.Uint32(), call.Results.Bulk()
	fmt.Printf("status %d, %d bytes, %d Write chunk\n", status, len(data), listener.Stats().WriteChunks)
	// Output: status 0, 1048576 bytes, 1 Write chunk
}
