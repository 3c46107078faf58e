package main

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/cli"
)

// addCompletionFlag makes --completion SHELL print a script in place of the copy.
func addCompletionFlag(cmd *cobra.Command) {
	scripts := map[string]func(io.Writer) error{
		"bash": func(w io.Writer) error { return cmd.GenBashCompletionV2(w, true) },
		"zsh":  cmd.GenZshCompletion,
		"fish": func(w io.Writer) error { return cmd.GenFishCompletion(w, true) },
	}
	shell := cmd.Flags().String("completion", "", "print the completion script for a `shell`: bash, zsh or fish")
	checkArgs, run := cmd.Args, cmd.RunE
	cmd.Args = nil
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *shell != "" && len(args) > 0 {
			return cli.Usagef("nothing was copied, since --completion was given")
		}
		if script := scripts[*shell]; script != nil {
			return script(cmd.OutOrStdout())
		}
		if *shell != "" {
			return cli.Usagef("--completion takes bash, zsh or fish")
		}
		if err := checkArgs(cmd, args); err != nil {
			return err
		}
		return run(cmd, args)
	}
}
