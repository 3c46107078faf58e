package guest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/card"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
	"github.com/verbena-rdma/verbena/uverbs"
)

// This file is the guest's side of the software card.

const (
	cardFunction = "0000:00:0" + cardSlot + ".0"
	cardDriver   = "/sys/bus/pci/drivers/mlx5_core/"
	cardPort     = "/sys/class/infiniband/mlx5_0/ports/1/"
	// driverLimit is beyond the 60 s after which the driver gives a command up.
	driverLimit = 90 * time.Second
)

// HasCard tells whether this process runs in a guest whose device is the software card.
func HasCard() bool {
	_, err := os.Stat(protocol.CardMark)
	return err == nil
}

func order(ctx context.Context, o cardOrder) error {
	_, err := ask(ctx, request{Card: o})
	return err
}

// await waits for the driver to bring something about.
func await(ctx context.Context, what string, done func() bool) error {
	ctx, cancel := context.WithTimeout(ctx, driverLimit)
	defer cancel()
	for ; !done(); time.Sleep(10 * time.Millisecond) {
		if ctx.Err() != nil {
			return fmt.Errorf("waiting for %s: %w", what, ctx.Err())
		}
	}
	return nil
}

func awaitPort(ctx context.Context, state string) error {
	return await(ctx, "the card's port to be "+state, func() bool {
		text, _ := os.ReadFile(cardPort + "state")
		return strings.Contains(string(text), state)
	})
}

func plugCard(ctx context.Context) error {
	if err := order(ctx, plugIn); err != nil {
		return err
	}
	return configureCard(ctx)
}

// configureCard waits for the driver to bind, and gives the card its addresses.
func configureCard(ctx context.Context) error {
	var device *uverbs.Device
	err := await(ctx, "mlx5_ib to bind to the card", func() bool {
		device, _ = uverbs.Open(Card.Device)
		return device != nil
	})
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }()
	if err := errors.Join(Card.configure(), awaitPort(ctx, "ACTIVE")); err != nil {
		return err
	}
	err = await(ctx, "the card's GIDs", func() bool {
		gids, _ := device.GIDs(0)
		has := func(addr netip.Addr) bool {
			return slices.ContainsFunc(gids, func(g uverbs.GIDEntry) bool { return g.Addr == addr && g.Type == uverbs.GIDRoCEv2 })
		}
		return has(Card.Addr) && has(Card.Addr6)
	})
	if err != nil {
		return err
	}
	return warmUp(device)
}

// warmUp has the driver make the objects that it keeps from its first
// registration and its first queues on, which a leak check would count.
func warmUp(device *uverbs.Device) error {
	pd, pdErr := device.AllocPD()
	cq, cqErr := device.CreateCQ(uverbs.CQConfig{})
	if err := errors.Join(pdErr, cqErr); err != nil {
		return err
	}
	_, mrErr := pd.Register(make([]byte, 1), 0)
	_, qpErr := pd.CreateQP(uverbs.QPConfig{SendCQ: cq})
	return errors.Join(mrErr, qpErr)
}

// SetCardLink takes the card's link down or up, and waits until its port says so.
func SetCardLink(ctx context.Context, up bool) error {
	change, state := linkDown, "DOWN"
	if up {
		change, state = linkUp, "ACTIVE"
	}
	if err := order(ctx, change); err != nil || !CardIsBound() {
		return err
	}
	return awaitPort(ctx, state)
}

// BreakCardConnections fails every connected queue pair, the kernel's too.
func BreakCardConnections(ctx context.Context) error { return order(ctx, breakAll) }

// CardCounts returns what each queue pair has made the card do.
func CardCounts(ctx context.Context) ([]connectx.QPCounts, error) {
	a, err := ask(ctx, request{Card: reportCounts})
	return a.Counts, err
}

// CardReport returns the card's keys and queue pairs, and its commands since the last report.
func CardReport(ctx context.Context) (card.Report, error) {
	a, err := ask(ctx, request{Card: reportState})
	return a.Report, err
}

// KillCard makes the card stop answering. The driver notices within seconds.
func KillCard(ctx context.Context) error { return order(ctx, kill) }

// CardIsBound tells whether the driver has the card.
func CardIsBound() bool {
	_, err := os.Stat(cardDriver + cardFunction)
	return err == nil
}

// UnbindCard takes the driver off the card, unless it is off.
func UnbindCard() error {
	if !HasCard() {
		return errOutside
	}
	if !CardIsBound() {
		return nil
	}
	return os.WriteFile(cardDriver+"unbind", []byte(cardFunction), 0)
}

// RestoreCard undoes KillCard and UnbindCard, and brings the link up. It binds
// the driver anew, since the driver recovers by itself only once in a while.
func RestoreCard(ctx context.Context) error {
	if err := errors.Join(UnbindCard(), order(ctx, revive), order(ctx, linkUp)); err != nil {
		return err
	}
	if err := os.WriteFile(cardDriver+"bind", []byte(cardFunction), 0); err != nil {
		return err
	}
	return configureCard(ctx)
}
