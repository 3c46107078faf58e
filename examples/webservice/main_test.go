package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"strings"
	"testing"

	"google.golang.org/grpc"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithMLX5()) }

type echo struct {
	testpb.UnimplementedTestServiceServer
}

func (echo) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	for {
		request, err := stream.Recv()
		if err == nil {
			err = stream.Send(&testpb.StreamingOutputCallResponse{Payload: request.Payload})
		}
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func TestHTTPAndStreamingGRPC(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		ctx, stop := context.WithCancel(must.Context(t))
		services, served := grpc.NewServer(), make(chan error)
		testpb.RegisterTestServiceServer(services, echo{})
		go func() { served <- serve(ctx, services) }()
		defer func() { stop(); must.OK(t, <-served) }()

		var out strings.Builder
		must.Eventually(t, "both answer", func() bool { out.Reset(); return call(ctx, d.Addr.String(), &out) == nil })
		if out.String() != "HTTP: \"hello over RDMA\"\ngRPC: SERVING\n" {
			t.Errorf("it printed %q", &out)
		}

		conn := must.Value(dialGRPC(d.Addr.String()))
		defer conn.Close()
		stream := must.Value(testpb.NewTestServiceClient(conn).FullDuplexCall(ctx))
		bodies := make([][]byte, 19)
		for i := range bodies {
			bodies[i] = make([]byte, 1<<i+i)
			must.Value(rand.Read(bodies[i]))
		}
		go func() { // Recv tells of its errors
			for _, body := range bodies {
				_ = stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: body}})
			}
			_ = stream.CloseSend()
		}()
		for i, body := range bodies {
			if response := must.Value(stream.Recv()); !bytes.Equal(response.Payload.Body, body) {
				t.Fatalf("message %d came back changed", i)
			}
		}
		_, err := stream.Recv()
		must.Match(t, err, io.EOF)
	})
}
