package main

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/doctor"
	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/uverbs"
)

func newRXE() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rxe add|delete",
		Short: "Add or delete a Soft-RoCE device, which runs RDMA on any network interface",
		Args:  cli.Args(0, 0),
		RunE: func(*cobra.Command, []string) error {
			return cli.Usagef("write rpcping rxe add NETDEV, or rpcping rxe delete NAME")
		},
	}
	cmd.AddCommand(&cobra.Command{
		Use:               "add NETDEV [NAME]",
		Short:             "Add a Soft-RoCE device on a network interface",
		Args:              cli.Args(1, 2),
		ValidArgsFunction: completeFirst(interfaceNames),
		RunE:              withNetlink(addRXE),
	}, &cobra.Command{
		Use:               "delete NAME",
		Aliases:           []string{"del"},
		Short:             "Delete a Soft-RoCE device",
		Args:              cli.Args(1, 1),
		ValidArgsFunction: completeFirst(rxeNames),
		RunE:              withNetlink(deleteRXE),
	})
	return cmd
}

func withNetlink(run func(*cobra.Command, *rdmanl.Conn, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		conn, err := rdmanl.Dial()
		if err != nil {
			return err
		}
		return errors.Join(run(cmd, conn, args), conn.Close())
	}
}

func addRXE(cmd *cobra.Command, conn *rdmanl.Conn, args []string) error {
	if !doctor.InFirstNamespace() {
		return fmt.Errorf("%w; run this on the host, and give the container the host's network", doctor.ErrRXENamespace)
	}
	devices, err := conn.Devices()
	if err != nil {
		return err
	}
	netdev, name := args[0], freeName(devices)
	if len(args) > 1 {
		name = args[1]
	}
	if err := conn.AddRXE(name, netdev); err != nil {
		return err
	}
	printf(cmd.OutOrStdout(), "added %s on %s", cli.Text(name), cli.Text(netdev))
	// Asking for the node makes the kernel load its module.
	if _, err := conn.CMCharDevice(); err != nil {
		printf(cmd.ErrOrStderr(), "rpcping: connections need one more module: sudo modprobe rdma_ucm")
	}
	return nil
}

func freeName(devices []rdmanl.Device) string {
	for i := 0; ; i++ {
		name := fmt.Sprintf("rxe%d", i)
		if !slices.ContainsFunc(devices, func(d rdmanl.Device) bool { return d.Name == name }) {
			return name
		}
	}
}

func deleteRXE(cmd *cobra.Command, conn *rdmanl.Conn, args []string) error {
	name := args[0]
	if device, err := conn.Device(name); err == nil {
		users, _ := conn.Contexts(device.Index) // only a hint
		for _, user := range users {
			printf(cmd.ErrOrStderr(), "process %d has %s open, and must close it first", user.PID, cli.Text(name))
		}
	}
	if err := conn.DeleteLink(name); err != nil {
		return err
	}
	printf(cmd.OutOrStdout(), "deleted %s", cli.Text(name))
	return nil
}

func completeFirst(list func() []string) cobra.CompletionFunc {
	return func(_ *cobra.Command, args []string, _ string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return list(), cobra.ShellCompDirectiveNoFileComp
	}
}

func interfaceNames() (names []string) {
	links, _ := net.Interfaces() // completion has no way to complain
	for _, link := range links {
		names = append(names, link.Name)
	}
	return names
}

func rxeNames() (names []string) {
	devices, _ := uverbs.Devices()
	for _, device := range devices {
		if device.Driver == "rxe" {
			names = append(names, device.Name)
		}
	}
	return names
}
