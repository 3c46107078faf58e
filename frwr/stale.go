package frwr

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/uverbs"
)

// A peer may still use a key that was destroyed under it, and mlx5 gives the
// same key out again: a region's at once, and a window's once its low byte has
// come round. The late access would then land in another operation's buffer.
// This file keeps that from happening, for each strategy.

// lastAddress numbers the registrations of the PerCall strategy.
var lastAddress atomic.Uint32

// freshAddress returns an address for a registration that none of the last two
// thousand million had. With it, a stale key is out of bounds. It keeps the
// buffer's place in a huge page, so that the device can still use those.
func freshAddress(buffer []byte) uint64 {
	const hugePage, numberBits = 1 << 30, 31
	return uint64(lastAddress.Add(1)%(1<<numberBits))<<32 | uint64(address(buffer)%hugePage)
}

// maxDestroyed is how many live windows a pool may destroy before it fails its
// queue pair, which is the one way to be rid of them all.
const maxDestroyed = 4096

// destroyedWindows keeps the indexes of a pool's destroyed windows out of use.
type destroyedWindows struct {
	indexes map[uint32]bool
	// parked windows were given such an index, and hold it until the pool closes.
	parked []*uverbs.MW
}

func (d *destroyedWindows) add(key uint32) {
	if d.indexes == nil {
		d.indexes = map[uint32]bool{}
	}
	d.indexes[key>>keyByteBits] = true
}

func (d *destroyedWindows) count() int { return len(d.indexes) }

// allocate returns a window that no stale key can name.
func (d *destroyedWindows) allocate(pd *uverbs.PD) (*uverbs.MW, error) {
	for {
		window, err := pd.AllocMW()
		if err != nil || !d.indexes[window.RKey()>>keyByteBits] {
			return window, err
		}
		d.parked = append(d.parked, window)
	}
}

// close keeps what it cannot close, for another try.
func (d *destroyedWindows) close() (err error) {
	d.parked = slices.DeleteFunc(d.parked, func(window *uverbs.MW) bool {
		failure := window.Close()
		err = errors.Join(err, failure)
		return failure == nil
	})
	return err
}
