//go:build linux

package main

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestCommandLines(t *testing.T) {
	stage.NeedGuest(t)
	rxeguest := rdmatest.Build(t, ".")
	for _, c := range []struct {
		args   string
		status int
		want   string
	}{
		{"-- ls /sys/class/infiniband", 0, "rxe0\n"},
		{"--device mlx5 --nfsd -- ../rpcping 192.0.2.1 -c 100", 0, "mlx5_0"},
		{"--device MLX5_0 --card PF,no_wc -- cat /sys/class/infiniband/mlx5_0/device/device", 0, "0x1017\n"},
		{"--device mlx4 -- true", guestFailed, "rxe or mlx5"},
		{"--device mlx5 --card sf -- true", guestFailed, "give vf or pf"},
	} {
		cmd := exec.CommandContext(t.Context(), rxeguest, strings.Fields(c.args)...)
		if output, err := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != c.status || !strings.Contains(string(output), c.want) {
			t.Errorf("%s: ended with %v, want status %d and %q:\n%s", c.args, err, c.status, c.want, output)
		}
	}
}
