// Webservice serves HTTP and gRPC over RDMA, and calls both. Only the listeners and the
// dialler differ from a program on TCP.
//
//	webservice          on one host
//	webservice HOST     on the other
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/verbena-rdma/verbena/rdmanet"
)

const httpPort, grpcPort = "8080", "50051"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	switch len(os.Args) {
	case 1:
		err = serve(ctx, grpc.NewServer())
	case 2:
		err = call(ctx, os.Args[1], os.Stdout)
	default:
		err = errors.New("usage: webservice [HOST]")
	}
	if stop(); err != nil {
		log.Fatal(err)
	}
}

// serve returns when ctx ends, or a listener is lost.
func serve(ctx context.Context, services *grpc.Server) error {
	grpcListener, err := rdmanet.Listen(ctx, ":"+grpcPort, nil)
	if err != nil {
		return err
	}
	defer grpcListener.Close()
	httpListener, err := rdmanet.Listen(ctx, ":"+httpPort, nil)
	if err != nil {
		return err
	}
	defer httpListener.Close()

	healthpb.RegisterHealthServer(services, health.NewServer())
	defer services.Stop()
	web := &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "hello over RDMA")
	})}
	defer web.Close()

	failed := make(chan error, 2)
	go func() { failed <- services.Serve(grpcListener) }()
	go func() { failed <- web.Serve(httpListener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}

var dialer rdmanet.Dialer

func dialGRPC(host string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+net.JoinHostPort(host, grpcPort),
		grpc.WithContextDialer(dialer.Dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
}

func call(ctx context.Context, host string, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()

	web := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}}
	defer web.CloseIdleConnections()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+net.JoinHostPort(host, httpPort), nil)
	if err != nil {
		return err
	}
	response, err := web.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "HTTP: %q\n", body)

	conn, err := dialGRPC(host)
	if err != nil {
		return err
	}
	defer conn.Close()
	answer, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "gRPC:", answer.Status)
	return nil
}
