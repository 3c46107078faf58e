// Nfscp copies files and trees to and from an NFSv4.1 server, over RDMA or TCP,
// with no mount and no root.
package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/cmd/nfscp/internal/copier"
	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/nfs4"
)

const help = `Copy a file or a tree to or from an NFSv4.1 server, over RDMA, with no mount.

SOURCE and DEST are each nfs://HOST[:PORT]/PATH, a local path, or - for standard
input or output. PATH starts at the server's NFSv4 root, and is taken as it is
written, with no %-escapes. If DEST is a directory, the copy goes into it.

Each file appears under its name whole and committed to disk, or not at all.`

const examples = `  nfscp disk.img nfs://storage/images/
  nfscp -r nfs://192.0.2.1/datasets/speech .
  tar c src | nfscp --tcp - nfs://storage/backups/src.tar`

const never = 100 * 365 * 24 * time.Hour

type settings struct {
	nfs       nfs4.Config
	block     cli.Size
	timeout   cli.Duration
	recursive bool
	force     bool
	verbose   bool
	quiet     bool
}

func main() {
	ignoreBrokenPipes()
	cli.Main(newCommand())
}

func newCommand() *cobra.Command {
	s := settings{block: nfs4.DefaultBlockSize, timeout: cli.Duration(time.Minute)}
	cmd := &cobra.Command{
		Use: "nfscp [flags] SOURCE DEST", Long: help, Example: examples, Version: cli.Version(), Args: cli.Args(2, 2),
		RunE: func(cmd *cobra.Command, args []string) error { return s.run(cmd, args[0], args[1]) },
		// A file may be called "completion", so that is a flag here.
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		// To rsync, -h and -v are parts of an ordinary copy.
		Annotations: map[string]string{cli.NothingDone: "nothing was copied"},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.BoolVarP(&s.recursive, "recursive", "r", false, "copy a directory and all below it")
	flags.BoolVarP(&s.force, "force", "f", false, "also replace a file that is read-only, or whose owner or group cannot be kept")
	flags.BoolVarP(&s.verbose, "verbose", "v", false, "print the name of each copy")
	flags.BoolVarP(&s.quiet, "quiet", "q", false, "show no progress")
	flags.BoolVar(&s.nfs.TCP, "tcp", false, "use TCP, on port 2049, instead of RDMA, on port 20049")
	flags.IntVar(&s.nfs.Depth, "depth", nfs4.DefaultDepth, "reads or writes in flight")
	flags.Var(&s.block, "block", "size of each read or write, if the server allows it")
	flags.Var(&s.timeout, "timeout", "give up when the server answers nothing for this long; 0 means never")
	flags.BoolVar(&s.nfs.ReservedPort, "reserved-port", os.Geteuid() == 0,
		"with --tcp, connect from a port below 1024, as exports demand unless marked insecure; on for root")
	flags.Uint8Var(&s.nfs.RDMA.CM.TOS, "tos", 0, "IP traffic `class` (DSCP times 4), as a lossless RoCE fabric needs")
	cli.Choice(cmd, &s.nfs.RDMA.Strategy, "register", "how buffers are opened to the server", frwr.Auto, frwr.Windows, frwr.PerCall)
	addCompletionFlag(cmd)
	return cmd
}

func (s *settings) run(cmd *cobra.Command, source, dest string) (err error) {
	switch {
	case s.nfs.Depth < 1 || s.nfs.Depth > nfs4.MaxDepth:
		return cli.Usagef("--depth must be from 1 to %d", nfs4.MaxDepth)
	case s.block < nfs4.MinBlockSize || s.block > nfs4.MaxBlockSize:
		return cli.Usagef("--block must be from %v to %v", cli.Size(nfs4.MinBlockSize), cli.Size(nfs4.MaxBlockSize))
	case s.nfs.TCP && (cmd.Flags().Changed("tos") || cmd.Flags().Changed("register")):
		return cli.Usagef("--tos and --register are for RDMA, not for --tcp")
	}
	job := copier.Job{Recursive: s.recursive, Force: s.force, Umask: umask(), Stdin: cmd.InOrStdin(), Stdout: cmd.OutOrStdout()}
	if job.Source, job.Dest, err = copier.ParseLocations(source, dest); err != nil {
		return cli.Usagef("%w", err)
	}
	// A bar would garble a file that goes to the same terminal.
	screen := newScreen(cmd.ErrOrStderr(), !s.quiet && (dest != "-" || !cli.IsTerminal(job.Stdout)))
	if s.verbose && dest != "-" {
		screen.names = job.Stdout
	}
	job.Observer = screen
	s.nfs.BlockSize, s.nfs.Timeout, s.nfs.OnGrace = int(s.block), cmp.Or(time.Duration(s.timeout), never), screen.inGrace
	job.Dial = s.dial
	err = job.Run(cmd.Context())
	screen.end(err == nil)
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
