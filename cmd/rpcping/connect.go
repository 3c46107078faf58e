package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

const (
	nfsTCPPort = 2049
	maxCredits = 1024
)

// route is where the connections run. Over TCP it is zero.
type route struct {
	rdmacm.Path
	strategy  string
	simulated bool
}

// bounded applies --timeout.
func (p *pinger) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, time.Duration(p.timeout))
}

func (p *pinger) connect(ctx context.Context) error {
	dial := p.dialRDMA
	if p.target.transport == tcp {
		dial = p.dialTCP
	}
	for len(p.clients) < p.threads {
		ctx, cancel := p.bounded(ctx)
		client, err := dial(ctx)
		cancel()
		if err != nil && len(p.clients) > 0 {
			return fmt.Errorf("connection %d of %d: %w", len(p.clients)+1, p.threads, err)
		}
		if err != nil {
			return err
		}
		p.clients = append(p.clients, client)
	}
	return nil
}

func (p *pinger) closeClients() (err error) {
	for _, client := range p.clients {
		err = errors.Join(err, client.Close())
	}
	return err
}

func (p *pinger) dialRDMA(ctx context.Context) (oncrpc.Client, error) {
	client, err := rpcrdma.Dial(ctx, p.target.address(), &rpcrdma.ClientConfig{
		CM:      p.cmConfig(p.source.Addr),
		Polling: p.polling, Strategy: p.strategy, Trace: p.tracer(p.stderr),
		Credits: min(p.depth, maxCredits), ConnectTimeout: time.Duration(p.timeout),
		// A lost connection is a result to report, not to smooth over.
		ReconnectTimeout: rpcrdma.NoReconnect,
	})
	if err != nil {
		return nil, err
	}
	terms := client.Terms()
	p.route.Path, p.route.strategy = terms.Path, terms.Strategy.String()
	return client, nil
}

func (p *pinger) dialTCP(ctx context.Context) (oncrpc.Client, error) {
	config := &oncrpc.TCPConfig{Source: p.source.Addr, MaxMessage: pingprog.MaxMessage}
	client, err := oncrpc.DialTCP(ctx, p.target.address(), config)
	triesNFS := errors.Is(err, syscall.ECONNREFUSED) && !p.target.portGiven && p.spec.Program == nfsProgram && len(p.clients) == 0
	if triesNFS {
		p.target.port = nfsTCPPort
		client, err = oncrpc.DialTCP(ctx, p.target.address(), config)
	}
	if err == nil {
		return client, nil
	}
	var cure string
	switch {
	case errors.As(err, new(*net.DNSError)):
		cure = "check the name, or give its IP address"
	case errors.Is(err, syscall.ECONNREFUSED) && triesNFS:
		cure = fmt.Sprintf("so did port %d; start an NFS server or `rpcping serve` there", rpcrdma.DefaultPort)
	case errors.Is(err, syscall.ECONNREFUSED) && p.target.port == rpcrdma.DefaultPort:
		cure = fmt.Sprintf("start `rpcping serve` there or, for an NFS server, add --port %d", nfsTCPPort)
	case errors.Is(err, syscall.ECONNREFUSED):
		cure = "check the port, and start the server"
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		cure = "--source must be an address of this host"
	default:
		cure = "check the address, the route and any firewall"
	}
	return nil, fmt.Errorf("%w; %s", err, cure)
}
