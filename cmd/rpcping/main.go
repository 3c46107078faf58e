// Command rpcping times ONC RPC round trips over RDMA or TCP, answers them, and
// checks a host's RDMA setup. See docs/rpcping.md.
package main

import (
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/cli"
)

func main() {
	root := newRoot()
	// With a number, --version is the RPC program's, as in ntirpc's rpcping.
	if slices.Equal(os.Args[1:], []string{"--version"}) {
		root.SetArgs([]string{"version"})
	}
	cli.Main(root)
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "rpcping [rdma|tcp] [HOST[:PORT]]",
		Short: "Time RPC round trips over RDMA or TCP",
		Long: `rpcping times ONC RPC round trips over RDMA, or over TCP for comparison.

By default it sends NULL calls to the NFS server on RDMA port 20049 of HOST.
With no HOST it tests itself in one process: on a real device if there is one,
and else on a simulated adapter.`,
		Example: `  rpcping                                   test this host
  rpcping nas                               NULL calls to an NFS server over RDMA
  rpcping --tcp nas                         the same over TCP
  rpcping --rdma --tcp nas --plot both.svg  both, in one picture
  rpcping serve                             answer calls from another host
  rpcping peer --op read --size 1M --depth 16
  rpcping peer --op write --sweep --verify --plot sweep.svg`,
		Args:              cli.Args(0, 2),
		ValidArgsFunction: completeTransport,
	}
	var flags pingFlags
	flags.register(root)
	root.RunE = func(cmd *cobra.Command, args []string) error { return ping(cmd, &flags, args) }
	root.AddCommand(newServe(), newDoctor(), newRXE(), &cobra.Command{
		Use:   "version",
		Short: "Print the version of rpcping",
		Args:  cli.Args(0, 0),
		Run:   func(cmd *cobra.Command, _ []string) { printf(cmd.OutOrStdout(), "rpcping %s", cli.Version()) },
	})
	return root
}
