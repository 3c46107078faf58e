package oncrpc_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"net"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// A server and a client over TCP. Over RDMA only the listening and the dialling
// differ.
func Example() {
	const program, version, shout = 0x20000001, 1, 1
	ctx := context.Background()

	var mux oncrpc.Mux
	mux.Handle(program, version, oncrpc.HandlerFunc(func(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		if request.Procedure != shout {
			return oncrpc.ErrProcedureUnavailable
		}
		reply.Bulk(bytes.ToUpper(request.Args.Bulk()))
		return nil
	}))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &oncrpc.TCPServer{Handler: oncrpc.CacheReplies(&mux, nil)}
	go func() { _ = server.Serve(listener) }()

	client, err := oncrpc.DialTCP(ctx, listener.Addr().String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	call := &oncrpc.Call{Program: program, Version: version, Procedure: shout, Buffers: [][]byte{make([]byte, 64)}}
	call.Args.Bulk([]byte("hello"))
	if err := client.Call(ctx, call); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", call.Results.Bulk())
	fmt.Println(client.Close(), server.Shutdown(ctx))
	// Output:
	// HELLO
	// <nil> <nil>
}
