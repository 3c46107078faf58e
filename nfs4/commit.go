package nfs4

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// commitDelay is how long data waits for a commit while there is room to keep it.
const commitDelay = 5 * time.Second

var errGivenUp = errors.New("the uncommitted data was given up")

// commitInBackground runs while the log holds data. It commits beside the writes
// that follow, so that they find room.
func (l *writeLog) commitInBackground() {
	defer l.client.written.release(l)
	life := l.client.life
	for urgent := l.urgent; l.needsCommit(); {
		select {
		case <-urgent:
		case <-time.After(commitDelay):
		case <-life.Done():
			return
		}
		if urgent = l.urgent; l.commit(life) != nil {
			urgent = nil // Sync and Close try again, and report it
		}
	}
}

func (l *writeLog) needsCommit() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.background = len(l.extents) > 0
	return l.background
}

// commit returns nil once all that was written so far is committed or given up.
func (l *writeLog) commit(ctx context.Context) error {
	_, wanted := l.pending(0)
	if writer, _ := l.pending(wanted); writer == nil {
		return nil
	}
	select {
	case l.committing <- struct{}{}:
		defer func() { <-l.committing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	l.mu.Lock()
	l.stopCommit = cancel
	l.mu.Unlock()
	err := l.commitUpTo(ctx, wanted)
	if err == nil || context.Cause(ctx) == errGivenUp { // its writers report that
		return nil
	}
	return l.lose(err)
}

func (l *writeLog) commitUpTo(ctx context.Context, wanted uint64) error {
	for round := 0; ; round++ {
		writer, covered := l.pending(wanted)
		if writer == nil {
			return nil
		}
		var verifier uint64
		err := writer.do(ctx, (*compound).commit, func(q *compound) { verifier = q.commitResult() })
		if err == nil {
			err = l.rewriteAll(ctx, l.committed(covered, verifier), round)
		}
		if err != nil {
			return err
		}
	}
}

// pending returns the writer of an extent up to a serial number, or nil, and the
// latest serial number.
func (l *writeLog) pending(upTo uint64) (*File, uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(l.extents, func(e *extent) bool { return e.serial <= upTo }); i >= 0 {
		return l.extents[i].writer, l.serial
	}
	return nil, l.serial
}

// committed drops the extents that a COMMIT has made safe. It returns those that it
// covered and that the server may have lost before.
func (l *writeLog) committed(covered, verifier uint64) (lost []*extent) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.extents.drop(func(e *extent) bool {
		if e.serial <= covered && e.verifier != verifier {
			lost = append(lost, e)
		}
		return e.serial <= covered && e.verifier == verifier
	})
	return lost
}

func (l *writeLog) rewriteAll(ctx context.Context, lost []*extent, round int) error {
	var (
		running sync.WaitGroup
		errs    = make([]error, min(len(lost), l.client.config.Depth))
	)
	for worker := range errs {
		running.Go(func() {
			for i := worker; i < len(lost) && errs[worker] == nil; i += len(errs) {
				// Only a stable write is sure to make progress while the verifier keeps
				// changing. Small ones first try to share a commit.
				how := uint32(fileSync)
				if round == 0 && len(lost[i].data) < smallFile {
					how = unstable
				}
				errs[worker] = l.rewrite(ctx, lost[i], how)
			}
		})
	}
	running.Wait()
	return cmp.Or(errs...)
}

// rewrite sends an extent again, unless a later change has taken it out. What such a
// change has left of it comes in the next round.
func (l *writeLog) rewrite(ctx context.Context, e *extent, how uint32) error {
	claim, err := l.ranges.lock(ctx, e.offset, e.end())
	if err != nil {
		return err
	}
	defer l.ranges.unlock(claim)
	if !l.holdIfListed(e) {
		return nil
	}
	defer e.buffer.release()
	_, err = l.send(ctx, *e, how)
	return err
}

func (l *writeLog) holdIfListed(e *extent) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := l.extents.search(e.offset)
	if i == len(l.extents) || l.extents[i] != e {
		return false
	}
	e.buffer.hold()
	return true
}

// commitForClose is commit that also reports a loss, for Files that nobody closes.
func (l *writeLog) commitForClose(ctx context.Context) error {
	if err := l.commit(ctx); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.failedFiles > 0 {
		return l.lastLoss
	}
	return nil
}
