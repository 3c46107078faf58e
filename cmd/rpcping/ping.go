package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/cmd/rpcping/internal/load"
	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// pinger is one invocation of the main command.
type pinger struct {
	*pingFlags
	target  endpoint
	text    io.Writer // discards under --json
	stderr  io.Writer
	probe   bool // whether the version is to be asked of the server
	clients []oncrpc.Client
	route   route
	total   *load.Result
	runs    []figures // one for each size
}

func ping(cmd *cobra.Command, flags *pingFlags, args []string) error {
	target, err := flags.parseEndpoint(cmd, args)
	if err = cmp.Or(err, flags.settle(cmd)); err != nil {
		return err
	}
	if target.host == "" && (len(args) > 0 || cmd.Flags().Changed("port")) {
		return cli.Usagef("the host is missing: write %s", cmd.UseLine())
	}
	if flags.simulate && (target.host != "" || flags.source.IsValid()) {
		return cli.Usagef("--simulate is for the self-test, which takes no host and no --source")
	}
	transports := []string{cmp.Or(target.transport, rdma)}
	if target.transport == both {
		transports = []string{rdma, tcp}
	}
	if target.host == "" && slices.Contains(transports, tcp) {
		return cli.Usagef("the self-test is for RDMA; for TCP, name a host")
	}
	var pingers []*pinger
	for _, target.transport = range transports {
		own := *flags // the probe changes it
		p := &pinger{pingFlags: &own, target: target, text: cmd.OutOrStdout(), stderr: cmd.ErrOrStderr(), total: load.NewResult()}
		if p.probe = flags.spec.Op == pingprog.Null && !cmd.Flags().Changed("version"); flags.json {
			p.text = io.Discard
		}
		pingers = append(pingers, p)
	}
	ctx, results := cmd.Context(), make([]error, len(pingers))
	err = withPlot(flags.plot, pingers, func() error {
		for i, p := range pingers {
			if i > 0 {
				printf(p.text, "")
			}
			if ctx.Err() == nil {
				results[i] = p.measure(ctx)
			}
		}
		return errors.Join(results...)
	})
	if ctx.Err() != nil && pingers[0].total.Calls == 0 {
		err = errors.New("interrupted before any call had ended")
	}
	for i := 0; flags.json && i < len(pingers); i++ {
		failure := results[i]
		if len(pingers) == 1 || errors.Join(results...) == nil {
			failure = err
		}
		err = cmp.Or(err, printJSON(cmd.OutOrStdout(), pingers[i].report(failure, ctx.Err() != nil)))
	}
	return err
}

func (p *pinger) measure(ctx context.Context) (err error) {
	if p.target.host == "" {
		stop, failure := p.startSelfTest(ctx)
		if failure != nil {
			return failure
		}
		defer func() { err = cmp.Or(err, stop()) }()
	}
	defer func() { err = cmp.Or(err, p.closeClients()) }()
	if err := p.connect(ctx); err != nil {
		return err
	}
	if err := p.probeVersion(ctx); err != nil {
		return p.explain(err)
	}
	p.printHeader()
	for _, size := range p.sizes {
		config := p.loadConfig(size)
		clearProgress := p.showProgress(&config)
		result, err := load.Run(ctx, p.clients, config)
		clearProgress()
		if result.Calls+result.Errors > 0 {
			run := figuresOf(size, result)
			p.total.Add(result)
			if p.runs = append(p.runs, run); p.several() {
				printRow(p.text, run)
			} else {
				p.printSummary(ctx.Err() != nil)
			}
		}
		if err != nil || ctx.Err() != nil {
			return p.explain(err)
		}
	}
	return nil
}

func (p *pinger) probeVersion(ctx context.Context) (err error) {
	if !p.probe {
		return nil
	}
	ctx, cancel := p.bounded(ctx)
	defer cancel()
	p.spec.Version, err = pingprog.ProbeVersion(ctx, p.clients[0], p.spec.Program, anyVersion)
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("%w within %v", load.ErrTimeout, p.timeout)
	}
	return err
}

// explain adds the cure to the failure of a call.
func (p *pinger) explain(err error) error {
	_, wrongVersion := errors.AsType[*oncrpc.VersionError](err)
	unoffered := errors.Is(err, oncrpc.ErrProgramUnavailable) || errors.Is(err, oncrpc.ErrProcedureUnavailable)
	var cure string
	switch {
	case err == nil:
		return nil
	case errors.Is(err, load.ErrTimeout):
		cure = "; check that an RPC server has that port and is running, or raise --timeout"
	case errors.Is(err, pingprog.ErrWrongData):
		cure = "; the data was damaged on the way, so do not trust this path"
	case p.spec.Op != pingprog.Null && (unoffered || wrongVersion):
		cure = fmt.Sprintf("; --op %v needs `rpcping serve` on the other side", p.spec.Op)
	case wrongVersion:
		cure = "; choose one with --version, or leave that out"
	case errors.Is(err, oncrpc.ErrProgramUnavailable):
		cure = fmt.Sprintf(" (%d); check the port, or choose another with --program", p.spec.Program)
	case unoffered, errors.Is(err, oncrpc.ErrGarbageArgs):
		cure = "; --procedure must name one that exists and takes no arguments"
	}
	return fmt.Errorf("%s call to %s: %w%s", p.target.transport, p.target.address(), err, cure)
}
