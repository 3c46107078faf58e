package nfs4_test

import (
	"context"
	"fmt"
	"io/fs"
	"log"
	"os"
	"strings"

	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func Example() {
	address, stop := startServer() // in real use, a host such as "storage"
	defer stop()

	ctx := context.Background()
	client, err := nfs4.Dial(ctx, address, nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	files := client.FS(ctx)
	if err := files.Mkdir("notes", 0o755); err != nil {
		log.Panic(err)
	}
	if err := files.Put("notes/today.txt", strings.NewReader("hello over RDMA\n"), 0o644); err != nil {
		log.Panic(err)
	}
	fmt.Println(fs.Glob(files, "*/*.txt"))
	if err := files.Get("notes/today.txt", os.Stdout); err != nil {
		log.Panic(err)
	}
	// Output:
	// [notes/today.txt] <nil>
	// hello over RDMA
}

// startServer runs an NFS server in memory, on the simulated adapter.
func startServer() (address string, stop func()) {
	device, stopDevice := rdmatest.Simulate()
	server := try(rpcrdma.Listen(context.Background(), device.Addr.String(), nfstest.New(), nil))
	go func() { _ = server.Serve() }()
	return server.Addr().String(), func() {
		_ = server.Close()
		_ = stopDevice()
	}
}

func try[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
