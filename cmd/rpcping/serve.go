package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

// shutdownGrace is how long calls in progress may take after Ctrl-C.
const shutdownGrace = 2 * time.Second

func newServe() *cobra.Command {
	var flags linkFlags
	cmd := &cobra.Command{
		Use:   "serve [rdma|tcp] [ADDR][:PORT]",
		Short: "Answer calls over RDMA and TCP",
		Long: `serve answers NULL for every program and version, and rpcping's own echo, read
and write. It listens on RDMA and TCP unless one is named, and on every address
unless one is given. It asks for no credentials.`,
		Args:              cli.Args(0, 2),
		ValidArgsFunction: completeTransport,
		RunE: func(cmd *cobra.Command, args []string) error {
			at, err := flags.parseEndpoint(cmd, args)
			if err != nil {
				return err
			}
			return serve(cmd, &flags, at)
		},
	}
	flags.register(cmd)
	return cmd
}

// serverConfig logs refusals unless it is given a trace, since a client is not told their cause.
func (f *linkFlags) serverConfig(log io.Writer, trace func(rpcrdma.Event)) *rpcrdma.ServerConfig {
	if trace == nil {
		var logged atomic.Int64 // the second of the last line, so that a peer cannot flood the log
		trace = func(e rpcrdma.Event) {
			if e.Kind != rpcrdma.Refused {
				return
			}
			if now := time.Now().Unix(); logged.Swap(now) != now {
				printf(log, "rpcping: the server refused a connection: %s", cli.Line(e.Err))
			}
		}
	}
	return &rpcrdma.ServerConfig{CM: f.cmConfig(netip.Addr{}), Polling: f.polling, MaxMessage: pingprog.MaxMessage, Trace: trace}
}

// service is a server of either transport that is listening already.
type service struct {
	server
	serve func() error
}

type server interface {
	Shutdown(context.Context) error
	Close() error
}

func serve(cmd *cobra.Command, flags *linkFlags, at endpoint) (err error) {
	ctx, handler := cmd.Context(), pingprog.NewHandler()
	var services []service
	var transports []string
	defer func() { err = cmp.Or(err, shutDown(services), handler.Close()) }()

	// TCP goes first: of the two, it is the one where a free port is hard to find.
	if at.transport != rdma {
		listener, err := listenTCP(ctx, at)
		if err != nil {
			return err
		}
		defer func() { _ = listener.Close() }() // in case Serve never gets it
		at.port = listener.Addr().(*net.TCPAddr).AddrPort().Port()
		s := &oncrpc.TCPServer{Handler: handler, MaxMessage: pingprog.MaxMessage}
		services, transports = append(services, service{s, func() error { return s.Serve(listener) }}), []string{tcp}
	}
	if at.transport != tcp {
		switch s, err := listenRDMA(ctx, at, handler, flags.serverConfig(cmd.ErrOrStderr(), flags.tracer(cmd.ErrOrStderr()))); {
		case err == nil:
			at.port = s.Addr().Port()
			services, transports = append(services, service{s, s.Serve}), append([]string{rdma}, transports...)
		case at.transport == "" && (errors.Is(err, uverbs.ErrNoDevice) || errors.Is(err, sys.ErrNeedsLinux)):
			printf(cmd.ErrOrStderr(), "rpcping: serving TCP only: %s", cli.Line(err))
		default:
			return err
		}
	}
	failed := make(chan error, len(services))
	for _, s := range services {
		go func() { failed <- s.serve() }()
	}
	printf(cmd.OutOrStdout(), "listening on %s over %s", cli.Text(at.address()), strings.Join(transports, " and "))
	select {
	case <-ctx.Done():
		return nil
	case err := <-failed:
		return err
	}
}

func listenTCP(ctx context.Context, at endpoint) (net.Listener, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", at.address())
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("%w; stop the program that has the port, or choose another with --port", err)
	case errors.Is(err, syscall.EACCES):
		return nil, fmt.Errorf("%w; choose a port from 1024 up", err)
	case err != nil:
		return nil, fmt.Errorf("%w; give an address of this host, or none", err)
	}
	return listener, nil
}

// listenRDMA wants a usable device, which the kernel does not for a listener on every address.
func listenRDMA(ctx context.Context, at endpoint, handler oncrpc.Handler, config *rpcrdma.ServerConfig) (*rpcrdma.Server, error) {
	device, err := uverbs.Open("")
	if err != nil {
		return nil, err
	}
	if err := device.Close(); err != nil {
		return nil, err
	}
	return rpcrdma.Listen(ctx, at.address(), handler, config)
}

func shutDown(services []service) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownGrace)
	defer cancel()
	for _, s := range services {
		if s.Shutdown(ctx) != nil {
			err = errors.Join(err, s.Close())
		}
	}
	return err
}
