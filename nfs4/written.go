package nfs4

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// writtenFiles holds the write log of each file that is open for writing. All Files
// on one file share it, or one's old data could be written again over another's new.
type writtenFiles struct {
	mu   sync.Mutex
	logs map[handle]*writeLog

	// risks counts the events that may have cost the server uncommitted data, and
	// checked is how many of them restore has made good.
	risks, checked atomic.Uint64
}

// open returns the log of a file, which needs a call of release.
func (w *writtenFiles) open(c *Client, h handle) *writeLog {
	w.mu.Lock()
	defer w.mu.Unlock()
	l := w.logs[h]
	if l == nil {
		l = newWriteLog(c, h)
		w.logs[h] = l
	}
	l.users.Add(1)
	return l
}

func (w *writtenFiles) release(l *writeLog) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l.users.Add(-1) == 0 && w.logs[l.handle] == l {
		delete(w.logs, l.handle)
	}
}

// each runs f on every log, which stays its file's log meanwhile. It returns the
// first error.
func (w *writtenFiles) each(f func(*writeLog) error) (first error) {
	w.mu.Lock()
	logs := slices.Collect(maps.Values(w.logs))
	for _, l := range logs {
		l.users.Add(1)
	}
	w.mu.Unlock()
	for _, l := range logs {
		first = cmp.Or(first, f(l))
		w.release(l)
	}
	return first
}

// intact tells whether a read would see all that this client has written.
func (w *writtenFiles) intact() bool { return w.checked.Load() == w.risks.Load() }

// restore commits every file, which writes again what a restart has taken.
func (w *writtenFiles) restore(ctx context.Context) error {
	checked, risks := w.checked.Load(), w.risks.Load()
	if err := w.each(func(l *writeLog) error { return l.commit(ctx) }); err != nil {
		return err
	}
	w.checked.CompareAndSwap(checked, risks)
	return nil
}
