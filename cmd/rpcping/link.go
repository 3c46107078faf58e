package main

import (
	"errors"
	"io"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/transport/hostport"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	rdma = "rdma"
	tcp  = "tcp"
	both = "both"
)

// linkFlags are those that both ends of a connection have.
type linkFlags struct {
	port       uint16
	tos        uint8
	ackTimeout cli.Duration
	polling    uverbs.Polling
	trace      bool
	rdma, tcp  bool
}

func (f *linkFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVar(&f.tcp, tcp, false, "use TCP, as the word tcp does")
	flags.BoolVar(&f.rdma, rdma, false, "use RDMA; with --tcp, use both")
	flags.Uint16VarP(&f.port, "port", "p", rpcrdma.DefaultPort, "`port`, if the address has none")
	flags.Uint8Var(&f.tos, "tos", 0, "IP traffic `class` (DSCP times 4), as a lossless RoCE fabric needs")
	flags.Var(&f.ackTimeout, "ack-timeout", "time before the device sends a packet again (default from the path)")
	cli.Choice(cmd, &f.polling, "poll", "how to wait for completions", uverbs.Adaptive, uverbs.Spin, uverbs.Sleep)
	flags.BoolVar(&f.trace, "trace", false, "log every transport event to standard error")
}

func (f *linkFlags) cmConfig(source netip.Addr) rdmacm.Config {
	return rdmacm.Config{Source: source, TOS: f.tos, AckTimeout: time.Duration(f.ackTimeout)}
}

func (f *linkFlags) tracer(w io.Writer) func(rpcrdma.Event) {
	if !f.trace {
		return nil
	}
	return rpcrdma.SlogTrace(slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: slog.LevelDebug})))
}

// endpoint is what the arguments [rdma|tcp] [HOST][:PORT] say. Its strings are empty if not given.
// The transport may be both.
type endpoint struct {
	transport, host string
	port            uint16
	portGiven       bool
}

func (e endpoint) address() string { return hostport.Join(e.host, e.port) }

func (f *linkFlags) parseEndpoint(cmd *cobra.Command, args []string) (e endpoint, err error) {
	if len(args) > 0 {
		if word := strings.ToLower(args[0]); word == rdma || word == tcp {
			e.transport, args = word, args[1:]
		}
	}
	switch overRDMA, overTCP := f.rdma || e.transport == rdma, f.tcp || e.transport == tcp; {
	case overRDMA && overTCP:
		e.transport = both
	case overRDMA:
		e.transport = rdma
	case overTCP:
		e.transport = tcp
	}
	switch len(args) {
	case 0:
		e.port = f.port
	case 1:
		if strings.Trim(args[0], "0123456789") == "" {
			args = []string{":" + args[0]} // no host has only digits for a name
		}
		if e.host, e.port, err = hostport.Split(args[0], f.port); err != nil {
			return e, cli.Usagef("%w", err)
		}
		_, written, _ := hostport.Split(args[0], 0) // it has just been checked
		e.portGiven = written != 0
	default:
		return e, cli.Usagef("%q is neither rdma nor tcp: write %s", args[0], cmd.UseLine())
	}
	e.portGiven = e.portGiven || cmd.Flags().Changed("port")
	if cmd.Flags().Changed("port") && e.port != f.port {
		return e, cli.Usagef("the address has port %d and --port says %d: give only one", e.port, f.port)
	}
	if e.transport == tcp {
		return e, cli.Refuse(cmd, "has a meaning only over RDMA", "tos", "ack-timeout", "poll", "trace", "register")
	}
	return e, nil
}

var completeTransport = completeFirst(func() []string { return []string{rdma, tcp} })

// ipFlag takes an IP address, with or without brackets.
type ipFlag struct{ netip.Addr }

func (*ipFlag) Type() string { return "address" }

func (f *ipFlag) String() string {
	if !f.IsValid() {
		return ""
	}
	return f.Addr.String()
}

func (f *ipFlag) Set(text string) (err error) {
	if f.Addr, err = netip.ParseAddr(strings.Trim(text, "[] ")); err != nil {
		return errors.New("write an IP address of this host, with no port")
	}
	return nil
}
