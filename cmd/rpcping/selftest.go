package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

var simulatedAddr = netip.MustParseAddr("192.0.2.1")

// startSelfTest starts a server in this process, and aims the pinger at it.
func (p *pinger) startSelfTest(ctx context.Context) (stop func() error, err error) {
	stopKernel := func() error { return nil }
	local, whyNot := p.source.Addr, error(nil)
	if p.simulate {
		whyNot = errors.New("as --simulate asks")
	} else if !local.IsValid() {
		if local, whyNot = realAddress(ctx); whyNot != nil {
			whyNot = fmt.Errorf("%w; see rpcping doctor", whyNot)
		}
	}
	if whyNot != nil {
		kernel := sim.New(nil)
		restore := sys.Use(kernel)
		stopKernel = func() error {
			restore()
			return kernel.Close()
		}
		local, p.route.simulated = simulatedAddr, true
		printf(p.text, "self-test on the simulated adapter: the figures are software cost only (%v)", whyNot)
	}

	handler := pingprog.NewHandler()
	server, err := rpcrdma.Listen(ctx, netip.AddrPortFrom(local, 0).String(), handler, p.serverConfig(p.stderr, nil))
	if err != nil {
		return nil, errors.Join(err, stopKernel())
	}
	if !p.route.simulated {
		printf(p.text, "self-test on a real device: client and server share this process")
	}
	served := make(chan struct{})
	go func() {
		defer close(served)
		_ = server.Serve() // a failure shows in the calls
	}()
	p.target.host, p.target.port = local.String(), server.Addr().Port()
	return func() error {
		err := server.Close()
		<-served
		return errors.Join(err, handler.Close(), stopKernel())
	}, nil
}

// realAddress returns an address of this host that a usable device serves.
func realAddress(ctx context.Context) (netip.Addr, error) {
	devices, err := uverbs.Devices()
	switch {
	case err != nil:
		return netip.Addr{}, cmp.Or(errors.Unwrap(err), err)
	case len(devices) == 0:
		return netip.Addr{}, errors.New("this host has no RDMA device")
	case !slices.ContainsFunc(devices, func(d uverbs.DeviceInfo) bool { return d.Err == nil && d.Active }):
		return netip.Addr{}, errors.New("no RDMA device here is both usable and up")
	}
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return netip.Addr{}, err
	}
	for _, address := range addresses {
		prefix, err := netip.ParsePrefix(address.String())
		if err == nil && prefix.Addr().IsGlobalUnicast() && servedByDevice(ctx, prefix.Addr()) {
			return prefix.Addr(), nil
		}
	}
	return netip.Addr{}, errors.New("rdma_cm finds no usable device on any of this host's addresses")
}

// servedByDevice dials a local address only as far as its device, which sends nothing.
func servedByDevice(ctx context.Context, local netip.Addr) (served bool) {
	address := netip.AddrPortFrom(local, rpcrdma.DefaultPort).String()
	_, _ = rdmacm.Dial(ctx, address, &rdmacm.Config{Source: local}, func(*rdmacm.Conn) (rdmacm.Params, error) {
		served = true
		return rdmacm.Params{}, context.Canceled
	})
	return served
}
