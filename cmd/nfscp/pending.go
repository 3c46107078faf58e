package main

import (
	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/nfs4"
)

func rdmaAdvice(error) string { return "" }

func addRDMAFlags(*cobra.Command, *nfs4.Config) {}
