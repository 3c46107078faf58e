package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/load"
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
	target.transport = cmp.Or(target.transport, rdma)
	p := &pinger{pingFlags: flags, target: target, text: cmd.OutOrStdout(), stderr: cmd.ErrOrStderr(), total: load.NewResult()}
	p.probe = flags.spec.Op == pingprog.Null && !cmd.Flags().Changed("version")
	if flags.json {
		p.text = io.Discard
	}
	ctx := cmd.Context()
	err = p.withPlot(func() error { return p.measure(ctx) })
	if ctx.Err() != nil && p.total.Calls == 0 {
		err = errors.New("interrupted before any call had ended")
	}
	if flags.json {
		return cmp.Or(err, printJSON(cmd.OutOrStdout(), p.report(err, ctx.Err() != nil)))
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
