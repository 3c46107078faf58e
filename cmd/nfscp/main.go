// Nfscp copies files and trees to and from an NFSv4.1 server, over RDMA or TCP,
// with no mount and no root.
package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/verbena-rdma/verbena/cmd/nfscp/internal/copier"
	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/transport/balance"
	"github.com/verbena-rdma/verbena/nfs4"
)

const help = `Copy files and trees to or from an NFSv4.1 server, over RDMA, with no mount.

SOURCE and DEST are each nfs://HOST[:PORT]/PATH, a local path, or - for standard
input or output. PATH starts at the server's NFSv4 root, and is taken as it is
written, with no %-escapes. If DEST is a directory, the copy goes into it.

Each file appears under its name whole and committed to disk, or not at all.`

const examples = `  nfscp disk.img nfs://storage/images/
  nfscp -r nfs://192.0.2.1/datasets/speech .
  nfscp -au ./models nfs://storage/mirror/
  nfscp --list -r nfs://storage/mirror
  tar c src | nfscp --tcp - nfs://storage/backups/src.tar`

// otherSpellings are those of mount and rsync.
var otherSpellings = map[string]string{"nconnect": "connections", "list-only": "list"}

const never = 100 * 365 * 24 * time.Hour

type settings struct {
	nfs                 nfs4.Config
	block               cli.Size
	timeout             cli.Duration
	options             copier.Options
	archive, list, json bool
	verbose             bool
	quiet               bool
}

func main() {
	// The signal would leave the session, and its open file, on the server until the lease ends.
	cli.IgnoreBrokenPipes()
	cli.Main(newCommand())
}

func newCommand() *cobra.Command {
	s := &settings{block: nfs4.DefaultBlockSize, timeout: cli.Duration(time.Minute)}
	cmd := &cobra.Command{
		Use: "nfscp [flags] SOURCE... DEST", Long: help, Example: examples, Version: cli.Version(), Args: s.checkArgs,
		RunE: s.run,
		// A file may be called "completion", so that is a flag here.
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		// To rsync, -h and -v are parts of an ordinary copy.
		Annotations: map[string]string{cli.NothingDone: "nothing was copied"},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.BoolVarP(&s.options.Recursive, "recursive", "r", false, "copy a directory and all below it")
	flags.BoolVarP(&s.options.Preserve, "preserve", "p", false, "keep modes and times, and owners where that is allowed")
	flags.BoolVarP(&s.archive, "archive", "a", false, "-r and -p, and copy a SOURCE that is a symbolic link as one")
	flags.BoolVarP(&s.options.Update, "update", "u", false, "skip a file whose copy is as new or newer")
	flags.BoolVar(&s.options.MakePath, "mkpath", false, "make the missing directories of DEST")
	flags.BoolVar(&s.options.DryRun, "dry-run", false, "change nothing, and print what would be copied")
	flags.BoolVar(&s.list, "list", false, "list each SOURCE, with -r all below it; there is no DEST")
	flags.BoolVar(&s.json, "json", false, "print a line of JSON for each event")
	flags.BoolVarP(&s.options.Force, "force", "f", false, "also replace a file that is read-only, or whose owner or group cannot be kept")
	flags.BoolVarP(&s.verbose, "verbose", "v", false, "print the name of each copy")
	flags.BoolVarP(&s.quiet, "quiet", "q", false, "show no progress")
	flags.BoolVar(&s.nfs.TCP, "tcp", false, "use TCP, on port 2049, instead of RDMA, on port 20049")
	flags.IntVar(&s.nfs.Connections, "connections", 1, "connections to each server, as the mount option nconnect")
	flags.IntVar(&s.nfs.Depth, "depth", nfs4.DefaultDepth, "reads or writes in flight")
	flags.Var(&s.block, "block", "size of each read or write, if the server allows it")
	flags.Var(&s.timeout, "timeout", "give up when the server answers nothing for this long; 0 means never")
	flags.BoolVar(&s.nfs.ReservedPort, "reserved-port", os.Geteuid() == 0,
		"with --tcp, connect from a port below 1024, as exports demand unless marked insecure; on for root")
	flags.Uint8Var(&s.nfs.RDMA.CM.TOS, "tos", 0, "IP traffic `class` (DSCP times 4), as a lossless RoCE fabric needs")
	cli.Choice(cmd, &s.nfs.RDMA.Strategy, "register", "how buffers are opened to the server", frwr.Auto, frwr.Windows, frwr.PerCall)
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(cmp.Or(otherSpellings[name], name))
	})
	addCompletionFlag(cmd)
	return cmd
}

