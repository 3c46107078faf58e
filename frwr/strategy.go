package frwr

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/uverbs"
)

// Strategy is the way in which a [Pool] makes keys.
type Strategy uint8

const (
	// Auto is the safe way for the device: Windows on mlx5 where the card has
	// them, and PerCall elsewhere.
	Auto Strategy = iota
	// Windows binds a type-2 memory window in the send queue, and ends it there
	// or by the peer's Send With Invalidate. On rxe a window's key opens all of
	// the registration behind it, and a peer that invalidates a key twice can
	// crash the kernel: use it there only for tests.
	Windows
	// PerCall registers each buffer, and deregisters it: two system calls.
	PerCall
)

// ErrNoWindows is the error of asking for [Windows] on a device that has none.
var ErrNoWindows = errors.New("the device has no type-2 memory windows; choose the automatic or the per-call strategy")

// String returns "auto", "windows" or "per-call".
func (s Strategy) String() string {
	switch s {
	case Auto:
		return "auto"
	case Windows:
		return "windows"
	case PerCall:
		return "per-call"
	}
	return fmt.Sprintf("Strategy(%d)", uint8(s))
}

// For returns the strategy that s means on a device: Windows or PerCall.
func (s Strategy) For(device *uverbs.Device) (Strategy, error) {
	available := device.Attr().MemoryWindows
	switch {
	case s > PerCall:
		return s, fmt.Errorf("frwr: %v is none of Auto, Windows and PerCall", s)
	case s == Windows && !available:
		return s, fmt.Errorf("frwr: %s: %w", device.Name(), ErrNoWindows)
	case s != Auto:
		return s, nil
	case available && device.Driver() == "mlx5":
		return Windows, nil
	}
	return PerCall, nil
}
