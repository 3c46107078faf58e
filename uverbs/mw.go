package uverbs

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
)

// windowType2 is the kernel's IB_MW_TYPE_2: bound and invalidated by requests.
const windowType2 = 2

// MW is a type-2 memory window: a key that OpBind points at part of a region,
// for the peer of one queue pair, until OpLocalInvalidate or that peer's
// OpSendInvalidate ends it. It is safe for concurrent use.
//
// Soft-RoCE does not enforce a window's bounds, and crashes the kernel when a
// window that is not bound is invalidated. A post that would do so is refused,
// but one can still cross the peer's invalidation. When in doubt, close the window.
type MW struct {
	object
	rkey uint32
}

// AllocMW makes a window that is not bound.
func (pd *PD) AllocMW() (*MW, error) {
	mw := new(MW)
	mw.object = pd.child(kindMW, mw)
	if err := mw.create("allocate memory window", func() error {
		if !pd.device.attr.MemoryWindows {
			return fmt.Errorf("%w: the device has no type-2 memory windows; register memory instead", ErrUnsupported)
		}
		request := abi.IbUverbsAllocMw{PdHandle: pd.handle, MwType: windowType2}
		var response abi.IbUverbsAllocMwResp
		err := pd.device.invoke(abi.IB_USER_VERBS_CMD_ALLOC_MW, abi.Bytes(&request), abi.Bytes(&response))
		mw.handle, mw.rkey = response.MwHandle, response.Rkey
		if watcher, ok := pd.device.provider.(provider.WindowWatcher); ok && err == nil {
			watcher.WindowMade(mw.rkey)
		}
		return mw.created(err)
	}); err != nil {
		return nil, err
	}
	return mw, nil
}

func (mw *MW) release() error {
	if watcher, ok := mw.device.provider.(provider.WindowWatcher); ok {
		watcher.WindowGone(mw.rkey)
	}
	return nil
}

// RKey returns the key that the window was allocated with. Each bind changes
// its low byte, and the caller keeps track.
func (mw *MW) RKey() uint32 { return mw.rkey }

// Close destroys the window, bound or not. Once it has succeeded, no peer can
// reach memory through it.
func (mw *MW) Close() error { return mw.close() }
