package uverbs

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/rdmanl"
)

// The kernel has a few errnos for many causes. This file tells them apart.

// fail names the operation and the device in an error, which may be nil.
func (d *Device) fail(op string, err error) error {
	if err == nil {
		return nil
	}
	return &OpError{Op: op, Device: d.info.Name, Err: d.explain(err)}
}

func (d *Device) explain(err error) error {
	pin, pinning := errors.AsType[*provider.PinError](err)
	switch limit := d.kernel.LockLimit; {
	case errors.Is(err, os.ErrClosed):
		return ErrClosed
	case d.provesRemoval(err):
		return fmt.Errorf("%w (%w)", ErrDeviceRemoved, err)
	case errors.Is(err, syscall.EIO):
		return fmt.Errorf("%w: the device is there, but its firmware failed the command; see the kernel log", err)
	case pinning && (errors.Is(err, syscall.ENOMEM) && pin.Bytes > limit()-pin.Pinned || errors.Is(err, syscall.EPERM) && limit() == 0):
		return &LockedMemoryError{Limit: limit(), Pinned: pin.Pinned, Wanted: pin.Bytes, Err: pin.Err}
	case errors.Is(err, syscall.ENOMEM), errors.Is(err, syscall.EAGAIN):
		return fmt.Errorf("%w (%w)", ErrNoResources, err)
	}
	return err
}

// provesRemoval tells whether a command failed because the device has gone,
// which it may say before its event is read. mlx5 answers ENOLINK for a card
// that it has given up. EIO is Linux's word for a removed device, but also
// mlx5's for a fault in a card that lives on, so the device is asked again.
func (d *Device) provesRemoval(err error) bool {
	switch {
	case errors.Is(err, syscall.EAGAIN) && d.provider == nil:
		// A card that has failed gives no context, with the errno of one that is full.
		return !hasPorts(d.info.Index)
	case !errors.Is(err, syscall.EIO):
		return errors.Is(err, syscall.ENOLINK)
	}
	// The first question goes no further than the core, and the second to the firmware.
	if _, err := d.queryGIDTable(usualGIDs); errors.Is(err, syscall.EIO) {
		return true
	}
	_, err = d.readPort(1)
	return errors.Is(err, syscall.ENOLINK)
}

// hasPorts needs no context. The kernel lists only the ports that the firmware answers for.
func hasPorts(device uint32) bool {
	conn, err := rdmanl.Dial()
	if err != nil {
		return false
	}
	defer func() { _ = conn.Close() }()
	ports, _ := conn.Ports(device)
	return len(ports) > 0
}
