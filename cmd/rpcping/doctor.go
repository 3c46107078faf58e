package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/doctor"
)

func newDoctor() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this host's RDMA setup, and say how to cure each problem",
		Args:  cli.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			findings := doctor.Examine()
			problems := findings.Count(doctor.Problem)
			if asJSON {
				if err := printJSON(cmd.OutOrStdout(), struct {
					OK     bool            `json:"ok"`
					Checks doctor.Findings `json:"checks"`
				}{problems == 0, findings}); err != nil {
					return err
				}
			} else {
				printFindings(cmd.OutOrStdout(), findings)
			}
			if problems > 0 {
				return fmt.Errorf("RDMA will not work here: %s", counted(int64(problems), "problem"))
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	return cmd
}

func printFindings(w io.Writer, findings doctor.Findings) {
	name := func(f doctor.Finding) string { return cli.Text(strings.TrimSpace(f.Subject + " " + f.Check)) }
	width := 0
	for _, f := range findings {
		width = max(width, len(name(f)))
	}
	for _, f := range findings {
		printf(w, "%-7s  %-*s  %s", f.Status, width, name(f), cli.Text(f.Detail))
		if f.Cure != "" {
			printf(w, "%-7s  %-*s  cure: %s", "", width, "", cli.Text(f.Cure))
		}
	}
	if findings.Count(doctor.Problem) == 0 {
		printf(w, "\nRDMA is ready. Run rpcping with no arguments to try it.")
	}
}