func (s *settings) checkArgs(cmd *cobra.Command, args []string) error {
	if s.list && len(args) == 0 {
		return cli.Usagef("too few arguments: write nfscp --list SOURCE...")
	} else if s.list {
		return nil
	}
	return cli.Args(2, math.MaxInt)(cmd, args)
}

func (s *settings) check(cmd *cobra.Command, args []string) error {
	switch {
	case s.nfs.Depth < 1 || s.nfs.Depth > nfs4.MaxDepth:
		return cli.Usagef("--depth must be from 1 to %d", nfs4.MaxDepth)
	case s.block < nfs4.MinBlockSize || s.block > nfs4.MaxBlockSize:
		return cli.Usagef("--block must be from %v to %v", cli.Size(nfs4.MinBlockSize), cli.Size(nfs4.MaxBlockSize))
	case balance.Check(s.nfs.Connections) != nil:
		return cli.Usagef("--connections must be from 1 to %d", balance.MaxConnections)
	case s.list && slices.Contains(args, "-"):
		return cli.Usagef("standard input cannot be listed")
	case s.json && args[len(args)-1] == "-":
		return cli.Usagef("--json and the file cannot both go to standard output")
	}
	if s.nfs.TCP {
		if err := cli.Refuse(cmd, "is for RDMA, not for --tcp", "tos", "register"); err != nil {
			return err
		}
	}
	if s.list {
		return cli.Refuse(cmd, "is for a copy, not for --list", "preserve", "archive", "update", "mkpath", "dry-run", "force")
	}
	return nil
}

func (s *settings) run(cmd *cobra.Command, args []string) (err error) {
	if err := s.check(cmd, args); err != nil {
		return err
	}
	if s.archive {
		s.options.Recursive, s.options.Preserve, s.options.NoFollow = true, true, true
	}
	job := &copier.Job{Options: s.options, Umask: umask(), Stdin: cmd.InOrStdin(), Stdout: cmd.OutOrStdout(), Dial: s.dial}
	last := args[len(args)-1]
	if s.list {
		job.Sources, err = copier.ParseSources(args)
	} else if job.Sources, err = copier.ParseSources(args[:len(args)-1]); err == nil {
		job.Dest, err = copier.ParseDest(last, job.Sources)
	}
	if err != nil {
		return cli.Usagef("%w", err)
	}
	// A bar would garble a file that goes to the same terminal.
	screen := newScreen(cmd.ErrOrStderr(), !s.quiet && !s.list && !s.options.DryRun && (last != "-" || !cli.IsTerminal(job.Stdout)))
	job.Observer = screen
	s.nfs.BlockSize, s.nfs.Timeout, s.nfs.OnGrace = int(s.block), cmp.Or(time.Duration(s.timeout), never), screen.inGrace
	switch {
	case s.list:
		return s.runList(cmd.Context(), job)
	case s.json:
		screen.records = job.Stdout
	case s.options.DryRun || s.verbose && last != "-":
		screen.names = job.Stdout
	}
	err = job.Run(cmd.Context())
	screen.end(err)
	return err
}

func (s *settings) dial(ctx context.Context, address string) (*nfs4.Client, error) {
	ctx, cancel := context.WithTimeout(ctx, s.nfs.Timeout)
	defer cancel()
	client, err := nfs4.Dial(ctx, address, &s.nfs)
	if err != nil {
		return nil, fmt.Errorf("%w%s", err, s.advice(err))
	}
	return client, nil
}
