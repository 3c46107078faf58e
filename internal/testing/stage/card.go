package stage

import (
	"context"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/card"
	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// OnConnectX runs a test on the simulator and on the mlx5 device, but not on rxe.
func OnConnectX(t *testing.T, test func(*testing.T, *rdmatest.Device)) {
	t.Run("sim", func(t *testing.T) { test(t, rdmatest.Simulated(t)) })
	t.Run("mlx5", func(t *testing.T) { test(t, rdmatest.MLX5(t)) })
}

// KillCard makes the software card stop answering, until ReviveCard.
func KillCard(t testing.TB) {
	t.Helper()
	t.Cleanup(func() {
		if device, err := uverbs.Open(guest.Card.Device); err != nil || device.Close() != nil {
			ReviveCard(t)
		}
	})
	must.OK(t, guest.KillCard(t.Context()))
}

// ReviveCard brings a killed card back, with its addresses.
func ReviveCard(t testing.TB) {
	t.Helper()
	must.OK(t, guest.RestoreCard(context.Background()))
}

// CardReport returns the card's keys and queue pairs, and its commands since the last report.
func CardReport(t testing.TB) card.Report {
	t.Helper()
	report, err := guest.CardReport(t.Context())
	must.OK(t, err)
	return report
}

// IP runs the command ip in the guest.
func IP(t testing.TB, args ...string) {
	t.Helper()
	if !guest.Inside() {
		t.Fatal("IP changes the machine, so it needs a device in the guest")
	}
	tool(t, "ip", args...)
}

// Interface adds a network interface that is up until the test ends. It takes
// the arguments of `ip link add`.
func Interface(t testing.TB, name string, args ...string) {
	t.Helper()
	IP(t, append([]string{"link", "add", "name", name, "up"}, args...)...)
	t.Cleanup(func() { IP(t, "link", "delete", name) })
}
