package rxe

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/provider"
)

// keyIndexShift drops the byte of a key that each bind changes.
const keyIndexShift = 8

// windows follows the binds that were posted, since the kernel does not survive
// their misuse: it follows a nil pointer to invalidate a window that is not
// bound, and older ones free a queue pair under one that is. It is safe for
// concurrent use.
type windows struct {
	mu    sync.Mutex
	known map[uint32]binding // by the index in the key
}

// binding is zero for a window that is not bound.
type binding struct {
	qp  *queuePair
	key uint32
}

func (w *windows) WindowMade(key uint32) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.known == nil {
		w.known = map[uint32]binding{}
	}
	w.known[key>>keyIndexShift] = binding{}
}

func (w *windows) WindowGone(key uint32) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.set(key, binding{})
	delete(w.known, key>>keyIndexShift)
}

// set needs mu. It ignores a key that is no window's, whose bind will fail.
func (w *windows) set(key uint32, next binding) {
	old, ok := w.known[key>>keyIndexShift]
	if !ok {
		return
	}
	w.known[key>>keyIndexShift] = next
	if old.qp != nil {
		old.qp.boundWindows.Add(-1)
	}
	if next.qp != nil {
		next.qp.boundWindows.Add(1)
	}
}

func (w *windows) bind(qp *queuePair, key uint32) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.set(key, binding{qp, key})
}

// invalidate notes the end of a key, and refuses one that is not bound.
func (w *windows) invalidate(key uint32) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if b := w.known[key>>keyIndexShift]; b.qp == nil || b.key != key {
		return provider.Invalid("no window is bound with the key %#x; invalidate each key once, or close the window", key)
	}
	w.set(key, binding{})
	return nil
}

func (qp *queuePair) HasWindows() bool { return qp.boundWindows.Load() > 0 }
