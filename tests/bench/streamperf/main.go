// Streamperf is rdma-core's rstream for rdmanet and for TCP, with the same flags. As a
// client it prints the microseconds for each message.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/tests/internal/rstream"
)

var (
	server = flag.String("s", "", "the server to connect to")
	bind   = flag.String("b", "", "the address to listen on")
	port   = flag.String("p", "7471", "the port")
	tcp    = flag.Bool("tcp", false, "use TCP")
	hold   = flag.Bool("hold", false, "only accept connections, and wait on them")
)

func main() {
	var test rstream.Test
	flag.IntVar(&test.Size, "S", 1000, "the bytes of a message")
	flag.IntVar(&test.Count, "C", 1000, "the messages in a row")
	flag.IntVar(&test.Iterations, "I", 1, "how often each side sends those")
	flag.Parse()
	if *hold {
		log.Fatal(holdAll())
	}
	conn, err := connect()
	if err != nil {
		log.Fatal(err)
	}
	each, err := test.Run(conn, *server != "")
	if err := errors.Join(err, conn.Close()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(each)
}

func connect() (conn net.Conn, err error) {
	ctx, address := context.Background(), net.JoinHostPort(*server+*bind, *port)
	var l net.Listener
	switch {
	case *server != "" && *tcp:
		return net.Dial("tcp", address)
	case *server != "":
		return rdmanet.Dial(ctx, address, nil)
	case *tcp:
		l, err = net.Listen("tcp", address)
	default:
		l, err = rdmanet.Listen(ctx, address, nil)
	}
	if err != nil {
		return nil, err
	}
	defer l.Close()
	return l.Accept()
}

func holdAll() error {
	l, err := rdmanet.Listen(context.Background(), net.JoinHostPort(*bind, *port), nil)
	if err != nil {
		return err
	}
	fmt.Println("listening on", l.Addr())
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		go func() { _, _ = io.Copy(io.Discard, conn) }()
	}
}
