package rdmatest

import (
	"context"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

// softwareCard is the guest's card as an adapter. Cleanups use it too, when the
// test's context has ended.
type softwareCard struct{}

func (softwareCard) breakConnections() error { return guest.BreakCardConnections(context.Background()) }
func (softwareCard) setLink(up bool) error   { return guest.SetCardLink(context.Background(), up) }
func (softwareCard) remove() error           { return guest.UnbindCard() }

func (softwareCard) restore() error {
	if guest.CardIsBound() {
		return nil
	}
	return guest.RestoreCard(context.Background())
}

// The guest keeps CAP_IPC_LOCK from its root, so the limit binds.
func (softwareCard) limitLockedMemory(bytes int64) (undo func() error, err error) {
	return setLockLimit(bytes, false)
}

func (softwareCard) counts() ([]connectx.QPCounts, error) {
	return guest.CardCounts(context.Background())
}
