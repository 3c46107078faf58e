package main

import (
	"context"
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// shutdownGrace is how long the calls in progress get to finish.
const shutdownGrace = 10 * time.Second

// ServeRPC answers one call. Many run at once.
func (s *store) ServeRPC(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	switch request.Procedure {
	case procPut:
		return s.servePut(&request.Args, reply)
	case procGet:
		return s.serveGet(&request.Args, reply)
	case procDelete:
		return s.serveDelete(&request.Args, reply)
	}
	return oncrpc.ErrProcedureUnavailable
}

func (s *store) servePut(args *oncrpc.Decoder, reply *oncrpc.Reply) error {
	key, value := args.Text(), args.Bulk()
	if err := args.Err(); err != nil {
		return err
	}
	if s.put(key, value) {
		reply.Uint32(statusOK)
	} else {
		reply.Uint32(statusTooLarge)
	}
	return nil
}

func (s *store) serveGet(args *oncrpc.Decoder, reply *oncrpc.Reply) error {
	key, room := args.Text(), args.Uint64()
	if err := args.Err(); err != nil {
		return err
	}
	b := s.get(key)
	if b == nil {
		reply.Uint32(statusNotFound)
		return nil
	}
	// The adapter reads b.data after this function has returned, so Go's own defer would
	// let a Put reuse the memory too soon.
	reply.Defer(func() { s.release(b) })
	if uint64(len(b.data)) > room {
		reply.Uint32(statusTooLarge)
		return nil
	}
	reply.Uint32(statusOK)
	reply.Bulk(b.data)
	return nil
}

func (s *store) serveDelete(args *oncrpc.Decoder, reply *oncrpc.Reply) error {
	key := args.Text()
	if err := args.Err(); err != nil {
		return err
	}
	if s.delete(key) {
		reply.Uint32(statusOK)
	} else {
		reply.Uint32(statusNotFound)
	}
	return nil
}

func listen(ctx context.Context, address string, blobs *store) (*rpcrdma.Server, error) {
	var mux oncrpc.Mux
	mux.Handle(program, version, blobs)
	return rpcrdma.Listen(ctx, address, &mux, nil)
}

// serve answers calls and requests for metrics until ctx ends, and then shuts down.
func serve(ctx context.Context, server *rpcrdma.Server, metrics net.Listener) error {
	defer server.Close()
	web := &http.Server{Handler: metricsPage(server), ReadHeaderTimeout: 10 * time.Second}
	defer web.Close()

	failed := make(chan error, 2)
	go func() { failed <- server.Serve() }()
	go func() { failed <- web.Serve(metrics) }()
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	}

	// Shutdown finishes the calls that it has taken, and tells each client to send the
	// others to the next server.
	grace, cancel := context.WithTimeout(context.Background(), shutdownGrace)
	defer cancel()
	return errors.Join(err, server.Shutdown(grace))
}
