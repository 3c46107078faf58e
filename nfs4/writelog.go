package nfs4

import (
	"context"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"
)

// writeLog keeps what was written to a file until the server has committed it. A
// server that may have lost such data says so with a new verifier, and the data is
// then written again (RFC 8881, section 18.3.4). Linux's server does that when it
// restarts, and when a write by any of its clients fails.
type writeLog struct {
	client *Client
	handle handle
	users  atomic.Int32 // Files, and whoever commits without one
	ranges rangeLock

	committing chan struct{} // held during a commit
	urgent     chan struct{} // cuts short the wait of commitInBackground

	mu         sync.Mutex
	extents    extentList
	serial     uint64
	owed       uint64 // the latest serial that a Sync has waited for
	files      int
	stopCommit context.CancelCauseFunc // of the latest commit
	background bool                    // commitInBackground is running
	// losses counts how often data was given up. A File fails once it has grown.
	losses      uint64
	lastLoss    error
	failedFiles int // those of files that must report one
}

func newWriteLog(c *Client, h handle) *writeLog {
	return &writeLog{client: c, handle: h, committing: make(chan struct{}, 1), urgent: make(chan struct{}, 1)}
}

// join makes f a writer of its file.
func (f *File) join() {
	l := f.fs.client.written.open(f.fs.client, f.handle)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.files++
	f.log, f.losses = l, l.losses
}

// leave follows the Close of a writer. What the last one could not commit is given
// up: written again much later, it could undo the work of whoever took over.
func (l *writeLog) leave(f *File) {
	l.mu.Lock()
	if l.failureLocked(f) != nil {
		l.failedFiles--
	}
	if l.files--; l.files == 0 {
		l.giveUpLocked(fs.ErrClosed)
		notify(l.urgent)
	}
	l.mu.Unlock()
	l.client.written.release(l)
}

// giveUp drops the uncommitted data, and fails the Files that are open now.
func (l *writeLog) giveUp(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.giveUpLocked(cause)
}

func (l *writeLog) giveUpLocked(cause error) {
	l.extents.drop(func(*extent) bool { return true })
	l.losses, l.lastLoss, l.failedFiles = l.losses+1, cause, l.files
	if l.stopCommit != nil {
		l.stopCommit(errGivenUp)
	}
}

// failure returns the loss that f must report, if any.
func (l *writeLog) failure(f *File) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.failureLocked(f)
}

func (l *writeLog) failureLocked(f *File) error {
	if l.losses > f.losses {
		return l.lastLoss
	}
	return nil
}

// write sends data, which lies in from unless that is nil. If no copy can be kept,
// the server must commit it at once. So memory is bounded, and nobody waits for it.
func (l *writeLog) write(ctx context.Context, f *File, offset int64, data []byte, from *buffer) (int, error) {
	e, how := extent{offset: offset, data: data, writer: f}, uint32(fileSync)
	claim, err := l.ranges.lock(ctx, e.offset, e.end())
	if err != nil {
		return 0, err
	}
	defer l.ranges.unlock(claim)
	if err := l.failure(f); err != nil {
		return 0, err
	}
	if f.flag&os.O_SYNC == 0 {
		if e.buffer = l.client.buffers.keep(data, from); e.buffer != nil {
			defer e.buffer.release()
			e.data, how = e.buffer.data[:len(data)], unstable
		}
	}
	return l.send(ctx, e, how)
}

// send writes an extent whose range is locked, and returns how many bytes are done.
func (l *writeLog) send(ctx context.Context, e extent, how uint32) (n int, err error) {
	for f := e.writer; len(e.data) > 0; {
		var (
			w written
			s *session
		)
		err := f.do(ctx,
			func(q *compound) { q.write(f.stateIn(q.session), e.offset, how, e.data) },
			func(q *compound) { w, s = q.writeResult(len(e.data), how), q.session })
		if err != nil {
			return n, err
		}
		done := e
		done.data, done.verifier = e.data[:w.n], w.verifier
		switch recorded, err := l.record(done, w.stable); {
		case err != nil:
			return n, err
		case !recorded:
			how = fileSync
			continue
		}
		if !w.stable && s.slots.isClosed() { // restore may have passed this file already
			l.client.written.risks.Add(1)
		}
		n, e = n+w.n, e.from(done.end())
	}
	return n, nil
}

// record takes the server's answer to a write. It refuses an unstable one over data
// that a Sync waits for, which could then return with neither committed.
func (l *writeLog) record(e extent, stable bool) (recorded bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.failureLocked(e.writer); stable || err != nil {
		l.extents.cut(e.offset, e.end())
		return true, err
	}
	if e.serial == 0 { // one that is written again keeps its place
		if slices.ContainsFunc(l.extents.within(e.offset, e.end()), func(old *extent) bool { return old.serial <= l.owed }) {
			return false, nil
		}
		l.serial++
		e.serial = l.serial
	}
	l.extents.insert(e)
	if !l.background {
		l.background = true
		l.users.Add(1)
		l.client.spawn(l.commitInBackground)
	}
	if l.client.buffers.uncommitted.left.Load() <= int64(l.client.config.MaxUncommitted/2) {
		notify(l.urgent)
	}
	return true, nil
}

// truncate sets the size. It commits first: if its outcome stayed unknown, so would
// which of the older data may be written again.
func (l *writeLog) truncate(ctx context.Context, f *File, size int64) error {
	if err := l.sync(ctx, f); err != nil {
		return err
	}
	claim, err := l.ranges.lock(ctx, size, math.MaxInt64)
	if err != nil {
		return err
	}
	defer l.ranges.unlock(claim)
	err = f.do(ctx,
		func(q *compound) { q.setAttr(f.stateIn(q.session), settable{mask: attrSize, size: size}) },
		func(q *compound) { q.result(opSetAttr) })
	if err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.extents.cut(size, math.MaxInt64)
	}
	return err
}

// sync commits, and reports any loss since f was opened.
func (l *writeLog) sync(ctx context.Context, f *File) error {
	l.mu.Lock()
	l.owed = l.serial
	l.mu.Unlock()
	if err := l.commit(ctx); err != nil {
		return err
	}
	return l.failure(f)
}

// lose gives up the data if err is the server's refusal to store it, and otherwise
// returns err. A server reports a failed write-back only once.
func (l *writeLog) lose(err error) error {
	if !finalRefusal(err) {
		return err
	}
	l.giveUp(fmt.Errorf("%w; %w", err, ErrWriteLost))
	return nil
}
